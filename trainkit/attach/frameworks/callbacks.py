"""The callbacks for Lightning and Transformers. Each gets its library's base class only when it is asked for."""

import atexit
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainkit.attach.frameworks import find_trainer
from trainkit.attach.frameworks.guest import Guest, config_for
from trainkit.attach.frameworks.lightning import LightningAdapter
from trainkit.attach.frameworks.transformers import TransformersAdapter
from trainkit.attach.stack import Stack
from trainkit.attach.taps import replaced
from trainkit.config import Config
from trainkit.findings import SettingsError

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_VALIDATION_LOSS = re.compile(r"(val|valid|validation)[_/ .-]?loss(_epoch)?|loss[_/](val|valid|validation)", re.I)


def for_lightning(run_dir: str | Path | None = None, config: Mapping[str, Any] | None = None) -> Any:
    """A callback for Lightning's Trainer: preflight before the first batch, and then the Babysitter.

    With a `run_dir` it writes the findings, the metrics and report.html there. `config` has settings such as `checks`.
    """
    return _lightning_callback(config_for(run_dir, config))


def for_transformers(run_dir: str | Path | None = None, config: Mapping[str, Any] | None = None) -> Any:
    """The same as `for_lightning`, for the Trainer of Transformers."""
    return _transformers_callback(config_for(run_dir, config))


class LightningCallback(Guest):
    def __reduce__(self) -> tuple[Any, ...]:  # for `ddp_spawn`, and for a module that is saved with its trainer
        return _lightning_callback, (self.config,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._open()
            self._last_batch: int | None = None
            self._once = self._exits.enter_context(ExitStack())  # until the first batch's end

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._last_batch = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, number: int) -> None:
        """Preflight waits until here, since the module's own hooks at the start may prepare what its step needs."""
        adapter = LightningAdapter(trainer)
        # No hook is called for a batch that is None.
        fetched = 1 if self._last_batch is None else number - self._last_batch
        indices, self._last_batch = self._indices.take(adapter.train_loader(), fetched), number
        if not self._has_begun:
            self._begin(adapter, batch, has_own_loop=True)
            if self._doubted is not None:
                self._once.enter_context(replaced(module, "training_step", self._testing_doubt(module.training_step)))
        self._on_batch(trainer.current_epoch, number, indices)

    def on_train_batch_end(self, *_: Any) -> None:
        self._once.close()
        self._stop_if_fatal()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        def measure() -> dict[str, float]:
            named = ((name.partition("/dataloader_idx_")[0], value) for name, value in trainer.callback_metrics.items())
            return next(({"val/loss": float(value)} for name, value in named if _VALIDATION_LOSS.fullmatch(name)), {})

        self._on_validation(measure)

    def on_train_end(self, *_: Any) -> None:
        self._close()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        self._close(error)


class TransformersCallback(Guest):
    def __reduce__(self) -> tuple[Any, ...]:
        return _transformers_callback, (self.config,)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """No hook gets the trainer, a batch or an exception. So this finds the first, and wraps two of its methods."""
        self._open()
        if (trainer := find_trainer(Stack().frames())) is None:
            raise SettingsError("for_transformers() is a callback for the Trainer of Transformers")
        adapter, training_step = TransformersAdapter(trainer), trainer.training_step
        self._judged: str | None = None

        @wraps(training_step)
        def watched_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            indices, step = self._indices.take(adapter.train_loader()), training_step
            if not self._has_begun:
                self._begin(adapter, inputs, has_own_loop=False)
                step = self._testing_doubt(training_step)
            self._on_batch(int(trainer.state.epoch or 0), trainer.state.global_step, indices)
            return step(model, inputs, *args, **kwargs)

        def run_epoch(*args: Any, **kwargs: Any) -> Any:
            try:
                return type(trainer)._run_epoch(trainer, *args, **kwargs)
            except BaseException as error:
                self._close(error)
                raise

        self._exits.enter_context(replaced(trainer, "training_step", watched_step))
        self._exits.enter_context(replaced(trainer, "_run_epoch", run_epoch))
        # For an error between epochs, and for versions that have no such method.
        atexit.register(self._abandon)
        self._exits.callback(atexit.unregister, self._abandon)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stop_if_fatal()

    def on_evaluate(self, *_: Any, metrics: Mapping[str, Any], **__: Any) -> None:
        # With several datasets it is called for each, and the first is the one that is judged.
        name = next((name for name in metrics if re.fullmatch(r"eval_(.+_)?loss", name)), None)
        if name is not None and self._has_begun and self._judged in (None, name):
            self._judged = name
            self._on_validation(lambda: {"val/loss": float(metrics[name])})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()


def _lightning_callback(config: Config) -> Any:
    """Lightning has two names, and each takes only subclasses of its own Callback."""
    installed = [name for name in _LIGHTNINGS if find_spec(name.partition(".")[0])]
    if not installed:
        raise SettingsError("for_lightning() needs Lightning: pip install lightning")
    used = [name for name in installed if name in sys.modules] or installed
    return _with_bases(LightningCallback, *(import_module(name).Callback for name in used))(config)


def _transformers_callback(config: Config) -> Any:
    if not find_spec("transformers"):
        raise SettingsError("for_transformers() needs Transformers: pip install transformers")
    return _with_bases(TransformersCallback, import_module("transformers").TrainerCallback)(config)


@cache
def _with_bases(kind: type, *bases: type) -> type:
    return type(kind.__name__, (kind, *bases), {"__module__": __name__})
