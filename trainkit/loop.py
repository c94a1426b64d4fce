"""The one training loop. Read it from `run` downwards; the step itself is in `engine/step.py`.

A window is this rank's batches for one update. The session loads and saves the run, the guard deals with a step that
fails, and its monitor notes what the loop is doing, so that a crash or a kill can be explained. What comes only
now and then, such as a validation or the run's end, is in `occasions.py`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from trainkit.callbacks.built_in import BuiltIn
from trainkit.callbacks.hooks import collect_hooks, make_run, may_change_gradients, may_steer
from trainkit.callbacks.seeding import seeded_hooks
from trainkit.data import Position, Window
from trainkit.engine import BadStep, StopSignals
from trainkit.occasions import Occasions
from trainkit.storage.session import Session

if TYPE_CHECKING:
    from trainkit.failure.guard import Guard


class Loop:
    def __init__(self, session: Session, guard: Guard, signals: StopSignals, callbacks: BuiltIn) -> None:
        self.session, self.config, self.progress = session, session.config, session.state.progress
        self.step, self.program, self.strategy = session.step, session.program, session.strategy
        self.guard, self.monitor, self.signals = guard, guard.monitor, signals
        self.max_steps, self.epochs = self.config.limits()
        self.first_step = self.progress.step + 1
        self.left_in_eval_by: Callable[..., None] | None = None
        self.view = make_run(session)  # what callbacks see
        self.built_in = collect_hooks(callbacks.around(guard.monitor, guard.display, *filter(None, [session.metrics])))
        self.hooks = seeded_hooks(callbacks.users, self.step)
        self.changes_gradients = may_change_gradients(callbacks.users)
        # What a callback decides comes too late to travel with the gradients. It may be on one rank only.
        steers = not session.ranks.is_alone and may_steer(callbacks.users, self.config.checks.strict)
        self.agrees_each_step, self.strategy.flags = session.ranks.anywhere(steers), self.flags
        self.occasions = Occasions(self, callbacks.average)

    def run(self) -> None:
        self.strategy.wrap(self.program)
        self.session.trial.run(started=False)
        self.call("on_start")
        self.strategy.agree()
        going = not self.at_limit() and not self.session.stays_stopped()
        if self.progress.validation_due:  # it was cut short, or failed, before the resume
            going = self.between_steps(updated=False, ends_epoch=not self.progress.position.batch) and going
        while going:
            going = self.train_epoch() and not self.at_limit()
        self.occasions.finish()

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
                if not self.between_steps(updated, ends_epoch=progress.position.epoch > start.epoch):
                    return False
        if not had_data:
            progress.position = Position(start.epoch + 1)
            self.guard.out_of_data(start.epoch)
        elif progress.position.epoch == start.epoch:  # its last window did not know that it was
            self.advance(Window([], 0, Position(start.epoch + 1)), updated=False)
            return self.between_steps(updated=False, ends_epoch=True)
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
            ends_epoch, number, done = not window.after.batch, self.progress.step + 1, self.progress.unfinished
            metrics = self.step.run(window.batches, window.size, self.before_update, True, ends_epoch, number, done)
        except BadStep as error:  # nothing has touched the weights, so a failure needs no copy of them
            self.guard.bad_step(error)  # raises, unless the user chose to skip such steps
            return False
        if metrics:
            self.advance(window, updated=True)
            counters = {"step": self.view.step, "epoch": self.view.epoch}  # first, and not the user's to replace
            self.call("on_step", counters | metrics | counters)
            if self.progress.step == self.first_step:  # callbacks have their state by now
                self.step.activity = "between"
                self.session.trial.run(started=True)
        return bool(metrics)

    def advance(self, window: Window, updated: bool) -> None:
        progress, every = self.progress, self.config.validate_every
        progress.step += updated
        ends_epoch = window.after.epoch > progress.position.epoch
        due = (updated and progress.step % every == 0) if every else ends_epoch
        progress.position, progress.unfinished, progress.stopped = window.after, {}, False
        progress.validation_due = due and bool(self.program.vals)
        if ends_epoch:
            self.step.activity = "between"
            self.step.schedules.end_epoch(window.after.epoch)

    def before_update(self) -> bool:
        """Returns whether a callback may have changed the gradients."""
        view, progress = self.view, self.progress
        view.step, view.epoch, view.batches = progress.step + 1, progress.position.epoch + 1, self.monitor.batches
        if self.left_in_eval_by is not None:
            self.guard.check_mode(self.left_in_eval_by)
            self.left_in_eval_by = None
        if self.step.phase.prefix:
            self.occasions.before_phase_update()
        else:
            self.call("before_update")
        return self.changes_gradients

    def between_steps(self, updated: bool, ends_epoch: bool) -> bool:
        """Validates, saves and stops when it is time to, on all ranks together. Returns whether to go on."""
        progress, every = self.progress, self.config.checkpoint.every
        scheduled = bool(updated and every and progress.step % every == 0)
        is_routine = updated and not (scheduled or ends_epoch or progress.validation_due or self.at_limit())
        if is_routine and not (self.agrees_each_step or self.strategy.has_news()):
            return True
        if progress.validation_due:
            self.occasions.validate(scheduled=True)
        if ends_epoch:
            self.occasions.end_epoch()
        return self.occasions.save_or_stop(scheduled)

    def flags(self) -> tuple[bool, int, bool, bool]:
        """This rank's reasons to interrupt training: to save, a signal, to stop, and an error that was reported."""
        policy, session = self.config.checkpoint, self.session
        overdue = not policy.every and time.monotonic() - session.saved_at > policy.minutes * 60
        saving = overdue or self.view.saving or session.writer.error is not None  # the next save raises that error
        return saving, self.signals.received, self.view.stopping, bool(session.journal.fatal)

    def at_limit(self) -> bool:
        return self.progress.step >= self.max_steps or self.progress.position.epoch >= self.epochs

    def call(self, hook: str, *arguments: Any, users: bool = True) -> None:
        # If one raises, the activity tells a user's callback from our own work between steps.
        for activity, methods in (("between", self.built_in[hook]), ("callback", self.hooks[hook] if users else ())):
            for method in methods:
                self.step.activity, was_training = activity, self.program.model.training
                method(self.view, *arguments)
                if was_training and not self.program.model.training:
                    self.left_in_eval_by = method
