"""`on_failure=skip`: what may be dropped, how often, and the record of it."""

from dataclasses import replace

from trainkit.data import tensors
from trainkit.failure import blame
from trainkit.failure.attempt import Failure
from trainkit.failure.bundle import Incident
from trainkit.failure.capture import capture
from trainkit.findings import Code, Finding
from trainkit.storage.session import Session

_SKIP_WINDOW = 50  # `max_skips` applies to this many steps
_MAX_SAVED = 3  # failure folders; each holds a whole copy of the training state


SKIPPED_STEP = Code(
    "skipped-step",
    severity="warning",
    stage="failure",
    means="with `on_failure=skip`, a step or a validation batch was dropped. It is a warning, or an error if the run "
    "ends with no update at all.",
    measured="its batch could not be loaded, or its loss or gradient was not finite. The first three are saved and "
    "explained in full; later ones name only unreadable samples and those with NaN. The run stops with the cause's "
    "own code past `max_skips` (10) training steps in 50, or if the weights are not finite.",
    fix="mend the samples, or pass `skip_samples`, which keeps the rest of their batch.",
    limits="the step was skipped for certain, but the named samples may be sound if the model is near divergence.",
)


class Skipper:
    def __init__(self, session: Session) -> None:
        self._session, self._saved = session, 0
        self.stop_reason = ""  # why skipping was given up

    @property
    def still_saves(self) -> bool:
        return self._saved < _MAX_SAVED

    def may_skip(self, failure: Failure) -> bool:
        return self._session.config.on_failure == "skip" and failure.is_skippable

    def try_skip_step(self) -> bool:
        """Counts a bad training step, if it may be dropped. Every rank comes to the same answer."""
        config, state = self._session.config, self._session.state
        if config.on_failure != "skip" or self._session.ranks.anywhere(bool(state.newly_non_finite_weights())):
            return False
        step = state.progress.step + 1
        recent = [skipped for skipped in state.progress.skips if skipped > step - _SKIP_WINDOW]
        if len(recent) >= config.max_skips:
            self.stop_reason = (
                f"too many skips: {len(recent)} in the last {_SKIP_WINDOW} steps, and max_skips={config.max_skips}"
            )
            return False
        state.progress.skips = [*recent, step]
        return True

    def report(self, incident: Incident, save: bool = True) -> None:
        if save and self.still_saves:
            self._saved += 1
            cause, _ = capture(self._session, incident)
        else:
            cause = _quick_finding(incident)
        what = "A validation batch" if incident.validating else "The step"
        message = f"{what} was skipped. {cause.message}"
        self._session.journal.report(replace(cause, code=SKIPPED_STEP.name, severity="warning", message=message))


def _quick_finding(incident: Incident) -> Finding:
    """Names the bad samples that can be found without running the step again."""
    samples = [batch.failed_index for batch in incident.batches if batch.failed_index is not None]
    for batch in incident.batches:
        for field in tensors(batch.data).values():
            if batch.indices and field.is_floating_point() and (flags := field.to_dense().isnan()).any():
                samples += [batch.indices[row] for row in blame.rows_where(flags, batch)]
    evidence = {} if samples else {"batch": [index for batch in incident.batches for index in batch.indices or ()]}
    return SKIPPED_STEP.finding(incident.failure.headline, samples=samples, step=incident.step, evidence=evidence)
