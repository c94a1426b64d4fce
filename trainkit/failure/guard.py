"""Wraps the training loop, and decides whether a failure is skipped or ends the run."""

from __future__ import annotations

import errno
import faulthandler
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from trainkit.analysis.modes import eval_mode_findings
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.callbacks.progress import ProgressDisplay
from trainkit.data import Batch
from trainkit.engine import BadStep, Measured, evaluate, learning_rates
from trainkit.failure import debugger, folders, killed, peers, together, workers
from trainkit.failure.attempt import Attempt, Failure
from trainkit.failure.bundle import Incident
from trainkit.failure.capture import capture
from trainkit.failure.differences import RecentSteps
from trainkit.failure.monitor import Monitor
from trainkit.failure.skipping import SKIPPED_STEP, Skipper
from trainkit.failure.watchdog import Watchdog
from trainkit.findings import Code, Finding, Interrupted, SettingsError, TrainingFailure, logger
from trainkit.storage.session import Session

T = TypeVar("T")

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


CANNOT_SAVE = Code(
    "cannot-save",
    severity="error",
    stage="failure",
    means="a checkpoint, the final weights or a log could not be written.",
    measured="an `OSError` while saving, or a full disk, quota or file size limit between steps. `evidence` names the "
    "last whole checkpoint.",
    fix="make room or lower `checkpoint.keep`, and resume.",
    limits="the fault may have been temporary, as on a network file system.",
)

DATA_EXHAUSTED = Code(
    "data-exhausted",
    severity="warning",
    stage="training",
    means="`train_loader` gave no batches in a later epoch, so training ended early.",
    measured="an epoch is empty after at least one update. With none, it is a `SettingsError`.",
    fix="an iterator can be read only once. Pass something that starts again, such as a `DataLoader`.",
    limits="you may want only one pass over a stream. Set `epochs=1` then.",
)


