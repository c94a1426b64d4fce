"""The state that a run is in now, and which of its findings are still true of it."""

from typing import Literal, NamedTuple

from trainkit.findings import Finding, counted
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
    state = status.get("state")
    current, earlier = _split_findings(run, status)
    errors, failure = _errors(current), None
    tone: Tone = "good" if all(finding.severity == "info" for finding in current) else "warning"
    detail = _summarise_findings(run, current)
    checkpoint_note = f"The newest checkpoint is at step {run.checkpoints[-1]:,}. " if run.checkpoints else ""
    if any(run.is_from_preflight(finding) for finding in errors):
        tone, headline = "error", f"Preflight found {counted(len(errors), 'error')}"
        detail = f"Training did not go on from step {run.step:,}." if run.step else "Training did not start."
    elif errors:
        cause = errors[-1]
        step = max(cause.step or 0, run.step)
        tone, headline, detail = "error", f"Training failed at step {step:,}", checkpoint_note
        failure = next((saved for saved in reversed(run.failures) if _is_about(saved, cause)), None)
    elif state == "failed":
        tone, headline, detail = "error", f"Training failed after step {run.step:,}", status.get("error", "")
    elif state == "finished":
        headline = f"Finished at step {run.step:,}"
    elif state == "interrupted":
        tone, headline, detail = "plain", f"Interrupted after step {run.step:,}", checkpoint_note + detail
    elif state is not None:
        tone, headline = "plain", f"Unfinished at step {run.step:,}"
        detail = f"The run is still going, or was killed. {checkpoint_note}{detail}"
    elif run.stage("script").get("status") == "inconclusive":  # of `python -m trainkit.check`
        tone, headline = "warning", "The script could not be checked"
    elif run.stages or current:
        headline = "Preflight found no errors"
    else:
        tone, headline, detail = "plain", "Nothing has run yet", ""
    return Verdict(tone, headline, detail.strip(), current, earlier, failure)


def _split_findings(run: Record, status: Json) -> tuple[list[Finding], list[Finding]]:
    """The findings that still apply, and those that a later preflight or a resume has made obsolete."""
    start = status.get("earlier_findings", 0)  # how many were logged before the latest training began
    # findings.jsonl has every preflight that ever ran here, and preflight.json only the latest.
    current = logged = [finding for finding in run.findings if run.is_from_preflight(finding)]
    if "findings" in run.preflight:
        current = [Finding.from_dict(record) for record in run.preflight["findings"]]
    trained_since = status and not any(run.is_from_preflight(f) for f in _errors(run.findings[start:]))
    current = [finding for finding in current if not (trained_since and finding.severity == "error")]
    earlier = [finding for finding in logged if finding not in current]
    for number, finding in enumerate(run.findings):
        if not run.is_from_preflight(finding):
            undone = finding.severity == "error" or (finding.step or 0) > status.get("from_step", run.step)
            (earlier if undone and number < start else current).append(finding)
    return current, earlier


def _guess_status(run: Record) -> Json:
    """For a folder that has lost its status.json: an error still applies unless the log has got past its step."""
    if not run.step and not run.has_weights and all(finding.step is None for finding in run.findings):
        return {}
    unresolved = [finding for finding in _errors(run.findings) if (finding.step or 0) >= run.step]
    finished = run.has_weights and run.step <= max(run.checkpoints, default=run.step)
    return {
        "state": "finished" if finished else "training",
        "earlier_findings": run.findings.index(unresolved[-1]) if unresolved else len(run.findings),
    }


def _summarise_findings(run: Record, findings: list[Finding]) -> str:
    """What was found, and what was not looked at: a stage that could not run has not passed."""
    warnings = sum(finding.severity == "warning" for finding in findings)
    found = counted(warnings, "warning") if warnings else "No warnings"
    if undecided := sum(stage.get("status") in ("skipped", "inconclusive") for stage in run.stages):
        return f"{found}. {undecided} of {len(run.stages)} preflight stages gave no verdict."
    return f"{found}." if run.stages else f"{found}. There is no record of a preflight."


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _is_about(failure: Failure, finding: Finding) -> bool:
    code = failure.facts.get("finding", {}).get("code", finding.code)  # a killed process may not have saved it
    return (failure.step, code) == (finding.step, finding.code) and not failure.facts.get("skipped")
