"""Runs the programs in tests/cases and marks the findings. The tests and scripts/score.py share it."""

import importlib.util
import logging
import re
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from trainkit import DebugTrainer, Report, TrainingFailure
from trainkit.analysis.tf32 import without_tf32
from trainkit.findings.terminal import render_report

CASES = Path(__file__).parent.parent / "cases"
PATHS = {path.stem: path for path in sorted(CASES.rglob("*.py"))}
FAULTS = [name for name, path in PATHS.items() if path.parent.name == "faults"]
HEALTHY = [name for name in PATHS if name not in FAULTS]
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")


def set_of(name):
    folder = PATHS[name].parent.parent
    return "first" if folder == CASES else folder.name


@dataclass
class Outcome:
    name: str
    report: Report
    alarms: list  # the warnings and errors of the whole run
    seconds: float  # of CPU time, in preflight
    trainer: DebugTrainer

    def when_named(self):
        """ "preflight", "training", or None if no finding has both the cause and one of the places."""
        case = load(self.name)
        for finding in self.alarms:
            named = [*finding.where, *map(str, finding.samples)]
            placed = not case.WHERE or any(place in name for place in case.WHERE for name in named)
            if placed and re.search(getattr(case, "MATCH", "(?!)"), f"{finding.code} {finding.message}", re.IGNORECASE):
                return "preflight" if finding in self.report.findings else "training"
        return None

    def codes(self):
        return ", ".join(finding.code for finding in self.alarms)

    def text(self):
        later = [finding for finding in self.alarms if finding not in self.report.findings]
        return render_report(Report(self.report.stages, self.report.findings + later)).plain


def load(name):
    if f"case_{name}" not in sys.modules:
        spec = importlib.util.spec_from_file_location(f"case_{name}", PATHS[name])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[f"case_{name}"]


def arguments(name, broken, seed, folder, **settings):
    case = load(name)
    config = {"max_steps": case.STEPS, "seed": seed, "run_dir": str(folder), "report": False, "verbose": 0}
    built = case.build(broken) if PATHS[name].parent.name == "faults" else case.build()
    if settings.get("precision") == "fp16" and any(p.dtype == torch.bfloat16 for p in built["model"].parameters()):
        settings["precision"] = "bf16"  # torch cannot run such weights in fp16
    return built | {"config": config | built.get("config", {}) | settings}


@contextmanager
def computing_in(precision):
    """Sets torch's switches as a user would, and gives the trainer's settings."""
    if precision in ("bf16", "fp16"):
        yield {"precision": precision}
        return
    with without_tf32():  # which also puts the switches back
        if precision == "tf32":
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = True
        yield {}


def run(name, broken, seed, folder, train=True, **settings):
    logging.getLogger("trainkit").addHandler(_SILENCE)
    try:
        trainer = DebugTrainer(**arguments(name, broken, seed, folder, **settings))
        started = time.process_time()
        report = trainer.preflight()
        seconds, failures = time.process_time() - started, []
        if train and report.ok:
            try:
                trainer.fit()
            except TrainingFailure as failure:
                failures = [finding for finding in failure.findings if finding not in trainer.findings]
    finally:
        logging.getLogger("trainkit").removeHandler(_SILENCE)
    alarms = [finding for finding in (*trainer.findings, *failures) if finding.severity != "info"]
    return Outcome(name, report, alarms, seconds, trainer)


_SILENCE = logging.NullHandler()
