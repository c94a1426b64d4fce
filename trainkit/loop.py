"""The one training loop. Read it from `run` downwards."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit import validation
from trainkit.callbacks import Run, collect_hooks
from trainkit.data import Position, Window
from trainkit.failure.guard import Guard
from trainkit.findings import Finding, Interrupted, SettingsError, TrainingFailure
from trainkit.history import Row
from trainkit.report.console import format_metrics, logger
from trainkit.session import Session
from trainkit.signals import StopSignals
from trainkit.step import Measured


class Loop:
    def __init__(self, session: Session, guard: Guard, signals: StopSignals, callbacks: Sequence[Any]) -> None:
        assert session.folder is not None
        self.session, self.guard, self.signals = session, guard, signals
        self.config, self.cluster, self.step = session.config, session.cluster, session.step
        self.progress, self.hooks = session.state.progress, collect_hooks(callbacks)
        self.max_steps, self.epochs = self.config.limits()
        self.validated_at: int | None = None
        per_epoch, total = session.planned_steps()
        self.view = Run(
            model=self.step.model,
            optimizer=self.step.optimizer,
            config=self.config,
            run_dir=session.folder.path,
            report=session.journal.report,
            log=session.tracker.scalars if session.tracker else lambda values, step: None,
            step=self.progress.step,
            epoch=self.progress.position.epoch + 1,
            steps_per_epoch=per_epoch,
            total_steps=total,
            _cluster=self.cluster,
            _step=self.step,
        )

    def run(self) -> None:
        session, step, progress = self.session, self.step, self.progress
        step.synchronise(self.cluster.size)
        self.guard.start(self.view.total_steps)
        self.call("on_start")
        if any(self.cluster.highest(step.has_unsynchronised())):
            step.synchronise(self.cluster.size)
        going = not self.at_limit() and not self.stays_stopped()
        while going:
            going = self.train_epoch() and not self.at_limit()
        if progress.skips and not progress.step:
            message = "Every step was skipped, so the model has not been trained."
            untrained = Finding("skipped-step", "error", "training", message)
            raise TrainingFailure([self.cluster.on_main(lambda: session.journal.record(untrained))])
        step.zero_grad()
        self.save()
        # After the checkpoint, so that a run that stops here and resumes matches one that does not stop.
        if self.validated_at != progress.step:
            self.validate()
        self.guard.resting(saving=True)
        self.cluster.share_buffers(step.model)
        self.cluster.on_main(lambda: session.folder.write_weights(step.model))  # type: ignore[union-attr]
        self.call("on_end")
        self.stop_if_fatal(*self.cluster.highest(bool(session.journal.fatal)))

    def train_epoch(self) -> bool:
        """The rest of the current epoch. Returns whether to go on."""
        config, progress, start = self.config, self.progress, self.progress.position
        had_data = start.batch > 0
        with closing(self.session.train.windows(start, config.accumulate)) as windows:
            while (window := self.fetch(windows)) is not None:
                had_data = had_data or window.size > 0
                updated = window.size > 0 and self.train_step(window)
                progress.position = window.after
                every = config.validate_every
                if (updated and progress.step % every == 0) if every else window.ends_epoch:
                    self.validate(scheduled=True)
                if not self.between_steps(updated):
                    return False
                if window.ends_epoch:
                    break
        progress.position = Position(start.epoch + 1)
        if not had_data:
            self.out_of_data(start.epoch)
        return had_data

    def fetch(self, windows: Iterator[Window]) -> Window | None:
        self.guard.loading()
        started = time.perf_counter()
        window = next(windows, None)
        self.view._load_seconds += time.perf_counter() - started
        return window

    def train_step(self, window: Window) -> bool:
        """Forward, backward, check, update. Returns whether there was an update."""
        step, guard, view = self.step, self.guard, self.view
        guard.computing(window)
        unloadable = any(batch.error is not None for batch in window.batches)
        # DDP averages over ranks, so this makes the gradient the mean over the window's batches.
        measured = step.backward([] if unloadable else window.batches, self.cluster.size / window.size)
        shares = self.cluster.gather((measured, unloadable))
        metrics = mean_metrics([share for share, _ in shares])
        # Nothing has touched the weights yet, so a failure here needs no copy of them.
        if any(failed for _, failed in shares) or not math.isfinite(metrics["loss"] + measured.grad_norm):
            guard.bad_step(shares)  # raises, unless this is fp16 overflow or the user chose to skip
            return False
        view.step, view.epoch = self.progress.step + 1, self.progress.position.epoch + 1
        view._batches = window.batches
        self.call("before_update")
        lr = float(step.optimizer.param_groups[0].get("lr") or 0)
        step.update(measured.grad_norm)
        self.progress.step, self.progress.position = view.step, window.after
        counters = {"step": view.step, "epoch": view.epoch}  # first in the row, and not the user's to replace
        row = {**counters, **metrics, "lr": lr, "grad_norm": measured.grad_norm, **counters}
        guard.updated(row)
        if self.session.tracker is not None:
            self.session.tracker.log(row)
        self.call("on_step", row)
        return True

    def between_steps(self, updated: bool) -> bool:
        """Saves and stops when it is time to, on all ranks together. Returns whether to go on."""
        session, progress, policy = self.session, self.progress, self.config.checkpoint
        if policy.every:
            due = updated and progress.step % policy.every == 0
        else:
            due = time.monotonic() - session.saved_at > policy.minutes * 60
        flags = due, self.signals.received, self.view._stopping, bool(session.journal.fatal)
        saving, signal, stopping, fatal, unfrozen = self.cluster.highest(*flags, self.step.has_unsynchronised())
        progress.stopped = bool(stopping)
        if unfrozen:
            self.step.synchronise(self.cluster.size)
        if stopping or self.at_limit():
            return False
        if saving or signal or fatal:
            path = self.save()
            self.stop_if_fatal(fatal)
            if signal:
                if self.cluster.is_main:
                    logger.warning("Stopped by a signal after step %d, and saved %s", progress.step, path)
                raise Interrupted(signal)
        return True

    def at_limit(self) -> bool:
        return self.progress.step >= self.max_steps or self.progress.position.epoch >= self.epochs

    def stays_stopped(self) -> bool:
        """A requeued job must not train past an early stop."""
        if stays := self.progress.stopped and self.config.resume == "auto":
            logger.info("A callback stopped this run. To train on, pass resume=%s", self.config.run_dir)
        return stays

    def save(self) -> Path:
        self.guard.resting(saving=True)
        return self.session.save()

    def validate(self, scheduled: bool = False) -> None:
        session, step = self.session, self.progress.step
        if session.val is None:
            return
        self.guard.validating()
        metrics = validation.validate(self.step, session.val, self.config.val_batches, self.guard.evaluate)
        self.guard.resting()
        self.validated_at = step
        if not metrics:
            return
        if session.tracker is not None:
            session.tracker.amend(metrics, step)
        logger.info("epoch %d  step %d  %s", self.view.epoch, step, format_metrics(metrics))
        if scheduled and isinstance(scheduler := self.step.scheduler, ReduceLROnPlateau):
            followed = "val/loss" if scheduler.mode == "min" else "val/accuracy"
            if followed not in metrics:
                raise ValueError(f"ReduceLROnPlateau follows {followed}, but validation gives {', '.join(metrics)}")
            scheduler.step(metrics[followed])
        self.call("on_validation", metrics)

    def call(self, hook: str, *arguments: Row) -> None:
        for method in self.hooks[hook]:
            self.step.phase = "callback"
            method(self.view, *arguments)

    def stop_if_fatal(self, fatal: int) -> None:
        if fatal:
            raise TrainingFailure(f for found in self.cluster.gather(self.session.journal.fatal) for f in found)

    def out_of_data(self, epoch: int) -> None:
        if (step := self.progress.step) == 0:
            raise SettingsError(
                "train_loader gives no batches: is the dataset empty, or smaller than a batch with drop_last?"
            )
        message = f"train_loader gave no batches in epoch {epoch + 1}, so training ends at step {step}."
        hint = "An iterator can be read only once. Pass something that starts again, such as a DataLoader."
        if self.cluster.is_main:
            self.view.report(Finding("data-exhausted", "warning", "training", message, step=step, help=hint))


def mean_metrics(shares: Sequence[Measured]) -> dict[str, float]:
    sums, counts = dict(shares[0].sums), dict(shares[0].counts)
    for share in shares[1:]:
        for name, total in share.sums.items():
            sums[name], counts[name] = sums.get(name, 0.0) + total, counts.get(name, 0) + share.counts[name]
    return {name: total / counts[name] for name, total in sums.items()}
