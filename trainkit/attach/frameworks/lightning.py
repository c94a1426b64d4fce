"""Lightning's Trainer, under either of its package's names."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from trainkit.analysis.objects import names_in
from trainkit.attach.frameworks.adapter import Adapter, Parts, Plan, Unsupported, nothing
from trainkit.attach.frameworks.manual import manual_parts
from trainkit.attach.taps import replaced
from trainkit.preflight.rates import Span

_PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_NO_LIMIT = (None, -1, 1000)  # the last is what Lightning takes for max_epochs if none is given
_ABOUT_RATES = re.compile(r"param_groups|learning_rate|sched|(^|_)lr($|_)")
# The hooks in which people set the learning rate by hand.
_HOOKS = (
    "optimizer_step",
    "training_step",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_optimizer_step",
    "on_after_backward",
    "on_train_epoch_start",
)


class LightningAdapter(Adapter):
    wording: ClassVar[Mapping[str, str]] = {
        "schedule_every=epoch": '"interval": "epoch"',
        "schedule_every=step": '"interval": "step"',
        "clip_norm": "gradient_clip_val",
    }

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, trainer.lightning_module, trainer.strategy.root_device, list(trainer.optimizers))
        self._module: Any = self.model

    def require_whole_model(self) -> None:
        kinds = {kind.__name__ for kind in type(self.trainer.strategy).__mro__}
        if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or kinds & {"DeepSpeedStrategy", "XLAStrategy"}:
            raise Unsupported(f"its strategy, {type(self.trainer.strategy).__name__}, is not supported")

    def plan(self) -> Plan:
        trainer = self.trainer
        accumulate, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        per_epoch = math.ceil(batches / accumulate) if batches < math.inf else None
        epochs = None if trainer.max_epochs in _NO_LIMIT or trainer.fast_dev_run else trainer.max_epochs
        # Lightning counts a step for each optimizer.
        count = max(len(self.optimizers), 1)
        max_steps = None if trainer.max_steps < 0 or trainer.fast_dev_run else math.ceil(trainer.max_steps / count)
        total = min(filter(None, [max_steps, epochs and per_epoch and epochs * per_epoch]), default=None)
        by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        settings = {
            "accumulate": accumulate,
            "clip_norm": (trainer.gradient_clip_val or None) if by_norm else None,
            "precision": _PRECISIONS.get(trainer.precision, "no"),
            "weighting": "batch",
            "epochs": epochs,
            "max_steps": max_steps,
        }
        return Plan(Span(per_epoch, total, trainer.global_step // count, trainer.current_epoch), settings)

    def train_loader(self) -> Any:
        combined = self.trainer.fit_loop._combined_loader
        return combined.iterables if combined.iterables is combined.flattened[0] else None

    def val_loaders(self) -> dict[str, Any]:
        combined = self.trainer.fit_loop.epoch_loop.val_loop._combined_loader
        loaders = combined.flattened if combined is not None else []
        return {str(number): loader for number, loader in enumerate(loaders) if isinstance(loader, DataLoader)}

    @contextmanager
    def muted(self) -> Iterator[None]:
        with ExitStack() as exits:
            for name in ("log", "log_dict", "print"):
                exits.enter_context(replaced(self.model, name, nothing))
            exits.enter_context(replaced(self.trainer, "_loggers", list(map(_Mute, self.trainer.loggers))))
            yield

    def parts(self, example: Callable[[], Any]) -> Parts:
        if "dataloader_iter" in inspect.signature(self._module.training_step).parameters:
            raise Unsupported("its training_step fetches the batches itself")
        if not self._module.automatic_optimization:
            parts = manual_parts(self, self._training_step, example())
            return parts._replace(is_steered=parts.is_steered or (not parts.schedulers and self._sets_rate_by_hand()))

        def step_fn(model: nn.Module, batch: Any) -> Tensor:
            if (result := self._training_step(batch)) is None:
                self.doubt = "its training_step skips some batches"
            return result["loss"] if isinstance(result, Mapping) else result

        configs = [config for config in self.trainer.lr_scheduler_configs if not config.reduce_on_plateau]
        every = "step" if any(config.interval == "step" for config in configs) else "epoch"
        is_plain = _is_lightnings(type(self._module).lr_scheduler_step)
        played = [
            config.scheduler
            for config in configs
            if is_plain
            and isinstance(config.scheduler, LRScheduler)
            and (config.interval, config.frequency) == (every, 1)
        ]
        return Parts(self.optimizers, step_fn, played, every, len(played) < len(configs) or self._sets_rate_by_hand())

    def _training_step(self, batch: Any) -> Any:
        """As for the run's first batch. An experiment has its own learning rate, which the module must not change."""
        module, plugin = self._module, self.trainer.precision_plugin
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups if "lr" in group]
        rates = [group["lr"] for group in groups]
        try:
            if not self.is_transferred:
                batch = module._on_before_batch_transfer(plugin.convert_input(batch))
                batch = module._apply_batch_transfer_handler(batch, self.device)
            module.on_train_batch_start(batch, 0)
            takes_index = len(parameters := inspect.signature(module.training_step).parameters) > 1 or any(
                parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()
            )
            with plugin.train_step_context():
                return module.training_step(batch, 0) if takes_index else module.training_step(batch)
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _sets_rate_by_hand(self) -> bool:
        hooks = (
            getattr(type(owner), name, None) for owner in (self._module, *self.trainer.callbacks) for name in _HOOKS
        )
        own = (inspect.unwrap(hook) for hook in hooks if inspect.isfunction(hook) and not _is_lightnings(hook))
        if any(_ABOUT_RATES.search(name) for hook in own for name in names_in(hook.__code__)):
            return True
        # A scheduler that Lightning was not given has left this in the optimizer.
        given = [config.scheduler.optimizer for config in self.trainer.lr_scheduler_configs]
        return any("initial_lr" in o.param_groups[0] for o in self.optimizers if o not in given)


class _Mute:
    """In place of a logger: it has the plain attributes, and its methods and those of its `experiment` do nothing."""

    def __init__(self, logger: Any = None) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._logger is None or name == "experiment":
            return _Mute()
        value = getattr(self._logger, name)
        return nothing if callable(value) else value

    def __call__(self, *_: Any, **__: Any) -> None:
        return None

    def __getitem__(self, key: Any) -> "_Mute":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        return None


def _is_lightnings(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] in ("lightning", "pytorch_lightning")
