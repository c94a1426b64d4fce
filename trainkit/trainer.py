"""The trainer that users hold. The loop itself is in `loop.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainkit.callbacks.hooks import as_tuple, collect_hooks
from trainkit.config import Config, settings
from trainkit.config.values import expand_home
from trainkit.engine import Step, StopSignals, make_program
from trainkit.findings import Finding, SettingsError, logger
from trainkit.loop import Loop
from trainkit.parallel.ddp import strategy_for
from trainkit.parallel.ranks import join
from trainkit.storage import status
from trainkit.storage.history import History
from trainkit.storage.run_folder import METRICS
from trainkit.storage.session import Session

if TYPE_CHECKING:
    from trainkit.failure.replay import Replay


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
        ranks = join()
        self.config = config = ranks.on_main(lambda: settings.from_python(config))
        config.seed = ranks.on_main(torch.initial_seed) if config.seed is None else config.seed
        if config.on_failure == "pdb" and not ranks.is_alone:
            raise SettingsError("on_failure=pdb needs one process; give it to the replay of the failure instead")
        program = make_program(model, optimizer, train_loader, loss_fn, step_fn, val_loader, scheduler, config, ranks)
        self.model, self.optimizer, self.scheduler = program.model, optimizer, scheduler
        self.callbacks = as_tuple(callbacks)
        self._session = Session(config, Step(program, config, strategy_for(ranks, program.model)), self.callbacks)
        collect_hooks(self.callbacks)

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, once there is one."""
        return self._session.folder.path if self._session.folder else None

    @property
    def history(self) -> History:
        if self._session.metrics is not None:
            self._session.metrics.flush()
        return History(self.run_dir / METRICS if self.run_dir else None)

    @property
    def findings(self) -> list[Finding]:
        """What this rank has reported so far."""
        return list(self._session.journal.findings)

    def fit(self) -> None:
        """Trains to `max_steps` or `epochs`. Raises TrainingFailure, or Interrupted after a signal."""
        # Imported here, so that importing the trainer stays light.
        from trainkit.failure.guard import Guard
        from trainkit.report import refreshed

        if self.config.debug == "only":
            raise SettingsError("debug=only asks for preflight alone, which needs DebugTrainer")
        if self.config.replay is not None:
            raise SettingsError("replay is set: call trainer.replay(path) instead of fit")
        if self.config.explain is not None:
            raise SettingsError("explain is set, which is only for the command line")
        session = self._session
        with session.opened():
            if self.config.debug and not hasattr(self, "preflight"):
                logger.warning("debug=true, but a plain Trainer runs no checks: use DebugTrainer for them.")
            with (
                StopSignals() as signals,
                refreshed(session.report_dir),
                status.recorded(session.run_dir, session.state.progress.step, session.ranks.is_main),
                Guard(session) as guard,
                session.training(),
            ):
                Loop(session, guard, signals).run()
            logger.info("Finished at step %d. The run is in %s", session.state.progress.step, self.config.run_dir)

    def replay(self, path: str | Path, *, refetch: bool | None = None) -> Replay:
        """Re-runs the failed step of a run, or of one failure's folder, and leaves the trainer as it was."""
        from trainkit.failure.replay import replay

        return replay(self._session, Path(expand_home(str(path))), self.config.refetch if refetch is None else refetch)
