"""The trainer that users hold. The loop itself is in `loop.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from trainkit.callbacks.built_in import BuiltIn
from trainkit.callbacks.hooks import as_tuple, unknown_hooks
from trainkit.config import Config, settings
from trainkit.config.values import expand_home
from trainkit.engine import Step, StopSignals, following, make_program
from trainkit.findings import Finding, SettingsError, TrainingFailure, logger
from trainkit.inference import Inference
from trainkit.loop import Loop
from trainkit.parallel.choice import strategy_for
from trainkit.parallel.launch import ignored_options
from trainkit.parallel.ranks import join
from trainkit.storage import status
from trainkit.storage.history import History
from trainkit.storage.run_folder import METRICS
from trainkit.storage.session import Session

if TYPE_CHECKING:
    from trainkit.failure.replay import Replay

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
Which = Literal["best", "ema", "final"]
Loaders = Iterable[Any] | Mapping[str, Iterable[Any]]


class Trainer:
    """Trains any `nn.Module`, in place, on the CPU, one GPU or many ranks.

    The loss is `loss_fn(model(x), y)`, or `step_fn(model, batch)`, or else `model(**batch)`.
    A list of optimizers steps on that one loss, and dicts of optimizers and of step_fns are phases, as a GAN has.
    `config` is a nested mapping or a `Config`; docs/settings.md lists its keys.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers | Mapping[str, Optimizers],
        train_loader: Iterable[Any],
        loss_fn: Callable[..., Any] | None = None,
        *,
        step_fn: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        val_loader: Loaders | None = None,
        scheduler: Any = None,
        callbacks: Sequence[Any] = (),
        config: Config | Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        ranks = join(settings.device_of(config))
        self.config = config = ranks.on_main(lambda: settings.from_python(config))
        config.seed = ranks.on_main(torch.initial_seed) if config.seed is None else config.seed
        if config.on_failure == "pdb" and not ranks.is_alone:
            raise SettingsError("on_failure=pdb needs one process; give it to the replay of the failure instead")
        parts = model, optimizer, train_loader, loss_fn, step_fn, val_loader, scheduler, metrics
        program = make_program(*parts, config, ranks)
        self.model, self.optimizer, self.scheduler = program.model, optimizer, scheduler
        self.callbacks = as_tuple(callbacks)
        self._built_in = built_in = BuiltIn(self.callbacks, config, program)
        step = Step(program, config, strategy_for(ranks, program, config))
        self._session = session = Session(config, step, (*self.callbacks, *built_in.saved))
        if built_in.best is not None:
            built_in.best.left_out = lambda: session.state.frozen.left_out
        session.remarks += [*ignored_options(config, ranks), *unknown_hooks(self.callbacks)]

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
        from trainkit.report import refreshed

        if self.config.debug == "only":
            raise SettingsError("debug=only asks for preflight alone, which needs DebugTrainer")
        if self.config.replay is not None:
            raise SettingsError("replay is set: call trainer.replay(path) instead of fit")
        if self.config.explain is not None:
            raise SettingsError("explain is set, which is only for the command line")
        session = self._session
        following.require_followed(self.config, session.program)
        with session.opened():
            if self.config.debug and not hasattr(self, "preflight"):
                logger.warning("debug=true, but a plain Trainer runs no checks: use DebugTrainer for them.")
            with (
                StopSignals() as signals,
                refreshed(session.report_dir),
                status.recorded(session.run_dir, session.state.progress.step, session.ranks.is_main),
                self._built_in.tracking(session),
            ):
                self._train(signals)
            session.ranks.wait()  # for the report and the trackers
            logger.info("Finished at step %d. The run is in %s", session.state.progress.step, self.config.run_dir)

    def evaluate(self, loader: Loaders | None = None, *, weights: Which | None = None) -> dict[str, float]:
        """The loss and the metrics on `loader`, or else on `val_loader`. With `resume`, those of the stored run.

        `weights` uses the run's "best", "ema" or "final" weights in place of the model's. Every rank must call it.
        """
        return Inference(self._session, self._built_in.average, loader, weights).evaluate()

    def predict(
        self,
        loader: Iterable[Any] | None = None,
        predict_fn: Callable[..., Any] | None = None,
        *,
        weights: Which | None = None,
    ) -> Iterator[Any]:
        """Yields the model's output for each batch, or that of `predict_fn(model, batch)`, in order and on the CPU.

        The batches need no targets. Every rank must iterate it, and each gets all the outputs.
        """
        return Inference(self._session, self._built_in.average, loader, weights).predict(predict_fn)

    def replay(self, path: str | Path, *, refetch: bool | None = None) -> Replay:
        """Re-runs the failed step of a run, or of one failure's folder, and leaves the trainer as it was."""
        from trainkit.failure.replay import replay

        return replay(self._session, Path(expand_home(str(path))), self.config.refetch if refetch is None else refetch)

    def _train(self, signals: StopSignals) -> None:
        from trainkit.failure.guard import Guard

        session, loop = self._session, None
        try:
            with Guard(session) as guard, session.training():
                (loop := Loop(session, guard, signals, self._built_in)).run()
        except TrainingFailure as failure:
            if loop is not None:
                loop.occasions.fail(failure.findings)
            raise
