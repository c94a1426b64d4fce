"""The Babysitter: when it measures, and which alerts see the result."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

from trainkit.babysitter import gradients, leaks, loader, ranks, stalls, units, validation
from trainkit.babysitter.curve import Curve
from trainkit.babysitter.loss import Divergence, Jumps
from trainkit.babysitter.notices import Notices
from trainkit.babysitter.records import Measurement, log_statistics
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding, SettingsError
from trainkit.storage.history import read_lines
from trainkit.storage.run_folder import METRICS

# The alerts look at the weights whenever those are logged, but at least 10 and at most 100 steps apart.
_MIN_LOOK_INTERVAL, _MAX_LOOK_INTERVAL = 10, 100


BABYSITTER_STOOD_DOWN = Code(
    "babysitter-stood-down",
    severity="info",
    stage="babysitter",
    means="the Babysitter met an error of its own, and training goes on unwatched. It is always `info`.",
    measured="any exception in the Babysitter's code. The message quotes it.",
    fix="none in your program. Please report it to trainkit.",
    limits="never, but trouble that comes after it goes unreported.",
    about_learning=False,
)


class Babysitter:
    """A callback that watches the run, and reports each problem once: what, since when, and how to go back.

    `frequency` times an epoch it records each parameter's gradient and update, and memory, to TensorBoard.
    It never changes the run.
    """

    changes_gradients = False

    def __init__(self, frequency: int = 10) -> None:
        if isinstance(frequency, bool) or not isinstance(frequency, int) or frequency < 1:
            raise SettingsError(f"the Babysitter's frequency must be a whole number from 1, not {frequency!r}")
        self.frequency = frequency
        self._reset()

    def _reset(self) -> None:
        self._step = self._looked_at = self._next_look = 0
        self._curve = Curve()
        self.notices: Notices = Notices()
        self._jumps, self._divergence, self._validation = Jumps(), Divergence(), validation.ValidationGap()
        # Causes come before their symptoms, since only the first finding about a problem is a warning.
        self._alerts = (
            stalls.VanishedRate(),
            stalls.BadSettings(),
            units.DyingUnits(),
            gradients.StillLayers(),
            self._divergence,
            gradients.Explosion(),
            stalls.Plateau(),
        )

    def on_start(self, run: Run) -> None:
        if run.step != self._step:  # its state belongs to another run
            self._reset()
        self._step, self._enabled = run.step, True
        self._next_record = self._next_record_step(run, run.step)
        self._next_look = min(self._next_look, run.step + _MAX_LOOK_INTERVAL)
        self._measurement: Measurement | None = None
        self._fingerprint: ranks.Fingerprint = {}
        self._local_findings: list[Finding] = []
        # These are about the process rather than the run, so each rank has its own and none is saved.
        self._local_alerts = (leaks.GraphGrowth(), leaks.MemoryGrowth(), loader.Starvation())
        if run.is_main:
            self._safely(run, self._load_history)

    def before_update(self, run: Run) -> None:
        if run.step >= self._next_record or run.step >= self._next_look:
            self._safely(run, self._measure)

    def on_step(self, run: Run, metrics: Mapping[str, Any]) -> None:
        self._step = step = run.step
        if run.is_main:
            self._safely(run, self._track_loss, metrics)
        if step < self._next_record and step < self._next_look:
            return
        recording, looking = step >= self._next_record, self._should_look(step)
        self._safely(run, self._finish_measurement, recording, looking, metrics.get("grad_scale", 1.0))
        if recording:
            self._next_record = self._next_record_step(run, step)
        if looking:
            # Every rank must join the gather, even one whose Babysitter has failed, or the others would hang.
            per_rank = run.gather((self._fingerprint, self._local_findings))
            self._fingerprint, self._local_findings = {}, []
            if run.is_main:
                self._safely(run, self._report_from_ranks, per_rank)
            self._looked_at, self._next_look = step, step + _MAX_LOOK_INTERVAL

    def on_validation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        if run.is_main:
            self._safely(run, self._check_validation, metrics)

    def state_dict(self) -> dict[str, Any]:
        schedule = {"step": self._step, "looked_at": self._looked_at, "next_look": self._next_look}
        return schedule | {name: asdict(part) for name, part in self._saved_parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reset()
        self._step, self._looked_at, self._next_look = state["step"], state["looked_at"], state["next_look"]
        for name, part in self._saved_parts().items():  # another version may have saved other fields
            vars(part).update({key: deepcopy(v) for key, v in state.get(name, {}).items() if key in vars(part)})

    def _saved_parts(self) -> dict[str, Any]:
        parts = (self._curve, self.notices, self._jumps, *self._alerts, self._validation)
        return {type(part).__name__: part for part in parts}

    def _next_record_step(self, run: Run, step: int) -> int:
        epoch_length = run.steps_per_epoch or (100 if step < 1000 else 1000)  # a stream may have no length
        records_so_far = step * self.frequency // epoch_length
        return math.ceil((records_so_far + 1) * epoch_length / self.frequency)

    def _should_look(self, step: int) -> bool:
        """Whether the alerts see this step, given that it is measured."""
        return step >= self._next_look or step - self._looked_at >= _MIN_LOOK_INTERVAL

    def _safely(self, run: Run, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._enabled:
                work(run, *arguments)
        except Exception as error:
            self._enabled, self._measurement = False, None
            run.report(internal_error_finding(run.step, error))

    def _load_history(self, run: Run) -> None:
        self.notices.load_earlier_findings(run)
        if run.step and run.run_dir and not self._curve.steps:  # it joins a run that had no Babysitter
            for row in read_lines(run.run_dir / METRICS):
                if row.get("loss") is not None:
                    self._curve.add(row["step"], row["loss"], row["grad_norm"], row["lr"])

    def _measure(self, run: Run) -> None:
        self._measurement = Measurement(run.model, run.optimizer, units=self._should_look(run.step))

    def _track_loss(self, run: Run, metrics: Mapping[str, Any]) -> None:
        curve, loss = self._curve, metrics.get("loss")
        curve.add(run.step, loss, metrics["grad_norm"], metrics["lr"])
        if loss is not None and (
            finding := self._divergence.on_step(run, curve, loss) or self._jumps.on_step(run, curve, loss)
        ):
            self.notices.report(run, finding)

    def _finish_measurement(self, run: Run, recording: bool, looking: bool, grad_scale: float) -> None:
        assert self._measurement is not None
        weights, self._measurement = self._measurement.finish(grad_scale), None
        if recording and run.is_main:
            log_statistics(run, weights)
        if not looking:
            return
        self._fingerprint = ranks.fingerprint(weights)
        self._local_findings = [f for alert in self._local_alerts if (f := alert.on_look(run))]
        if run.is_main:
            self.notices.extend_cause(run, self._curve)
            for alert in self._alerts:
                self.notices.report(run, alert.on_look(run, self._curve, weights))

    def _report_from_ranks(self, run: Run, per_rank: list[tuple[ranks.Fingerprint, list[Finding]]]) -> None:
        self.notices.report(run, ranks.drift([fingerprint for fingerprint, _ in per_rank], self._looked_at))
        for rank, (_, findings) in enumerate(per_rank):
            for finding in findings:
                message = f"{finding.message} (Seen on rank {rank}.)" if rank else finding.message
                self.notices.report(run, replace(finding, message=message))

    def _check_validation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        self.notices.report(run, self._validation.on_validation(run, self._curve, metrics))


def internal_error_finding(step: int, error: Exception) -> Finding:
    return BABYSITTER_STOOD_DOWN.finding(
        f"The Babysitter met an error of its own at step {step}, so training goes on unwatched: "
        f"{type(error).__name__}: {error}",
        step=step,
        help="The run is not affected. Please report this to trainkit.",
    )
