"""The trainer that users hold. The loop itself is in `loop.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit import cluster, settings
from trainkit.callbacks import as_tuple, collect_hooks
from trainkit.config import Config
from trainkit.data import open_source
from trainkit.failure.guard import Guard
from trainkit.failure.replay import Replay, replay
from trainkit.findings import Finding, SettingsError
from trainkit.history import History
from trainkit.loop import Loop
from trainkit.objective import Objective
from trainkit.report.console import logger
from trainkit.run_folder import METRICS
from trainkit.session import Session, prepare_model
from trainkit.signals import StopSignals
from trainkit.step import Step


class Trainer:
    """Trains any `nn.Module`, in place, on the CPU, one GPU or many ranks.

    The loss is `loss_fn(model(x), y)`, or `step_fn(model, batch)`, or else `model(**batch)`.
    `config` is a nested mapping or a `Config`; docs/settings.md lists its keys.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        train_loader: Iterable[Any],
        loss_fn: Callable[..., Any] | None = None,
        *,
        step_fn: Callable[..., Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        scheduler: Any = None,
        callbacks: Sequence[Any] = (),
        config: Config | Mapping[str, Any] | None = None,
    ) -> None:
        ranks = cluster.join()
        self.config = config = ranks.on_main(lambda: settings.from_python(config))
        config.seed = seed = ranks.on_main(torch.initial_seed) if config.seed is None else config.seed
        self.model, compiled = prepare_model(model, optimizer, (loss_fn, step_fn), ranks.device)
        self.optimizer, self.scheduler, self.callbacks = optimizer, scheduler, as_tuple(callbacks)
        if scheduler is not None and (isinstance(scheduler, type) or not hasattr(scheduler, "step")):
            raise SettingsError(f"scheduler must be an object such as StepLR(optimizer, 100), not {scheduler!r}")
        if isinstance(scheduler, ReduceLROnPlateau) and val_loader is None:
            raise SettingsError("ReduceLROnPlateau follows the validation loss, so it needs a val_loader")
        if config.on_failure == "pdb" and ranks.size > 1:
            raise SettingsError("on_failure=pdb needs one process; give it to the replay of the failure instead")
        objective = Objective(loss_fn, step_fn, config.precision, ranks.device)
        step = Step(self.model, optimizer, objective, scheduler, config, ranks.device)
        step.compiled = torch.compile(self.model) if config.compile and compiled is None else compiled
        train = open_source(train_loader, ranks, seed, "train", config.skip_samples)
        val = None if val_loader is None else open_source(val_loader, ranks, seed, "val")
        self._session = Session(config, ranks, step, train, val, self.callbacks)
        collect_hooks(self.callbacks)

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, once there is one."""
        return self._session.folder.path if self._session.folder else None

    @property
    def history(self) -> History:
        if self._session.tracker is not None:
            self._session.tracker.flush()
        return History(self.run_dir / METRICS if self.run_dir else None)

    @property
    def findings(self) -> list[Finding]:
        """What this rank has reported so far."""
        return list(self._session.journal.findings)

    def fit(self) -> None:
        """Trains to `max_steps` or `epochs`. Raises TrainingFailure, or Interrupted after a signal."""
        if self.config.debug == "only":
            raise SettingsError("debug=only asks for preflight alone, which needs DebugTrainer")
        if self.config.replay is not None:
            raise SettingsError("replay is set: call trainer.replay(path) instead of fit")
        session = self._session
        with session.opened():
            if self.config.debug and not hasattr(self, "preflight"):
                logger.warning("debug=true, but a plain Trainer runs no checks: use DebugTrainer for them.")
            with StopSignals() as signals, session.reported(), Guard(session) as guard, session.training():
                Loop(session, guard, signals, self.callbacks).run()
            logger.info("Finished at step %d. The run is in %s", session.state.progress.step, self.config.run_dir)

    def replay(self, path: str | Path, *, refetch: bool | None = None) -> Replay:
        """Re-runs the failed step of a run, or of one failure's folder, and leaves the trainer as it was."""
        return replay(self._session, Path(path), self.config.refetch if refetch is None else refetch)
