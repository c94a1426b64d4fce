"""`trainer.evaluate` and `trainer.predict`. Both leave the model and the run as they find them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainkit.analysis.sandbox import sandbox
from trainkit.callbacks.average import WeightAverager
from trainkit.data import IndexedSource
from trainkit.engine import Program, Step, evaluate, evaluating, evaluation_weights, open_validation, validate
from trainkit.engine.prediction import Predictor
from trainkit.engine.validation import rounds
from trainkit.findings import SettingsError
from trainkit.storage import run_folder, weights
from trainkit.storage.session import Session

_FILES = {"best": run_folder.BEST, "ema": run_folder.AVERAGE, "final": run_folder.WEIGHTS}


@contextmanager
def buffers_kept(program: Program) -> Iterator[None]:
    """Some layers write to their buffers in eval mode too, as the observers of quantisation do."""
    from trainkit.failure.buffers import BufferBackup  # here, so that importing the trainer stays light

    backup = BufferBackup(*program.forward_objects().values())
    try:
        yield
    finally:
        backup.restore()


class Inference:
    """`which` names the weights to use in place of the model's own."""

    def __init__(self, session: Session, average: WeightAverager | None, loader: Any, which: str | None) -> None:
        if which is not None and which not in _FILES:
            raise SettingsError(f"weights must be {', '.join(map(repr, _FILES))} or None, not {which!r}")
        program, config = session.program, session.config
        if loader is None and not program.vals:
            raise SettingsError("there is no val_loader, so pass a loader")
        if loader is not None:
            program, config = (
                replace(program, vals=open_validation(loader, program.train)),
                replace(config, val_batches=None),
            )
        self._session, self._step = session, Step(program, config, session.strategy, session.step.scaler)
        with session.opened(write=False):
            if session.resumed is not None and session.origin is None and not session.state.progress.step:
                raise SettingsError(f"{session.resumed} has no checkpoint to take the weights from")
        self._weights = self._chosen(which, average)

    def evaluate(self) -> dict[str, float]:
        with self._sources_open(), self._ready():
            if not (metrics := validate(self._step, partial(evaluate, self._step))):
                raise SettingsError("the loader gave no batches, so there is nothing to evaluate")
        return metrics

    def predict(self, predict_fn: Callable[..., Any] | None) -> Iterator[Any]:
        if len(self._step.program.vals) > 1:
            raise SettingsError("predict takes one loader, not several")
        return self._outputs(predict_fn)

    def _outputs(self, predict_fn: Callable[..., Any] | None) -> Iterator[Any]:
        """The caller's code runs between the batches, so modes and weights are set for each one."""
        (source,) = self._step.program.vals.values()
        predictor = Predictor(self._step, source, predict_fn, self._training_fields())
        self._step.strategy.share_buffers(self._step.program.model)
        with self._sources_open(), closing(rounds(source, self._step.config.val_batches)) as every_round:
            while True:
                with self._ready():
                    if (batches := next(every_round, None)) is None:
                        return
                    outputs = predictor.outputs(batches)
                yield from outputs

    @contextmanager
    def _ready(self) -> Iterator[None]:
        program = self._step.program
        with (
            torch.inference_mode(False),  # in which a loss's targets could not be counted
            self._session.environment(),
            self._weights(),
            buffers_kept(program),
            evaluating(program.model),
        ):
            yield

    def _training_fields(self) -> int | None:
        """How many a training batch has, if it is a tuple and can be looked at without moving the data on."""
        train, data = self._step.program.train, None
        if isinstance(train, IndexedSource):
            with sandbox(train.objects(), traceable=False):
                data = train.fetch([0]).data
        elif isinstance(train.loader, list) and train.loader:
            data = train.loader[0]
        return len(data) if isinstance(data, list | tuple) else None

    def _sources_open(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        for source in self._step.program.vals.values():
            stack.callback(source.close)
        return stack

    def _chosen(self, which: str | None, average: WeightAverager | None) -> Callable[[], AbstractContextManager[Any]]:
        session, model = self._session, self._step.program.model
        if which is None:
            return partial(evaluation_weights, self._step) if self._step.with_modes else nullcontext
        if which == "ema" and average is not None:  # a run that was cut short has it only in its checkpoint
            return partial(average.applied, model)
        run = session.folder.path if session.folder else session.resumed and run_folder.run_of(session.resumed)
        if run is None or not (run / _FILES[which]).exists():
            raise SettingsError(f"weights={which!r} needs {_FILES[which]}, which {run or 'this run'} does not have")
        return partial(weights.applied, model, weights.read(run / _FILES[which], model))
