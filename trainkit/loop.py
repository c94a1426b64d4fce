"""The one training loop. Read it from `run` downwards; the step itself is in `engine/step.py`.

A window is this rank's batches for one update. The session loads and saves the run, the guard deals with a step that
fails, and its monitor notes what the loop is doing, so that a crash or a kill can be explained.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.callbacks.hooks import collect_hooks, make_run, may_change_gradients
from trainkit.callbacks.seeding import seeded_hooks
from trainkit.data import Position, Window
from trainkit.engine import BadStep, StopSignals, step_on_validation, validate
from trainkit.storage.history import Row
from trainkit.storage.session import Session

if TYPE_CHECKING:
    from trainkit.failure.guard import Guard


class Loop:
    def __init__(self, session: Session, guard: Guard, signals: StopSignals) -> None:
        self.session, self.config, self.progress = session, session.config, session.state.progress
        self.step, self.program, self.strategy = session.step, session.program, session.strategy
        self.guard, self.monitor, self.signals = guard, guard.monitor, signals
        self.max_steps, self.epochs = self.config.limits()
        self.validated_at: int | None = None
        self.left_in_eval_by: Callable[..., None] | None = None
        self.view = make_run(session)  # what callbacks see
        self.built_in = collect_hooks([guard.monitor, guard.display, *session.built_in_callbacks()])
        self.hooks = seeded_hooks(session.state.callbacks, self.step)
        self.changes_gradients = may_change_gradients(session.state.callbacks)

    def run(self) -> None:
        self.strategy.wrap(self.program)
        self.call("on_start")
        self.strategy.agree()
        going = not self.at_limit() and not self.session.stays_stopped()
        if self.progress.validation_due:  # it was cut short, or failed, before the resume
            self.validate(scheduled=True)
            going = self.between_steps(updated=False) and going
        while going:
            going = self.train_epoch() and not self.at_limit()
        self.guard.require_updates()
        self.step.zero_grad()
        self.save()
        # After the checkpoint, so that a run that stops here and resumes matches one that does not stop.
        if self.validated_at != self.progress.step:
            self.validate()
        self.monitor.idle(saving=True)
        self.session.export()
        self.call("on_end")
        self.guard.stop_if_fatal()

    def train_epoch(self) -> bool:
        """The rest of the current epoch. Returns whether to go on."""
        progress, start = self.progress, self.progress.position
        had_data = start.batch > 0
        with closing(self.program.train.windows(start, self.config.accumulate)) as windows:
            while progress.position.epoch == start.epoch and (window := self.fetch(windows)) is not None:
                had_data = had_data or window.size > 0
                updated = window.size > 0 and self.train_step(window)
                if not updated:
                    self.advance(window, updated=False)
                if progress.validation_due:
                    self.validate(scheduled=True)
                if not self.between_steps(updated):
                    return False
        if progress.position.epoch == start.epoch:
            progress.position = Position(start.epoch + 1)
        if not had_data:
            self.guard.out_of_data(start.epoch)
        return had_data

    def fetch(self, windows: Iterator[Window]) -> Window | None:
        """This rank's batches for the next update."""
        self.monitor.loading()
        started = time.perf_counter()
        window = next(windows, None)
        self.view.load_seconds += time.perf_counter() - started
        return window

    def train_step(self, window: Window) -> bool:
        """Returns whether there was an update."""
        self.monitor.computing(window.batches)
        try:
            metrics = self.step.run(window.batches, window.size, self.before_update, ends_epoch=not window.after.batch)
        except BadStep as error:  # nothing has touched the weights, so a failure needs no copy of them
            self.guard.bad_step(error)  # raises, unless the user chose to skip such steps
            return False
        if metrics:
            self.advance(window, updated=True)
            counters = {"step": self.view.step, "epoch": self.view.epoch}  # first, and not the user's to replace
            self.call("on_step", counters | metrics | counters)
        return bool(metrics)

    def advance(self, window: Window, updated: bool) -> None:
        progress, every = self.progress, self.config.validate_every
        progress.step += updated
        ends_epoch = window.after.epoch > progress.position.epoch
        due = (updated and progress.step % every == 0) if every else ends_epoch
        progress.position, progress.validation_due = window.after, due and self.program.val is not None

    def before_update(self) -> bool:
        """Returns whether a callback may have changed the gradients."""
        view, progress = self.view, self.progress
        view.step, view.epoch, view.batches = progress.step + 1, progress.position.epoch + 1, self.monitor.batches
        if self.left_in_eval_by is not None:
            self.guard.check_mode(self.left_in_eval_by)
            self.left_in_eval_by = None
        self.call("before_update")
        return self.changes_gradients

    def between_steps(self, updated: bool) -> bool:
        """Saves and stops when it is time to, on all ranks together. Returns whether to go on."""
        policy, progress = self.config.checkpoint, self.progress
        if policy.every:
            due = updated and progress.step % policy.every == 0
        else:
            due = time.monotonic() - self.session.saved_at > policy.minutes * 60
        flags = due, self.signals.received, self.view.stopping, bool(self.session.journal.fatal)
        saving, signal, stopping, fatal = self.strategy.agree(*flags)
        progress.stopped = bool(stopping)
        if stopping or self.at_limit():
            return False
        if saving or signal or fatal:
            path = self.save()
            if fatal:
                self.guard.stop_if_fatal()
            if signal:
                self.guard.interrupt(signal, path)
        return True

    def at_limit(self) -> bool:
        return self.progress.step >= self.max_steps or self.progress.position.epoch >= self.epochs

    def save(self) -> Path:
        self.monitor.idle(saving=True)
        return self.session.save()

    def validate(self, scheduled: bool = False) -> None:
        if self.program.val is None:
            return
        self.monitor.buffers.save()  # a validation that is run again must find them as they are now
        self.monitor.validating()
        totals = validate(self.step, self.guard.evaluate, lambda: bool(self.signals.received))
        self.monitor.idle()
        if totals is None:  # a launcher may kill us within seconds, so the validation is left for the resume
            self.monitor.buffers.restore()
            signal, stopping = self.strategy.agree(self.signals.received, self.view.stopping)
            self.progress.stopped |= bool(stopping)
            self.guard.interrupt(signal, self.save())
        self.validated_at, self.progress.validation_due = self.progress.step, False
        if metrics := totals.means("val/"):
            step_on_validation(self.program.schedulers if scheduled else (), metrics)
            self.call("on_validation", metrics)

    def call(self, hook: str, *arguments: Row) -> None:
        # If one raises, the activity tells a user's callback from our own work between steps.
        for activity, methods in (("between", self.built_in[hook]), ("callback", self.hooks[hook])):
            for method in methods:
                self.step.activity, was_training = activity, self.program.model.training
                method(self.view, *arguments)
                if was_training and not self.program.model.training:
                    self.left_in_eval_by = method
