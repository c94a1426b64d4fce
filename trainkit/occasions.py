"""What the loop does now and then: a validation, an epoch's end, a checkpoint, and the run's end, good or bad."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.callbacks.average import WeightAverager
from trainkit.data import Batch, generators_kept, reseed
from trainkit.engine import Measured, evaluation_weights, following, validate
from trainkit.engine.schedules import step_on_metric
from trainkit.findings import Finding, first_line, logger
from trainkit.inference import buffers_kept

if TYPE_CHECKING:
    from trainkit.loop import Loop


class Occasions:
    def __init__(self, loop: Loop, average: WeightAverager | None) -> None:
        self._loop, self._average = loop, average
        self._session, self._step, self._program, self._progress = loop.session, loop.step, loop.program, loop.progress
        self._guard, self._monitor, self._view = loop.guard, loop.monitor, loop.view
        self._validated_at: int | None = None

    def before_phase_update(self) -> None:
        """The `before_update` of a program with phases."""
        view, phase = self._view, self._step.phase
        self._monitor.buffers.save()  # if a later phase fails, the step goes on from here
        view.phase, view.optimizer = phase.prefix.removesuffix("/"), phase.optimizers[0]
        try:
            self._loop.call("before_update")
        finally:
            view.phase, view.optimizer = None, self._program.optimizer

    def validate(self, scheduled: bool = False) -> None:
        """One that is not `scheduled` comes after the last checkpoint, and so must step no schedule."""
        if not self._program.vals:
            return
        loop, progress = self._loop, self._progress
        with evaluation_weights(self._step):
            self._monitor.buffers.save()  # a validation that is run again must find them as they are now
            self._monitor.validating()
            metrics = self._measure()
            self._monitor.idle()
            if metrics is not None:
                self._validated_at, progress.validation_due = progress.step, False
                if metrics:
                    self._announce(metrics, scheduled)
                return
        # A launcher may kill us within seconds, so the validation is left for the resume.
        self._monitor.buffers.restore()
        signal, stopping = self._step.strategy.agree(loop.signals.received, self._view.stopping)
        progress.stopped |= bool(stopping)
        self._guard.interrupt(signal, self.save())

    def end_epoch(self) -> None:
        if not self._loop.hooks["on_epoch_end"]:
            return
        self._monitor.idle()
        self._view.epoch = self._progress.position.epoch
        with generators_kept(self._step.device):  # what it draws must not shift what later hooks draw
            reseed(self._step.seed, "on_epoch_end", self._view.epoch, 0, self._step.device)
            self._loop.call("on_epoch_end")
        self._session.ranks.wait()

    def save_or_stop(self, scheduled: bool) -> bool:
        """Does what any rank's flags ask for, and saves if a checkpoint is `scheduled`. Returns whether to go on."""
        saving, signal, stopping, fatal = self._step.strategy.agree(*self._loop.flags())
        self._progress.stopped, self._view.saving = bool(stopping), False
        if stopping or self._loop.at_limit():
            return False
        if scheduled or saving or signal or fatal:
            path = self.save(wait=bool(signal or fatal))
            if fatal:
                self._guard.stop_if_fatal()
            if signal:
                self._guard.interrupt(signal, path)
        return True

    def save(self, wait: bool = True) -> Path:
        self._monitor.idle(saving=True)
        return self._session.save(wait)

    def finish(self) -> None:
        session = self._session
        self._guard.require_updates()
        self._step.zero_grad()
        self.save()
        # After the checkpoint, so that a run that stops here and resumes matches one that does not stop.
        if self._validated_at != self._progress.step:
            self.validate()
        for optimizer in self._step.with_modes:
            optimizer.eval()
        self._monitor.idle(saving=True)
        session.export()
        exported = session.fingerprints() if self._loop.hooks["on_end"] else None
        self._loop.call("on_end")
        self._monitor.idle(saving=True)
        if session.ranks.anywhere(exported is not None and exported != (now := session.fingerprints()) and any(now)):
            session.export()
        self._guard.stop_if_fatal()

    def fail(self, findings: Sequence[Finding]) -> None:
        """Other ranks may be gone, and an error here must not hide the run's own."""
        with self._step.strategy.solo():
            for method in (*self._loop.built_in["on_failure"], *self._loop.hooks["on_failure"]):
                try:
                    method(self._view, list(findings))
                except Exception as error:
                    logger.warning("%s raised %s", getattr(method, "__qualname__", "on_failure"), first_line(error))

    def _measure(self) -> dict[str, float] | None:
        """None if a signal cut it short."""
        metrics = self._pass("val/", self._guard.evaluate)
        if not metrics or self._average is None:
            return metrics
        with self._average.applied(self._program.model), buffers_kept(self._program):
            # A batch that is skipped has been reported already, and no failure may be saved with these weights.
            averaged = self._pass(following.AVERAGED, lambda batch: self._guard.evaluate(batch, report=False))
        return None if averaged is None else metrics | averaged

    def _pass(self, prefix: str, measure: Callable[[Batch], list[Measured]]) -> dict[str, float] | None:
        self._monitor.validating()
        metrics = validate(self._step, measure, lambda: bool(self._loop.signals.received))
        return None if metrics is None else {prefix + name: value for name, value in metrics.items()}

    def _announce(self, metrics: dict[str, Any], scheduled: bool) -> None:
        """What the user's callbacks add to `metrics` then goes to the schedules and the built-in callbacks too."""
        own = set(metrics)
        self._step_plateaus(metrics if scheduled else {})
        self._loop.call("on_validation", metrics)
        self._monitor.idle()
        everyone = self._session.ranks.gather(_numbers(metrics, without=own))
        if added := {name: value for of_rank in reversed(everyone) for name, value in of_rank.items()}:
            self._step_plateaus(added if scheduled else {})
            self._loop.call("on_validation", added, users=False)
        for name, follower in following.followed_metrics(self._session.config, self._program).items():
            if name not in own and name not in added and (scheduled or follower == following.BEST):
                raise ValueError(following.not_given(follower, name, [*sorted(own), *added]))

    def _step_plateaus(self, metrics: Mapping[str, float]) -> None:
        for scheduler in self._step.schedules.at("validation"):
            if (name := following.plateau_metric(scheduler, self._session.config, self._program)) in metrics:
                step_on_metric(scheduler, metrics[name], self._progress.position.epoch)


def _numbers(metrics: Mapping[Any, Any], without: Collection[str]) -> dict[str, float]:
    found = {}
    for name, value in metrics.items():
        if name not in (*without, "step", "epoch") and not isinstance(value, str):
            with suppress(TypeError, ValueError, RuntimeError):  # a callback may pass anything on to the next
                found[str(name)] = float(value)
    return found
