"""Connects a trainer to its run folder: locks the folder, loads the state from it and saves the state to it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.config import Config, settings
from trainkit.data import StreamSource, deterministic_kernels, fingerprint, generators_kept
from trainkit.engine import NonFiniteError, Step, materialise
from trainkit.engine.half_kernels import half_kernels
from trainkit.findings import Finding, Journal, SettingsError, console, logger
from trainkit.parallel import devices
from trainkit.parallel.fsdp import slots
from trainkit.parallel.sharding import sharded_tensors
from trainkit.storage import resume, run_folder, sharded, store, weights
from trainkit.storage.background import Writer
from trainkit.storage.metrics import MetricsLog
from trainkit.storage.run_folder import FINDINGS, WEIGHTS, RunFolder
from trainkit.storage.state import TrainingState
from trainkit.storage.trial import Trial


class Session:
    def __init__(self, config: Config, step: Step, callbacks: Sequence[Any]) -> None:
        self.config, self.step, self.program = config, step, step.program
        self.strategy, self.ranks = step.strategy, step.strategy.ranks
        self.state = TrainingState(step, callbacks)
        self.journal = Journal(None, config.checks, self.ranks.rank)
        self.trial = Trial(self.state, self.journal)
        self.folder: RunFolder | None = None
        self.metrics: MetricsLog | None = None  # on the first rank, while it trains
        self.resumed = self.ranks.on_main(lambda: settings.resumed_folder(config.to_dict()))
        self.origin: Path | None = None  # the checkpoint that the state came from
        self.saved_at, self.writer = time.monotonic(), Writer()
        self._branch, self._loaded, self._locked, self._trained = 0, False, False, False
        self._notes: list[Finding] = []  # about the resume; reported when training starts
        self.remarks: list[Finding] = []  # about the program; shown as soon as it is opened, and never fatal

    @property
    def claimed_folder(self) -> RunFolder:
        """`folder`, for code that runs only after the session has been opened for writing."""
        assert self.folder is not None
        return self.folder

    @property
    def run_dir(self) -> Path:
        return self.claimed_folder.path

    @property
    def report_dir(self) -> Path | None:
        """The run's folder, if this rank is to write a report there."""
        return self.folder.path if self.folder and self.config.report and self.ranks.is_main else None

    @contextmanager
    def opened(self, write: bool = True) -> Iterator[None]:
        """Loads the state and, with `write`, locks the run folder. May be nested."""
        with self.environment(), ExitStack() as stack:
            if write and not self._locked:
                self._claim_folder(stack)
            if not self._loaded:
                self._load()
            while self.remarks and self.ranks.is_main:
                if (remark := self.remarks.pop(0)).code not in self.config.checks.ignore:
                    self.journal.record(remark)
            yield

    @contextmanager
    def environment(self) -> Iterator[None]:
        config = self.config
        with (
            console.verbosity(config.verbose, self.ranks.is_main),
            devices.selected(self.ranks.device),
            generators_kept(self.ranks.device),
            deterministic_kernels(config.deterministic),
            half_kernels(self.program.model, config.precision, self.ranks.device),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(config.detect_anomaly or torch.is_anomaly_enabled()),
        ):
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        """Opens the logs at the state's step."""
        for note in self._notes if self.ranks.is_main else ():
            self.journal.report(note)
        self._notes = []
        self._branch, branching = self.ranks.on_main(self._choose_branch)
        if branching:  # from now on, the newest checkpoint is on this branch
            self.save()
        self.ranks.on_main(self._start_logs)
        self.ranks.wait()  # one may have been slow to load the checkpoint
        self._trained, self.saved_at = True, time.monotonic()
        try:
            yield
        finally:
            with suppress(Exception):  # only a run that has failed for another reason leaves a write under way
                self.writer.wait()
            for source in self.program.sources:
                source.close()
            if self.metrics is not None:
                with suppress(OSError):  # a full disk has been reported by now
                    self.metrics.close()
                self.metrics = None

    def planned_steps(self) -> tuple[int | None, int | None]:
        """The steps in an epoch and in the whole run, where they are known."""
        max_steps, epochs = self.config.limits()
        batches = self.program.train.batches_per_epoch()
        per_epoch = -(-batches // (self.config.accumulate * self.ranks.size)) if batches else None  # rounded up
        total = min(max_steps, epochs * (per_epoch or math.inf))
        return per_epoch, None if total == math.inf else int(total)

    def state_dict(self) -> dict[str, Any]:
        """What this rank holds, for a failure's bundle."""
        return self.state.state_dict() | self._about_run()

    def _about_run(self) -> dict[str, Any]:
        train = self.program.train
        return {
            "branch": self._branch,
            "circumstances": resume.run_conditions(self.config, train),
            "first_batch": train.first_batch.seen if isinstance(train, StreamSource) else None,
            "recipe_settings": resume.recipe_settings(self.config),
        }

    def save(self, wait: bool = True) -> Path:
        """Writes a checkpoint, or unless `wait` may only begin to. Every rank must call it."""
        for broken in filter(None, self.ranks.gather(self.state.newly_non_finite_weights())):
            raise NonFiniteError(f"{', '.join(broken[:3])} turned non-finite, so no checkpoint was written")
        state, errors = self.state.gathered()
        self.trial.look_over(state, errors)
        with self.shards_written(state) as rest:
            path = self.ranks.on_main(lambda: self._write_checkpoint(rest, wait or store.SHARDS in rest))
        self.saved_at = time.monotonic()
        return path

    def shards_written(self, state: dict[str, Any]) -> AbstractContextManager[dict[str, Any]]:
        """Gives what one rank still has to write. If the model is sharded, every rank must enter it."""
        if self.strategy.shards == 1:
            return nullcontext(state)
        return sharded.written(state, sharded_tensors(self.program), self.run_dir, self.ranks)

    def export(self) -> None:
        """Writes the final weights. Every rank must call it."""
        model = self.program.model
        self.strategy.share_buffers(model)
        state = model.state_dict()  # on every rank, since it may be a collective
        if not self.ranks.is_main:
            weights.write(state, None)
        self.ranks.on_main(lambda: weights.write(state, self.run_dir / WEIGHTS))
        if self.config.export == "pretrained":
            self.strategy.with_whole_model(self._write_pretrained)

    def fingerprints(self) -> list[int]:
        """Of all that `export` writes."""
        return list(map(fingerprint, (*self.program.model.parameters(), *self.program.model.buffers())))

    def stays_stopped(self) -> bool:
        """Whether a callback stopped this run for good. A requeued job must not train past an early stop."""
        if stays := self.state.progress.stopped and self.config.resume == "auto":
            logger.info("A callback stopped this run. To train on, pass resume=%s", self.config.run_dir)
        return stays

    def _write_pretrained(self) -> None:
        """A sharded model's `save_pretrained` reads the weights from the file that has just been written."""
        model = self.program.model
        stored = weights.mapped(self.run_dir / WEIGHTS, without=())["tensors"] if self.strategy.shards > 1 else {}
        stand_ins = {p: nn.Parameter(stored[name], False) for name, p in model.named_parameters() if name in stored}
        with slots.filled(model, stand_ins):
            self.claimed_folder.write_pretrained(model)

    def _claim_folder(self, stack: ExitStack) -> None:
        new = self.folder is None
        if self.folder is None:
            self.folder = RunFolder(self.ranks.on_main(self._choose_folder), self.config)
            self.config.run_dir = self.folder.label
        stack.callback(self._release)
        try:
            self.ranks.on_main(lambda: self._lock(new and not self._continues_in_place()))
        except SettingsError:
            self._release()
            self.folder = None if new else self.folder
            raise
        self._locked = True
        self.folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
        if self.strategy.shards > 1:
            sharded.require_shared(self.run_dir, self.ranks)
        self.journal.path = self.folder.path / FINDINGS

    def _choose_folder(self) -> Path:
        try:
            return run_folder.choose(self.config, self.resumed)
        except OSError as error:
            raise SettingsError(f"cannot make a folder in runs/: {error.strerror}; set run_dir") from None

    def _lock(self, new: bool) -> None:
        self.claimed_folder.lock(new)
        if new:
            self.claimed_folder.refuse_if_used()
            for name in run_folder.OUTPUT_FILES:  # left by an earlier preflight
                (self.run_dir / name).unlink(missing_ok=True)
            self.claimed_folder.write_settings(self.config)

    def _release(self) -> None:
        self._locked = False
        if self.folder is not None:
            self.folder.unlock()

    def _continues_in_place(self) -> bool:
        run = self.resumed and run_folder.run_of(self.resumed)
        return run is not None and self.folder is not None and run.resolve() == self.folder.path.resolve()

    def _load(self) -> None:
        self.ranks.on_main(self.journal.mention_unknown_codes)
        if (folder := self.resumed) is not None:
            choice = self.ranks.on_main(lambda: resume.choose(folder, self.config))
            if choice is None:
                logger.warning("%s has no checkpoint yet, so the run starts from step 0.", folder)
            elif not all(self.ranks.gather(choice.path.exists())):
                raise SettingsError(f"not every rank can read {choice.path}; resuming needs a shared file system")
            else:
                self._branch, self._notes = resume.load(choice, self.state, self.config)
                self.origin = choice.path
                logger.info("Resuming after step %d, from %s", self.state.progress.step, choice.path)
        materialise(self.step)
        self._loaded = True

    def _choose_branch(self) -> tuple[int, bool]:
        """The branch to train on, and whether it is a new one."""
        folder, branching = self.claimed_folder, False
        if self.origin is not None and not self._trained:
            newest = max(folder.checkpoints.all(), default=None)
            # Resuming from anything but the newest checkpoint starts a new branch. The exception is a failure's
            # state that is ahead of that checkpoint.
            ahead = newest is not None and (self._branch, self.state.progress.step) > (newest.branch, newest.step)
            branching = newest is None or not (ahead or newest.path.resolve() == self.origin.resolve())
            if branching:
                if newest is not None:
                    folder.archive_branch(newest.branch)
                if (run := run_folder.run_of(self.origin)) is not None:
                    folder.copy_log_from(run, self._branch)
                self._branch = newest.branch + 1 if newest else 0
        folder.write_settings(self.config)
        return self._branch, branching

    def _start_logs(self) -> None:
        self.metrics = MetricsLog(self.run_dir, self.state.progress.step, self.config.log_every)

    def _write_checkpoint(self, state: dict[str, Any], wait: bool) -> Path:
        if self.metrics is not None:
            self.metrics.flush(sync=True)
        checkpoints, policy, branch = self.claimed_folder.checkpoints, self.config.checkpoint, self._branch
        step, due, text = state["step"], state["validation_due"], settings.to_yaml(self.config)

        def save(tree: Any) -> None:
            checkpoints.save(tree, step, due, text, branch, policy.keep)
            logger.debug("Saved %s", checkpoints.path(step, branch))

        self.writer.write(state | self._about_run(), save, False if wait else policy.background)
        return checkpoints.path(step, branch)
