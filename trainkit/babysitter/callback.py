"""The Babysitter: when it measures, and which alerts see the result."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

from trainkit.babysitter import leaks, loader, ranks
from trainkit.babysitter.inquiry import Inquiry
from trainkit.babysitter.left_out import StillStatistics, Unfrozen
from trainkit.babysitter.notices import Notices
from trainkit.babysitter.phase import PhaseWatch
from trainkit.babysitter.records import Measurement, Reading, Weight, groups_by_parameter, log_statistics
from trainkit.babysitter.validation import first_loader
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
        self.notices: Notices = Notices()
        self._phases: dict[str, PhaseWatch] = {}  # by the prefix of their metrics

    def _phase(self, prefix: str) -> PhaseWatch:
        if prefix not in self._phases:
            self._phases[prefix] = PhaseWatch(prefix)
        return self._phases[prefix]

    def on_start(self, run: Run) -> None:
        if run.step != self._step:  # its state belongs to another run
            self._reset()
        self._step, self._enabled = run.step, True
        self._next_record = self._next_record_step(run, run.step)
        self._next_look = min(self._next_look, run.step + _MAX_LOOK_INTERVAL)
        self._optimizers = run.optimizers  # of all phases
        self._measurement: tuple[str, Measurement] | None = None  # with its phase's prefix
        self._readings: dict[str, tuple[Measurement, list[Reading]]] = {}  # what this step has measured, by phase
        self._weights: dict[str, list[Weight]] = {}  # likewise, once the shards' readings are joined
        self._fingerprint: ranks.Fingerprint = {}
        self._local_findings: list[Finding] = []
        # These are about the process rather than the run, so each rank has its own and none is saved.
        self._local_alerts = (leaks.GraphGrowth(), leaks.MemoryGrowth(), loader.Starvation())
        self._inquiry = Inquiry(run, self.notices)
        if run.is_main:
            self._safely(run, self._load_history)

    def before_update(self, run: Run) -> None:
        phase = self._phase(f"{run.phase}/" if run.phase else "")
        if run.step >= self._next_record or run.step >= self._next_look:
            self._safely(run, self._measure, phase.prefix)

    def on_step(self, run: Run, metrics: Mapping[str, Any]) -> None:
        self._step = step = run.step
        self._on_first_rank(run, self._track_loss, metrics)
        if step < self._next_record and step < self._next_look:
            return
        recording, looking = step >= self._next_record, self._should_look(step)
        self._safely(run, self._finish_measurement)
        own = {prefix: readings for prefix, (_, readings) in self._readings.items()}
        first = run.rank - run.rank % run.shards
        shards = run.gather(own)[first : first + run.shards] if run.shards > 1 else []
        self._safely(run, self._use_measurements, shards, metrics.get("grad_scale", 1.0))
        by_phase, self._weights, self._readings = self._weights, {}, {}
        if recording:
            self._next_record = self._next_record_step(run, step)
        if looking:
            self._on_first_rank(run, self._look, by_phase)
            # Every rank must join the gather, even one whose Babysitter has failed, or the others would hang.
            per_rank = run.gather((self._fingerprint, self._local_findings))
            self._fingerprint, self._local_findings = {}, []
            if run.is_main:
                self._safely(run, self._report_from_ranks, per_rank)
            self._looked_at, self._next_look = step, step + _MAX_LOOK_INTERVAL

    def on_validation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        self._on_first_rank(run, self._check_validation, metrics)

    def state_dict(self) -> dict[str, Any]:
        schedule: dict[str, Any] = {"step": self._step, "looked_at": self._looked_at, "next_look": self._next_look}
        if named := [prefix for prefix in self._phases if prefix]:
            schedule["phases"] = named
        return schedule | {name: asdict(part) for name, part in self._saved_parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reset()
        self._step, self._looked_at, self._next_look = state["step"], state["looked_at"], state["next_look"]
        self._phases = {prefix: PhaseWatch(prefix) for prefix in state.get("phases", [""])}
        for name, part in self._saved_parts().items():  # another version may have saved other fields
            vars(part).update({key: deepcopy(v) for key, v in state.get(name, {}).items() if key in vars(part)})

    def _saved_parts(self) -> dict[str, Any]:
        parts = {phase.prefix + type(part).__name__: part for phase in self._phases.values() for part in phase.parts}
        return parts | {type(self.notices).__name__: self.notices}

    def _next_record_step(self, run: Run, step: int) -> int:
        epoch_length = run.steps_per_epoch or (100 if step < 1000 else 1000)  # a stream may have no length
        records_so_far = step * self.frequency // epoch_length
        return math.ceil((records_so_far + 1) * epoch_length / self.frequency)

    def _should_look(self, step: int) -> bool:
        """Whether the alerts see this step, given that it is measured."""
        return step >= self._next_look or step - self._looked_at >= _MIN_LOOK_INTERVAL

    def _on_first_rank(self, run: Run, work: Callable[..., None], argument: Any) -> None:
        """It may lead to experiments, for which the first rank needs the others' shards."""
        if run.shards > 1:
            run.attended(lambda: self._safely(run, work, argument))
        elif run.is_main:
            self._safely(run, work, argument)

    def _safely(self, run: Run, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._enabled:
                work(run, *arguments)
        except Exception as error:
            self._enabled, self._measurement = False, None
            run.report(internal_error_finding(run.step, error))

    def _load_history(self, run: Run) -> None:
        self.notices.load_earlier_findings(run)
        self._left_out_alerts = (Unfrozen(run), StillStatistics())  # a resume begins these anew
        # It may join a run that had no Babysitter.
        if run.step and run.run_dir and not any(phase.curve.steps for phase in self._phases.values()):
            for row in read_lines(run.run_dir / METRICS):
                if row.get("loss") is not None:
                    self._phase("").curve.add(row["step"], row["loss"], row["grad_norm"], row["lr"])

    def _measure(self, run: Run, prefix: str) -> None:
        self._finish_measurement(run)  # of the phase before, whose parameters this one may share
        foreign = groups_by_parameter(self._optimizers).keys() - groups_by_parameter(run.optimizers).keys()
        measurement = Measurement(run.model, *run.optimizers, units=self._should_look(run.step), without=foreign)
        self._measurement = prefix, measurement

    def _finish_measurement(self, run: Run) -> None:
        if self._measurement is not None:
            (prefix, measurement), self._measurement = self._measurement, None
            self._readings[prefix] = measurement, measurement.read()

    def _track_loss(self, run: Run, metrics: Mapping[str, Any]) -> None:
        for phase in self._phases.values():
            if finding := phase.on_step(run, metrics):
                self.notices.report(run, finding)
        if self._inquiry.symptom:
            self._inquiry.gather(run, self._phases[""].curve)

    def _use_measurements(self, run: Run, shards: list[dict[str, list[Reading]]], grad_scale: float) -> None:
        for prefix, (measurement, own) in self._readings.items():
            # Each phase numbers the parameters outside the model from 0.
            self._weights[prefix] = [
                w._replace(name=prefix + w.name) if w.name.startswith("param_groups[") else w
                for w in measurement.weights(own, [shard[prefix] for shard in shards], grad_scale)
            ]
        every = [weight for weights in self._weights.values() for weight in weights]
        if run.step >= self._next_record and run.is_main:
            log_statistics(run, every)
        if self._should_look(run.step):
            self._fingerprint = ranks.fingerprint(every)
            self._local_findings = [f for alert in self._local_alerts if (f := alert.on_look(run))]

    def _look(self, run: Run, by_phase: Mapping[str, list[Weight]]) -> None:
        every = [weight for weights in by_phase.values() for weight in weights]
        for alert in self._left_out_alerts:
            if found := alert.on_look(run, every):
                self.notices.report_cause(run, found)
        for prefix, weights in by_phase.items():
            self.notices.extend_cause(run, self._phases[prefix].curve)
            for finding in self._phases[prefix].on_look(run, weights):
                self.notices.report(run, finding)
        if "" in by_phase:
            self._inquiry.on_look(run, self._phases[""].curve, every)

    def _report_from_ranks(self, run: Run, per_rank: list[tuple[ranks.Fingerprint, list[Finding]]]) -> None:
        self.notices.report(run, ranks.drift([fingerprint for fingerprint, _ in per_rank], self._looked_at))
        for rank, (_, findings) in enumerate(per_rank):
            for finding in findings:
                message = f"{finding.message} (Seen on rank {rank}.)" if rank else finding.message
                self.notices.report(run, replace(finding, message=message))

    def _check_validation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        if phase := self._phases.get(""):
            finding = phase.validation.on_validation(run, phase.curve, metrics)
            self._inquiry.on_validation(run, phase.curve, phase.validation, first_loader(metrics), finding)
            self.notices.report(run, finding)


def internal_error_finding(step: int, error: Exception) -> Finding:
    return BABYSITTER_STOOD_DOWN.finding(
        f"The Babysitter met an error of its own at step {step}, so training goes on unwatched: "
        f"{type(error).__name__}: {error}",
        step=step,
        help="The run is not affected. Please report this to trainkit.",
    )
