"""The state that a run is in now, and which of its findings are still true of it."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from trainkit.findings import Finding
from trainkit.report.record import Failure, Json, Record

Tone = Literal["error", "warning", "good", "plain"]


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    detail: str
    findings: list[Finding]
    earlier: list[Finding]  # of attempts that a resume has left behind
    failure: Failure | None  # the one that ended the run


def judge(run: Record) -> Verdict:
    status = run.status or _guess_status(run)
    state, start = status.get("state"), status.get("earlier_findings", 0)
    names = {stage.get("name") for stage in run.stages}

    def of_preflight(finding: Finding) -> bool:
        return finding.stage in names or (
            finding.step is None and finding.stage not in ("failure", "babysitter")
        )

    # findings.jsonl holds every preflight that was ever run here; preflight.json holds the latest.
    logged = [finding for finding in run.findings if of_preflight(finding)]
    latest = (
        [Finding.from_dict(found) for found in run.preflight["findings"]]
        if "findings" in run.preflight
        else logged
    )
    trained_since = state is not None and not _errors([f for f in run.findings[start:] if of_preflight(f)])
    current = [finding for finding in latest if not (trained_since and finding.severity == "error")]
    blocked = bool(_errors(current))
    earlier = [finding for finding in logged if finding not in current]
    for number, finding in enumerate(run.findings):
        if not of_preflight(finding):
            undone = finding.severity == "error" or (finding.step or 0) > status.get("from_step", run.step)
            (earlier if undone and number < start else current).append(finding)

    skipped = [failure.facts.get("finding") for failure in run.failures if failure.facts.get("skipped")]
    fatal = [finding for finding in _errors(current) if finding.to_dict() not in skipped]
    tone: Tone = "warning" if any(finding.severity != "info" for finding in current) else "good"
    detail, failure = _tally(run, current), None
    if blocked:
        tone, headline = "error", f"Preflight found {plural(len(fatal), 'error')}"
        detail = f"Training did not {f'continue from step {run.step:,}' if run.step else 'start'}."
    elif state == "failed" or (fatal and state != "finished"):
        step = fatal[-1].step if fatal else None
        failure = next(
            (f for f in reversed(run.failures) if f.step == step and not f.facts.get("skipped")), None
        )
        tone = "error"
        headline = f"Training failed {f'after step {run.step:,}' if step is None else f'at step {step:,}'}"
        detail = _way_back(run) if fatal else status.get("error", "")
    elif state == "finished":
        headline = f"Finished at step {run.step:,}"
    elif state == "interrupted":
        tone, headline = "plain", f"Interrupted after step {run.step:,}"
        detail = f"{_way_back(run)} {detail}"
    elif state is not None:
        tone, headline = "plain", f"Unfinished at step {run.step:,}"
        detail = f"The run is still going, or was killed. {_way_back(run)} {detail}"
    elif run.stages or current:
        headline = "Preflight passed" if tone == "good" else "Preflight found no error"
    else:
        tone, headline, detail = "plain", "Nothing has run yet", ""
    return Verdict(tone, headline, detail, current, earlier, failure)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _guess_status(run: Record) -> Json:
    """For a folder with no status.json: an error stands unless the log has got past its step."""
    standing = [f for f in _errors(run.findings) if (f.step or 0) >= run.step]
    start = run.findings.index(standing[0]) if standing else len(run.findings)
    if not run.step and not run.has_weights and all(finding.step is None for finding in run.findings):
        return {}
    finished = run.has_weights and not standing and run.step <= max(run.checkpoints, default=run.step)
    return {"state": "finished" if finished else "training", "earlier_findings": start}


def _tally(run: Record, findings: list[Finding]) -> str:
    """What was found, and what was not looked at: a stage that could not run has not passed."""
    counts = Counter(finding.severity for finding in findings)
    found = " and ".join(plural(counts[kind], kind) for kind in ("error", "warning") if counts[kind])
    sentences = [f"{found or 'No errors or warnings'}."]
    if skips := sum(bool(failure.facts.get("skipped")) for failure in run.failures):
        sentences.append(f"{plural(skips, 'failed step')} skipped.")
    if undecided := sum(stage.get("status") in ("skipped", "inconclusive") for stage in run.stages):
        sentences.append(f"{undecided} of {len(run.stages)} preflight stages gave no verdict.")
    elif not run.stages:
        sentences.append("There is no record of a preflight.")
    return " ".join(sentences)


def _way_back(run: Record) -> str:
    return f"The newest checkpoint is at step {run.checkpoints[-1]:,}." if run.checkpoints else ""
