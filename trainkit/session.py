"""Everything around the loop: the user's objects made ready, the run folder, resume and saving."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit import resume, run_folder, settings
from trainkit.cluster import Cluster
from trainkit.config import Config
from trainkit.data import Batch, Source
from trainkit.findings import Finding, Interrupted, SettingsError
from trainkit.journal import Journal
from trainkit.report import console, html, samples, status
from trainkit.report.console import logger
from trainkit.run_folder import FINDINGS, RunFolder
from trainkit.seeding import deterministic_kernels, generators_kept
from trainkit.state.training import TrainingState
from trainkit.step import NonFiniteError, Step
from trainkit.tracking import Tracker


class Session:
    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        step: Step,
        train: Source,
        val: Source | None,
        callbacks: Sequence[Any],
    ) -> None:
        self.config, self.cluster, self.step, self.train, self.val = config, cluster, step, train, val
        self.state = TrainingState(step, callbacks)
        self.journal = Journal(None, config.checks, cluster.rank)
        self.folder: RunFolder | None = None
        self.tracker: Tracker | None = None  # on the first rank, while it trains
        self.resumed = cluster.on_main(lambda: settings.resumed_folder(config.to_dict()))
        self.origin: Path | None = None  # the checkpoint that the state came from
        self.saved_at = time.monotonic()
        self._branch, self._ready, self._locked, self._trained = 0, False, False, False
        self._notes: list[Finding] = []

    @contextmanager
    def opened(self, write: bool = True) -> Iterator[None]:
        """Loads the state and, to `write`, holds the run folder. May be nested."""
        with self.environment(), ExitStack() as stack:
            if write and not self._locked:
                self._claim_folder(stack)
            if not self._ready:
                self._load()
            yield

    @contextmanager
    def environment(self) -> Iterator[None]:
        config = self.config
        with (
            console.verbosity(config.verbose, self.cluster.is_main),
            generators_kept(self.cluster.device),
            deterministic_kernels(config.deterministic),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(config.detect_anomaly or torch.is_anomaly_enabled()),
        ):
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        """Opens the logs at the state's step."""
        for note in self._notes if self.cluster.is_main else ():
            self.journal.report(note)
        self._notes = []
        self.cluster.on_main(self._begin)
        self._trained, self.saved_at = True, time.monotonic()
        try:
            yield
        finally:
            for source in (self.train, self.val):
                if source is not None:
                    source.close()
            if self.tracker is not None:
                with suppress(OSError):  # a full disk has been reported by now
                    self.tracker.close()
                self.tracker = None

    def planned_steps(self) -> tuple[int | None, int | None]:
        """The steps in an epoch and in the whole run, where they are known."""
        max_steps, epochs = self.config.limits()
        batches = self.train.batches_per_epoch()
        per_epoch = -(-batches // (self.config.accumulate * self.cluster.size)) if batches else None
        total = min(max_steps, epochs * (per_epoch or math.inf))
        return per_epoch, None if total == math.inf else int(total)

    def state_dict(self) -> dict[str, Any]:
        return self.state.state_dict() | {
            "branch": self._branch,
            "circumstances": resume.circumstances(self.config, self.train),
            "recipe_settings": resume.recipe_settings(self.config),
        }

    def save(self) -> Path:
        """Writes a checkpoint. Every rank must call it."""
        path = self.cluster.on_main(self._write_checkpoint)
        self.saved_at = time.monotonic()
        return path

    @contextmanager
    def reported(self) -> Iterator[None]:
        """However training ends, the run's status and its report say so."""
        assert self.folder is not None
        try:
            with status.recorded(self.folder.path, self.state.progress.step) if self.cluster.is_main else nullcontext():
                yield
        except (Interrupted, KeyboardInterrupt):  # the scheduler's kill may be seconds away
            raise
        except Exception:
            self.write_report()
            raise
        self.write_report()

    def write_report(self) -> None:
        self._for_report(html.write_report)

    def keep_preview(self, batches: Sequence[Batch]) -> None:
        """The samples that the report shows: the first that the run sees."""
        if self.folder is not None and not (self.folder.path / "samples.json").exists():
            self._for_report(lambda run_dir: samples.save_samples(run_dir, batches, self.train.dataset))

    def _for_report(self, write: Callable[[Path], object]) -> None:
        if self.config.report and self.cluster.is_main and self.folder is not None:
            try:
                write(self.folder.path)
            except Exception as error:  # a report is never worth a run, nor its real error
                logger.warning("report.html could not be written: %s: %s", type(error).__name__, error)

    def materialise(self) -> None:
        """Gives lazy modules their weights, the same ones whether or not preflight runs."""
        if self.step.is_lazy():
            # If this fails, so will the first step, where the failure is explained.
            with suppress(Exception), self.step.alone(), self.step.evaluating():
                self.step.forward(self.train.peek(1)[0], "lazy")

    def _claim_folder(self, stack: ExitStack) -> None:
        new = self.folder is None
        if self.folder is None:
            self.folder = RunFolder(self.cluster.on_main(self._choose_folder))
            self.config.run_dir = self.folder.shown
        stack.callback(self._release)
        try:
            self.cluster.on_main(lambda: self._lock(new and not self._continues_in_place()))
        except SettingsError:
            self._release()
            self.folder = None if new else self.folder
            raise
        self._locked = True
        self.folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
        self.journal.path = self.folder.path / FINDINGS

    def _choose_folder(self) -> Path:
        try:
            return run_folder.choose(self.config, self.resumed)
        except OSError as error:
            raise SettingsError(f"cannot make a folder in runs/: {error.strerror}; set run_dir") from None

    def _lock(self, new: bool) -> None:
        assert self.folder is not None
        self.folder.lock(new)
        if new:
            self.folder.refuse_if_used()
            for name in run_folder.BY_PRODUCTS:  # an earlier preflight's
                (self.folder.path / name).unlink(missing_ok=True)
            self.folder.write_settings(self.config)

    def _release(self) -> None:
        self._locked = False
        if self.folder is not None:
            self.folder.unlock()

    def _continues_in_place(self) -> bool:
        run = self.resumed and run_folder.run_of(self.resumed)
        return run is not None and self.folder is not None and run.resolve() == self.folder.path.resolve()

    def _load(self) -> None:
        if (folder := self.resumed) is not None:
            choice = self.cluster.on_main(lambda: resume.choose(folder, self.config))
            if choice is None:
                logger.warning("%s has no checkpoint yet, so the run starts from step 0.", folder)
            elif not all(self.cluster.gather(choice.path.exists())):
                raise SettingsError(f"not every rank can read {choice.path}; resuming needs a shared file system")
            else:
                self._branch, self._notes = resume.load(choice, self.state, self.train, self.config)
                self.origin = choice.path
                logger.info("Resuming after step %d, from %s", self.state.progress.step, choice.path)
        self.materialise()
        self._ready = True

    def _begin(self) -> None:
        assert self.folder is not None
        folder, existing = self.folder, self.folder.checkpoints.all()
        branching = False
        if self.origin is not None and not self._trained:
            newest = existing[-1] if existing else None
            # A failure's state that lies ahead of the newest checkpoint continues its branch.
            ahead = newest is not None and (self._branch, self.state.progress.step) > newest[:2]
            branching = newest is None or not (ahead or newest.path.resolve() == self.origin.resolve())
            if branching and newest is not None:
                folder.set_aside(newest.branch)
            if branching and (run := run_folder.run_of(self.origin)) is not None:
                folder.take_log(run, self._branch)
            if branching:
                self._branch = newest.branch + 1 if newest else 0
        folder.write_settings(self.config)
        if branching:  # from now on, the newest checkpoint is on this branch
            self._write_checkpoint()
        self.tracker = Tracker(folder.path, self.state.progress.step, self.config.log_every)

    def _write_checkpoint(self) -> Path:
        assert self.folder is not None
        if spoiled := self.state.spoiled_weights():
            raise NonFiniteError(f"{', '.join(spoiled[:3])} turned non-finite, so no checkpoint was written")
        if self.tracker is not None:
            self.tracker.flush(sync=True)
        checkpoints, text = self.folder.checkpoints, settings.to_yaml(self.config)
        path = checkpoints.save(self.state_dict(), text, self._branch, self.config.checkpoint.keep)
        logger.debug("Saved %s", path)
        return path


def prepare_model(model: Any, optimizer: Any, others: Sequence[Any], device: torch.device) -> tuple[nn.Module, Any]:
    """The user's own module, on the device and in training mode, and their compiled wrapper if any."""
    if not isinstance(model, nn.Module):
        raise SettingsError(f"model must be an nn.Module, not {type(model).__name__}")
    if not all(hasattr(optimizer, name) for name in ("param_groups", "step")) or isinstance(optimizer, type):
        raise SettingsError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SettingsError("LBFGS is not supported, because it runs the step itself through a closure")
    if any("fsdp" in type(module).__module__ for module in model.modules()):
        raise SettingsError("FSDP is not supported yet; pass the plain model and launch with DDP")
    compiled = None
    while isinstance(model, nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        inner = model._modules.get("_orig_mod", model._modules.get("module"))
        compiled = model if "_orig_mod" in model._modules and not hasattr(inner, "reducer") else compiled
        model = inner
    before = {parameter.device for parameter in model.parameters()}
    for module in (model, *others):
        if isinstance(module, nn.Module):
            module.to(device)
    if optimizer.state and before != {parameter.device for parameter in model.parameters()}:
        optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to the parameters
    if not model.training:  # otherwise, a part that is in eval mode is so on purpose
        model.train()
    return model, compiled