class Guard:
    def __init__(self, session: Session) -> None:
        self._session, self._step, self._ranks = session, session.step, session.ranks
        self._run_dir, self._progress = session.run_dir, session.state.progress
        self._skipper, self._claim = Skipper(session), peers.Claim(session.run_dir, session.ranks.rank)
        self._exits = ExitStack()
        self._state: dict[str, Any] | None = None  # these two are as in an Incident
        self._can_rerun = True
        self.display = ProgressDisplay()  # a failure's finding must not be printed under the bar

    def __enter__(self) -> Guard:
        session, stacks = self._session, folders.stacks_file(self._run_dir, self._ranks.rank)
        self._ranks.on_main(lambda: killed.report_earlier_kill(session))
        self.monitor = Monitor(session, self._exits.enter_context(workers.defer_worker_errors(session.program.sources)))
        self._watchdog = Watchdog(session, self.monitor, self._claim)
        self._exits.callback(self._clean_up)
        self._step.report_once = self._report_once
        for source in session.program.sources:
            source.worker_init.stacks_file, source.report_once = stacks, self._report_once
        with suppress(OSError):
            file = self._exits.enter_context(stacks.open("ab"))
            if not faulthandler.is_enabled():  # so that a segfault records where it happened
                faulthandler.enable(file)
                self._exits.callback(faulthandler.disable)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._exits:
            self._watchdog.stop()
            self.display.close()
            self._step.strategy.unwrap()
            if isinstance(error, Exception) and not isinstance(error, TrainingFailure):
                self._ranks.in_lockstep = False
                if not isinstance(error, SettingsError):
                    raise TrainingFailure(self._handle_exception(error)) from error

    def evaluate(self, batch: Batch, report: bool = True) -> list[Measured]:
        """Evaluates one validation batch. If it fails and may be skipped, it gives nothing."""
        self.monitor.validating([batch])
        try:
            measured = evaluate(self._step, batch)
        except Exception as error:
            failure, measured = Failure(error, self._step.activity, batch), []
            if not self._skipper.may_skip(failure):
                raise
            if report:
                with self._step.strategy.solo():  # the other ranks go on, so a sharded model cannot be saved
                    self._report_skip(failure, save=self._step.strategy.shards == 1)
        self.monitor.validating()
        return measured

    def bad_step(self, error: BadStep) -> None:
        """Every rank calls this for the same bad step. Returns if the step can be skipped, and otherwise raises."""
        step, strategy, rank = self._step, self._step.strategy, self._ranks.rank
        self.monitor.heartbeat = None
        strategy.unwrap()
        self.monitor.buffers.restore()
        strategy.share_buffers(step.program.model)
        failed_ranks = error.ranks
        if not failed_ranks or strategy.holds_collectives:  # which spread one rank's NaN to the others' losses
            failed_ranks = strategy.suspects(self._fails_alone, error.ranks) or failed_ranks or [0]
        # Only the first of the failed ranks saves and explains the failure.
        first, failure = failed_ranks[0], Failure.of(error, step)
        if self._skipper.try_skip_step():
            saves = self._ranks.broadcast(self._skipper.still_saves, first)
            self._alone_on(first, lambda: self._report_skip(failure, saves), saves)
            if rank in failed_ranks[1:]:
                self._report_skip(failure, save=False)
            self._ranks.wait()
            strategy.wrap(step.program)
            return
        own = self._alone_on(first, lambda: self._fail(failure))
        is_guilty = rank in failed_ranks
        findings = self._shared(own, first, failure.headline if is_guilty else "")
        raise TrainingFailure(findings) from (failure.error if is_guilty else None)

    def check_mode(self, hook: Callable[..., None]) -> None:
        """Called after the forward pass of the first step since `hook` put the model in eval mode."""
        model, name = self._step.program.model, getattr(hook, "__qualname__", "a callback")
        if self._ranks.is_main and not any(module.training for module in model.modules()):
            hint = f"Call run.model.train() at the end of {name}."
            for finding in eval_mode_findings(model, self.monitor.number, hint, callback=name):
                self._report_once(finding)

    def stop_if_fatal(self) -> None:
        """Ends the run if a callback has reported an error on any rank."""
        if fatal := [finding for found in self._ranks.gather(self._session.journal.fatal) for finding in found]:
            raise TrainingFailure(fatal)

    def interrupt(self, signal: int, checkpoint: Path) -> NoReturn:
        if self._ranks.is_main:
            logger.warning("Stopped by a signal after step %d, and saved %s", self._progress.step, checkpoint)
        raise Interrupted(signal)

    def require_updates(self) -> None:
        if self._progress.skips and not self._progress.step:
            message = "Every step was skipped, so the model has not been trained."
            untrained = SKIPPED_STEP.finding(message, severity="error", stage="training")
            raise TrainingFailure([self._ranks.on_main(lambda: self._session.journal.record(untrained))])

    def out_of_data(self, epoch: int) -> None:
        if (step := self._progress.step) == 0:
            raise SettingsError(
                "train_loader gives no batches: is the dataset empty, or smaller than a batch with drop_last?"
            )
        message = f"train_loader gave no batches in epoch {epoch + 1}, so training ends at step {step}."
        hint = "An iterator can be read only once. Pass something that starts again, such as a DataLoader."
        if self._ranks.is_main:
            self._session.journal.report(DATA_EXHAUSTED.finding(message, step=step, help=hint))

    def _handle_exception(self, error: Exception) -> list[Finding]:
        """Only this rank knows of the exception. The others may be waiting in a collective, so it must use none."""
        strategy, failure = self._step.strategy, Failure.of(error, self._step)
        if not self._ranks.is_alone and self._was_standing_in(failure) and not peers.is_lost_peer(error):
            self._claim.wait_for_another()  # the rank whose batch it is fails too, and can name the sample
        if strategy.shards > 1:
            if (first := together.meet(self._session, self._claim, error)) is not None:
                return self._handle_together(failure, first)
            self._state, self._can_rerun = {}, False
        with strategy.solo():
            if failure.is_non_finite and strategy.holds_collectives and self._can_rerun and not self._fails_alone():
                self._claim.wait_for_another()  # the NaN came through a collective, from a rank that can explain it
            if not self._ranks.is_alone and (peers.is_lost_peer(error) or not self._claim.acquire()):
                secondary = peers.secondary(self.monitor.number, self._claim.failed_rank(), failure.headline)
                return [self._session.journal.record(secondary)]
            try:
                self._restore_buffers(failure)
                return [self._explain_exception(failure)]
            finally:
                if not self._ranks.is_alone:
                    self._claim.mark_saved()

    def _was_standing_in(self, failure: Failure) -> bool:
        own = [batch.number for batch in self.monitor.batches]
        is_in_pass = failure.activity in ("forward", "backward")
        return is_in_pass and failure.batch is not None and failure.batch.number not in own

    def _handle_together(self, failure: Failure, first: int) -> list[Finding]:
        self._restore_buffers(failure)
        saves = self._ranks.broadcast(not self._is_write_error(failure), first)
        own = self._alone_on(first, lambda: self._explain_exception(failure), saves)
        return self._shared(own, first, "" if peers.is_lost_peer(failure.error) else failure.headline)

    def _alone_on(self, rank: int, work: Callable[[], T], saves: bool = True) -> T | None:
        """Every rank must call it. `saves` is whether the work may write a bundle."""
        session, strategy = self._session, self._step.strategy

        def alone() -> T:
            with strategy.solo():
                return work()

        with together.shards_saved(session) if saves and strategy.shards > 1 else nullcontext() as self._state:
            return strategy.attended(alone, rank)

    def _shared(self, own: Finding | None, first: int, error: str) -> list[Finding]:
        """The first failed rank's finding, and on the others a note that they only followed."""
        findings = [finding for finding in self._ranks.gather(own) if finding is not None]
        if own is None:
            secondary = peers.secondary(self.monitor.number, first, error)
            findings.append(self._session.journal.record(secondary, show=False))
        return findings

    def _restore_buffers(self, failure: Failure) -> None:
        if failure.activity in ("forward", "backward") or self.monitor.is_validating:
            with suppress(RuntimeError):  # a CUDA error may have left the device unusable
                self.monitor.buffers.restore()

    def _is_write_error(self, failure: Failure) -> bool:
        if not isinstance(error := failure.error, OSError):
            return False
        return self.monitor.is_saving or (error.errno in _DISK_FULL and failure.activity == "between")  # a log's write

    def _explain_exception(self, failure: Failure) -> Finding:
        if isinstance(failure.error, OSError) and self._is_write_error(failure):
            return self._session.journal.record(self._cannot_save(failure.error))
        if failure.is_dead_worker and self.monitor.dead_workers:  # torch's own error names the signal
            failure = Failure(self.monitor.dead_workers[0], "load")
        return self._fail(failure)

    def _fail(self, failure: Failure) -> Finding:
        self.display.close()
        with suppress(RuntimeError):
            self._step.zero_grad()
        finding, origin = capture(self._session, self._incident(failure))
        if note := self._skipper.stop_reason:
            finding = replace(finding, evidence={"stopped": note} | finding.evidence)
        finding = self._session.journal.record(finding)
        for record in (self._run_dir / folders.IN_FLIGHT).glob("rank-*.json"):  # or other ranks would look killed
            record.unlink(missing_ok=True)
        debugger.open_if_asked(self._session.config, origin)
        return finding

    def _report_skip(self, failure: Failure, save: bool) -> None:
        self._skipper.report(self._incident(failure, skipped=True), save)

    def _report_once(self, finding: Finding) -> None:
        earlier = {(found.code, found.severity) for found in self._session.journal.findings}
        if (finding.code, finding.severity) not in earlier:
            self._session.journal.report(replace(finding, step=self.monitor.number))

    def _incident(self, failure: Failure, skipped: bool = False) -> Incident:
        monitor, rate = self.monitor, None
        with suppress(RuntimeError):  # it may be a tensor on a device that is lost
            rate = learning_rates(self._step.phase.optimizers[0].param_groups)[0]
        past = RecentSteps(list(monitor.rows), [] if monitor.is_validating else list(monitor.specs), rate)
        incident = Incident(monitor.number, failure, monitor.batches, monitor.is_validating, past, skipped)
        return incident._replace(state=self._state, can_rerun=self._can_rerun)

    def _fails_alone(self) -> bool:
        step, batches = self._step.alone(phases=[self._step.phase]), self.monitor.batches
        with sandbox(step_objects(step, with_data=False)) as snapshot:
            return bool(batches) and Attempt(step, snapshot.restore, self.monitor.is_validating)(batches) is not None

    def _cannot_save(self, error: OSError) -> Finding:
        folder, reason = self._session.claimed_folder, os.strerror(error.errno) if error.errno else str(error)
        whole = [checkpoint.path.name for checkpoint in folder.checkpoints.all()]
        cause = "The disk is full" if error.errno in _DISK_FULL else "Writing failed"
        return CANNOT_SAVE.finding(
            f"{cause}, so {folder.label} could not be saved: {reason}.",
            step=self._progress.step,
            evidence={"last whole checkpoint": whole[-1] if whole else "none"},
            help=f"Make room, or lower checkpoint.keep, and go on with resume={folder.label}.",
        )

    def _clean_up(self) -> None:
        self.monitor.in_flight.remove()
        folders.stacks_file(self._run_dir, self._ranks.rank).unlink(missing_ok=True)
        with suppress(OSError):  # the last rank to leave removes it
            (self._run_dir / folders.IN_FLIGHT).rmdir()
