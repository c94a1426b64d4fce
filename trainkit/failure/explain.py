"""Re-runs a failed step under tracing, and gives its cause as one finding."""

from collections.abc import Callable, Sequence
from typing import Any

from trainkit.data import Batch, Source
from trainkit.engine import Step
from trainkit.failure import exceptions, loading, numerics
from trainkit.failure.attempt import Attempt
from trainkit.failure.differences import Past
from trainkit.failure.inquiry import Inquiry
from trainkit.findings import Finding


def explain(
    step: Step,
    batches: Sequence[Batch],
    source: Source | None,
    reset: Callable[[], Any],
    validating: bool = False,
) -> Finding | None:
    """Why these batches fail, or None if they pass. `reset` brings back the state before the step."""
    attempt = Attempt(step, reset, validating)
    try:
        failure = attempt(batches, update=True)
        return None if failure is None else cause(Inquiry(attempt, batches, source, failure, Past()))
    finally:
        reset()


def cause(inquiry: Inquiry) -> Finding:
    failure = inquiry.failure
    if failure.activity == "load":
        return loading.cause(inquiry)
    if failure.activity in ("forward", "backward") and not exceptions.is_out_of_memory(failure.error):
        for batch in inquiry.batches:
            if (again := inquiry.attempt([batch])) is not None and failure.is_like(again):
                inquiry.batch = batch
                inquiry.take(again)
                return numerics.cause(inquiry) if again.is_non_finite else exceptions.cause(inquiry)
        inquiry.evidence["blame"] = "no sample is to blame: no batch fails again, run alone and uncompiled"
    return symptom(inquiry)


def symptom(inquiry: Inquiry) -> Finding:
    """What can be said without running anything."""
    return numerics.symptom(inquiry) if inquiry.failure.is_non_finite else exceptions.symptom(inquiry)
