"""Re-runs a failed step under tracing, and gives its cause as one finding."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from trainkit.analysis.places import Locator
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.data import Batch, Source
from trainkit.engine import Step
from trainkit.failure import devices, exceptions, loading, lost_device, numerics
from trainkit.failure.bundle import Incident
from trainkit.failure.differences import RecentSteps
from trainkit.failure.inquiry import Inquiry
from trainkit.failure.leftovers import LeanAttempt
from trainkit.findings import Finding, first_line, logger
from trainkit.parallel.fsdp.errors import ShardingError


def explain(
    step: Step, batches: Sequence[Batch], source: Source | None, reset: Callable[[], Any], validating: bool = False
) -> Finding | None:
    """Why these batches fail, or None if they pass. `reset` brings back the state before the step."""
    attempt = LeanAttempt(step, reset, validating)
    try:
        failure = attempt(batches, update=True)
        return None if failure is None else _cause(Inquiry(attempt, batches, source, failure, RecentSteps()))
    finally:
        reset()


def investigate(step: Step, incident: Incident, source: Source) -> tuple[Finding, BaseException]:
    """The cause of a failure that has already happened, and an exception to open a debugger on."""
    if isinstance(incident.failure.error, ShardingError):
        finding = incident.failure.error.finding
        place = Locator(step.program.model).place(incident.failure.frames[::-1])
        return replace(finding, where=finding.where or place.where()), incident.failure.error
    weightless = step.weightless
    step, failure = step.alone(phases=[step.phase]), incident.failure
    if devices.is_lost(step.device):
        return lost_device.cause(step, incident, source), failure.error

    def new_inquiry(reset: Any) -> Inquiry:
        attempt = LeanAttempt(step, reset, incident.validating, failure)
        return Inquiry(attempt, incident.batches, source, failure, incident.past)

    try:
        is_in_pass = failure.activity in ("load", "forward", "backward")
        if not (is_in_pass and incident.can_rerun) or exceptions.is_out_of_memory(failure.error):
            return _symptom(new_inquiry(reset=None)), failure.error
        if not incident.validating:
            step.zero_grad()  # or the snapshot would keep the failed step's gradients beside each attempt's
        with sandbox(step_objects(step), on_disk=True) as snapshot:
            inquiry = new_inquiry(snapshot.restore)
            cause = _cause(inquiry, weightless)
            return cause, inquiry.error_at_origin() if step.config.on_failure == "pdb" else failure.error
    except Exception as error:
        logger.debug("The failure could not be explained", exc_info=True)
        message = f"The step failed with {failure.headline}"
        return exceptions.EXCEPTION.finding(message, evidence={"not explained": first_line(error)}), failure.error


def _cause(inquiry: Inquiry, weightless: Collection[int] = ()) -> Finding:
    failure = inquiry.failure
    if failure.activity == "load":
        return loading.cause(inquiry)
    if failure.activity in ("forward", "backward") and not exceptions.is_out_of_memory(failure.error):
        # By itself, a batch with no targets has a NaN loss, which it does not have as a part of a step.
        for batch in sorted(inquiry.batches, key=lambda batch: batch.number in weightless):
            if (again := inquiry.attempt([batch])) is not None and failure.is_like(again):
                inquiry.batch = batch
                inquiry.set_failure(again)
                return numerics.cause(inquiry) if again.is_non_finite else exceptions.cause(inquiry)
        inquiry.evidence["blame"] = "no sample is to blame: no batch fails again, run alone and uncompiled"
    return _symptom(inquiry)


def _symptom(inquiry: Inquiry) -> Finding:
    """What can be said without running anything."""
    return numerics.symptom(inquiry) if inquiry.failure.is_non_finite else exceptions.symptom(inquiry)
