"""Run folders written directly, for sizes and states that would take too long to train into."""

import json
from pathlib import Path

from trainkit.config import settings
from trainkit.findings import Finding
from trainkit.findings.journal import to_json


def make_run(path="run", rows=(), findings=(), stages=None, config=None):
    path = Path(path)
    path.mkdir(parents=True)
    (path / "config.yaml").write_text(settings.to_yaml(settings.from_python(config)))
    with (path / "metrics.jsonl").open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    (path / "findings.jsonl").write_text("".join(f"{to_json(f.to_dict())}\n" for f in findings))
    if stages is not None:
        (path / "preflight.json").write_text(to_json({"stages": stages}))
    return path


def stage(name, status="passed", summary="", **details):
    return {"name": name, "status": status, "summary": summary, "seconds": 0.2, "details": details}


def add_failure(run, finding, skipped=False, **facts):
    folder = run / "failures" / f"step-{finding.step:08d}"
    folder.mkdir(parents=True)
    facts = {"step": finding.step, "skipped": skipped, "finding": finding.to_dict(), **facts}
    (folder / "failure.json").write_text(to_json(facts))
    return folder


def falling(steps):
    return ({"step": n, "epoch": 1, "loss": 1 + 1 / n, "lr": 0.1} for n in range(1, steps + 1))


def large_stages(layers=500, classes=1000, name="block"):
    """Layer 321 has no gradient and is dead."""
    parameters = [
        {"name": f"{name}.{n}.{part}", "max": 1.0, "norm": 1.01**n / 100, "status": "ok"}
        if n != 321
        else {"name": f"{name}.{n}.{part}", "max": 0.0, "norm": 0.0, "status": "none"}
        for n in range(layers)
        for part in ("weight", "bias")
    ]
    dead = [
        {"name": f"{name}.{n}", "kind": "ReLU", "units": 64, "dead": 64 if n == 321 else n % 7} for n in range(layers)
    ]
    runs = [
        {"samples": n, "batch_size": n, "verdict": "fits", "losses": [2 * 0.9**k for k in range(20 * n)]}
        for n in (1, 2, 4)
    ]
    return [
        stage("check_flow", "warning", parameters=parameters),
        stage("overfit sweep", runs=runs),
        stage("dead neurons", layers=dead),
        stage("data scan", class_counts={f"{name} {n}": 1 + 5000 // (n + 9) for n in range(classes)}),
    ]


def error(step, code="non-finite-loss", stage="failure", severity="error", **more):
    return Finding(code, severity, stage, more.pop("message", f"Trouble at {step}."), step=step, **more)
