"""`on_failure=skip`: what may be dropped, how often, and the record of it."""

from dataclasses import replace

from trainkit.data import tensors
from trainkit.failure import blame
from trainkit.failure.attempt import Failure
from trainkit.failure.bundle import Incident
from trainkit.failure.capture import capture
from trainkit.findings import Code, Finding
from trainkit.storage.session import Session

_SPAN = 50  # steps, within which `max_skips` counts
_MOST_SAVED = 3  # each holds a whole copy of the training state


SKIPPED_STEP = Code(
    "skipped-step",
    severity="warning",
    stage="failure",
    means="with `on_failure=skip`, a step or a validation batch was dropped. It is a warning, or an error if the run "
    "ends with no update at all.",
    measured="its batch could not be loaded, or its loss or gradient was not finite. The first three are saved and "
    "explained in full; later ones name only unreadable samples and those with NaN. The run stops with the cause's "
    "own code past `max_skips` (10) training steps in 50, or if the weights are spoiled.",
    fix="mend the samples, or pass `skip_samples`, which keeps the rest of their batch.",
    limits="no, but the samples may be innocent if the model is near divergence.",
)


class Skipper:
    def __init__(self, session: Session) -> None:
        self._session, self._saved = session, 0
        self.exhausted = ""  # why skipping was given up

    def may_skip(self, failure: Failure) -> bool:
        return self._session.config.on_failure == "skip" and failure.is_skippable

    def take_step(self) -> bool:
        """Counts a bad training step, if it may be dropped. Every rank comes to the same answer."""
        config, state = self._session.config, self._session.state
        if config.on_failure != "skip" or state.spoiled_weights():
            return False
        step = state.progress.step + 1
        recent = [skipped for skipped in state.progress.skips if skipped > step - _SPAN]
        if len(recent) >= config.max_skips:
            self.exhausted = (
                f"too many skips: {len(recent)} in the last {_SPAN} steps, and max_skips={config.max_skips}"
            )
            return False
        state.progress.skips = [*recent, step]
        return True

    def report(self, incident: Incident, save: bool = True) -> None:
        if save and self._saved < _MOST_SAVED:
            self._saved += 1
            cause, _ = capture(self._session, incident)
        else:
            cause = _at_a_glance(incident)
        what = "A validation batch" if incident.validating else "The step"
        message = f"{what} was skipped. {cause.message}"
        self._session.journal.report(replace(cause, code=SKIPPED_STEP.name, severity="warning", message=message))


def _at_a_glance(incident: Incident) -> Finding:
    """Names the samples that can be told without running the step again."""
    samples = [batch.failed_index for batch in incident.batches if batch.failed_index is not None]
    for batch in incident.batches:
        for field in tensors(batch.data).values():
            if batch.indices and field.is_floating_point() and (flags := field.to_dense().isnan()).any():
                samples += [batch.indices[row] for row in blame.rows_where(flags, batch)]
    evidence = {} if samples else {"batch": [index for batch in incident.batches for index in batch.indices or ()]}
    return SKIPPED_STEP.finding(incident.failure.headline, samples=samples, step=incident.step, evidence=evidence)
