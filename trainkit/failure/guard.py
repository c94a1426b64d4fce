"""Stands around the loop: keeps what a failure would need, and decides what one leads to."""

from __future__ import annotations

import errno
import faulthandler
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import TracebackType

from trainkit import validation
from trainkit.data import Batch, Window
from trainkit.failure import inflight, killed, peers, workers
from trainkit.failure.attempt import Attempt, Failure
from trainkit.failure.bundle import Incident
from trainkit.failure.capture import capture, debug_if_asked
from trainkit.failure.differences import Form, Past, form_of
from trainkit.failure.skipping import Skipper
from trainkit.failure.watchdog import Watchdog
from trainkit.findings import Finding, SettingsError, TrainingFailure
from trainkit.history import Row
from trainkit.report.console import ProgressDisplay
from trainkit.session import Session
from trainkit.state.snapshot import BufferBackup, no_trace
from trainkit.step import Measured, NonFiniteError
from trainkit.tracking import RECENT_ROWS

_FORM_EVERY = 16  # steps; looking at every batch's shapes would show in a fast loop
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Guard:
    def __init__(self, session: Session) -> None:
        assert session.folder is not None
        self._session, self._step, self._cluster = session, session.step, session.cluster
        self._run_dir, self._progress = session.folder.path, session.state.progress
        self._buffers, self._skipper = BufferBackup(session.step.model), Skipper(session)
        self._claim = peers.Claim(self._run_dir, session.cluster.rank)
        self._rows: deque[Row] = deque(maxlen=RECENT_ROWS)
        self._forms: deque[Form] = deque(maxlen=64)
        self._batches: Sequence[Batch] = ()
        self._number, self._validating, self._saving = self._progress.step + 1, False, True
        self._display: ProgressDisplay | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Guard:
        session, rank = self._session, self._cluster.rank
        self._cluster.on_main(lambda: killed.acknowledge(session))
        self._record = inflight.InFlight(self._run_dir, rank, self._cluster.size)
        self._watchdog = Watchdog(session, self._claim, self._record.remove)
        self._exits.callback(self._clean_up)
        stacks = inflight.stacks_file(self._run_dir, rank)
        for source in filter(None, (session.train, session.val)):
            source.worker_init.stacks_file = stacks
        self._deaths = self._exits.enter_context(workers.deaths_held(session.train, session.val))
        with suppress(OSError):
            file = self._exits.enter_context(stacks.open("ab"))
            if not faulthandler.is_enabled():  # so that a segfault leaves its line
                faulthandler.enable(file)
                self._exits.callback(faulthandler.disable)
        return self

    def start(self, total_steps: int | None) -> None:
        tracker = self._session.tracker
        self._rows.extend(self._cluster.on_main(lambda: list(tracker.recent) if tracker else []))
        self._display, self._saving = ProgressDisplay(self._progress.step, total_steps), False
        self._step.phase = "between"

    def loading(self) -> None:
        self._step.phase, self._step.batch, self._batches = "load", None, ()
        self._number, self._saving = self._progress.step + 1, False
        self._beat("load")
        if self._deaths:
            raise self._deaths[0]

    def computing(self, window: Window) -> None:
        self._batches = window.batches
        self._buffers.take()
        self._beat("step", [batch.indices for batch in window.batches])

    def updated(self, row: Row) -> None:
        self._step.phase = "between"
        self._rows.append(row)
        if self._batches and (len(self._forms) < _FORM_EVERY or row["step"] % _FORM_EVERY == 0):
            self._forms.append(form_of(self._batches[0].data))
            if len(self._forms) == 1:
                self._session.keep_preview(self._batches)
        if self._display is not None:
            self._display.update(row)

    def validating(self) -> None:
        self._step.phase, self._step.batch, self._batches = "load", None, ()
        self._number, self._validating, self._saving = self._progress.step, True, False
        self._beat("validation")

    def evaluate(self, batch: Batch) -> validation.Totals:
        self._batches = [batch]
        self._beat("validation", [batch.indices])
        try:
            totals = validation.evaluate(self._step, batch)
        except Exception as error:
            failure = Failure(error, self._step.phase, batch)
            if not self._skipper.may_skip(failure):
                raise
            self._skipper.report(self._incident(failure, skipped=True))
            totals = {}
        self._step.phase, self._step.batch, self._batches = "load", None, ()
        return totals

    def resting(self, saving: bool = False) -> None:
        """Between steps, where nothing is in flight."""
        self._step.phase, self._batches, self._validating, self._saving = "between", (), False, saving
        self._number = self._progress.step
        self._beat("save" if saving else "between")
        self._watchdog.pulse = None

    def bad_step(self, shares: Sequence[tuple[Measured, bool]]) -> None:
        """All ranks know that the step is not sound. Returns if it can be dropped, and else raises."""
        session, step, cluster = self._session, self._step, self._cluster
        losses = [math.nan if unloadable else share.sums.get("loss", 0.0) for share, unloadable in shares]
        guilty = [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]
        if not guilty and step.may_overflow():
            step.lower_scale()
            return
        self._watchdog.pulse = None
        step.desynchronise()
        self._buffers.restore()
        cluster.share_buffers(step.model)
        guilty = guilty or self._ranks_with_bad_gradients()
        failure = self._own_failure(shares[cluster.rank][0]) if cluster.rank in guilty else None
        if self._skipper.take_step():
            if failure is not None:
                self._skipper.report(self._incident(failure, skipped=True), save=cluster.rank == guilty[0])
            step.synchronise(cluster.size)
            return
        own = self._fail(failure) if failure and cluster.rank == guilty[0] else None
        findings = [finding for finding in cluster.gather(own) if finding is not None]
        if own is None:
            error = failure.headline if failure else ""
            findings.append(session.journal.record(peers.secondary(self._number, guilty[0], error), show=False))
        raise TrainingFailure(findings) from (failure.error if failure else None)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._exits:
            self._watchdog.stop()
            self._close_display()
            self._step.desynchronise()
            if isinstance(error, Exception) and not isinstance(error, TrainingFailure):
                self._cluster.in_step = False
                if not isinstance(error, SettingsError):
                    raise TrainingFailure([self._unforeseen(error)]) from error

    def _unforeseen(self, error: Exception) -> Finding:
        """This rank is alone with an exception, and the others may be inside a collective."""
        journal, step = self._session.journal, self._step
        failure = Failure(error, step.phase, step.batch)
        if self._cluster.size > 1 and (peers.is_lost_peer(error) or not self._claim.take()):
            return journal.record(peers.secondary(self._number, self._claim.failed_rank(), failure.headline))
        try:
            if isinstance(error, OSError) and (self._saving or (error.errno in _NO_ROOM and step.phase == "between")):
                return journal.record(self._cannot_save(error))
            if step.phase in ("forward", "backward") and not self._validating:
                with suppress(RuntimeError):  # the device may be lost
                    self._buffers.restore()
            if failure.is_dead_worker and self._deaths:  # which also names the signal
                failure = Failure(self._deaths[0], "load")
            return self._fail(failure)
        finally:
            if self._cluster.size > 1:
                self._claim.settle()

    def _fail(self, failure: Failure) -> Finding:
        self._close_display()
        with suppress(RuntimeError):
            self._step.zero_grad()
        finding, origin = capture(self._session, self._incident(failure))
        if note := self._skipper.exhausted:
            finding = replace(finding, evidence={"stopped": note} | finding.evidence)
        finding = self._session.journal.record(finding)
        for record in (self._run_dir / inflight.FOLDER).glob("rank-*.json"):  # or a peer would seem killed
            record.unlink(missing_ok=True)
        debug_if_asked(self._session, origin)
        return finding

    def _incident(self, failure: Failure, skipped: bool = False) -> Incident:
        lr = float(self._step.optimizer.param_groups[0].get("lr") or 0)
        past = Past(list(self._rows), [] if self._validating else list(self._forms), lr)
        return Incident(self._number, failure, self._batches, self._validating, past, skipped)

    def _own_failure(self, measured: Measured) -> Failure:
        for batch in self._batches:
            if batch.error is not None:
                return Failure(batch.error, "load", batch)
        try:
            self._step.overflowed(measured.sums.get("loss", 0) / max(len(self._batches), 1), measured.grad_norm)
        except NonFiniteError as error:
            return Failure(error, self._step.phase)
        raise AssertionError("a guilty rank has a non-finite loss or gradient")

    def _ranks_with_bad_gradients(self) -> list[int]:
        """The all-reduce has spread them to every rank, so each tries its own batches alone."""
        if self._cluster.size == 1:
            return [0]
        with no_trace(self._step) as snapshot:
            failed = bool(self._batches) and Attempt(self._step, snapshot.restore)(self._batches) is not None
        return [rank for rank, bad in enumerate(self._cluster.gather(failed)) if bad] or [0]

    def _cannot_save(self, error: OSError) -> Finding:
        assert self._session.folder is not None
        folder, reason = self._session.folder, os.strerror(error.errno) if error.errno else str(error)
        whole = [checkpoint.path.name for checkpoint in folder.checkpoints.all()]
        cause = "The disk is full" if error.errno in _NO_ROOM else "Writing failed"
        return Finding(
            "cannot-save",
            "error",
            "failure",
            f"{cause}, so {folder.shown} could not be saved: {reason}.",
            step=self._progress.step,
            evidence={"last whole checkpoint": whole[-1] if whole else "none"},
            help=f"Make room, or lower checkpoint.keep, and go on with resume={folder.shown}.",
        )

    def _beat(self, phase: str, samples: object = None) -> None:
        epoch, batch, _ = self._progress.position
        self._watchdog.pulse = (self._number, time.monotonic())
        self._record.write(self._number, phase, epoch, batch, samples)

    def _close_display(self) -> None:
        if self._display is not None:
            self._display.close()

    def _clean_up(self) -> None:
        self._record.remove()
        inflight.stacks_file(self._run_dir, self._cluster.rank).unlink(missing_ok=True)
        with suppress(OSError):  # the last rank to leave removes it
            (self._run_dir / inflight.FOLDER).rmdir()
