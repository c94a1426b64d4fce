"""A LightningModule that optimises by hand, as phases: each is `training_step`, run up to one optimizer's update."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit.analysis.sandbox import sandbox
from trainkit.attach.frameworks.adapter import Adapter, Parts, StepFn, Unsupported, nothing
from trainkit.attach.taps import replaced
from trainkit.data import batches
from trainkit.engine import plateau_in
from trainkit.findings import first_line


class _Reached(BaseException):
    """Ends `training_step` at the update that was asked for."""


class _Script:
    """What one call of `training_step` does, with its backward passes and updates switched off."""

    def __init__(self, adapter: Adapter, training_step: Callable[[Any], Any], last: int | None = None) -> None:
        """`last` is the number of the phase at whose update it stops."""
        self._adapter, self._training_step, self._last = adapter, training_step, last
        self.phases: list[tuple[list[Tensor], list[Optimizer]]] = []
        self.pending: list[Tensor] = []  # the losses since the last update
        self.schedulers: list[Any] = []  # those that it steps
        self.oddity = ""
        self._trainable = self._flags()

    def run(self, batch: Any) -> None:
        module: Any = self._adapter.model
        held = [_Held(optimizer, partial(self._on_step, optimizer)) for optimizer in self._adapter.optimizers]
        stand_ins = {
            "manual_backward": self._on_backward,
            "optimizers": lambda *_, **__: (held[1:] and held) or held[0],
        }
        stand_ins |= dict.fromkeys(("toggle_optimizer", "untoggle_optimizer", "clip_gradients"), nothing)
        with ExitStack() as exits, suppress(_Reached):
            for name, stand_in in stand_ins.items():
                exits.enter_context(replaced(module, name, stand_in))
            for config in self._adapter.trainer.lr_scheduler_configs:
                exits.enter_context(replaced(config.scheduler, "step", partial(self._on_tick, config.scheduler)))
            self._training_step(batch)

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._adapter.model.parameters()]

    def _on_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if args or kwargs.keys() - {"retain_graph"}:
            self.oddity = "gives manual_backward more than a loss"
        if self._flags() != self._trainable:
            self.oddity = "freezes parameters by hand"
        self.pending.append(loss)

    def _on_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any) -> None:
        if closure is not None:
            closure()
        if self.pending or not self.phases:
            self.phases.append((self.pending, []))
            self.pending = []
        self.phases[-1][1].append(optimizer)
        if len(self.phases) - 1 == self._last:
            raise _Reached

    def _on_tick(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if not (args or kwargs):
            self.schedulers.append(scheduler)


class _Held:
    """In place of an optimizer."""

    zero_grad = staticmethod(nothing)

    def __init__(self, optimizer: Optimizer, step: Callable[..., None]) -> None:
        self.optimizer, self.step = optimizer, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    @contextmanager
    def toggled_model(self, *_: Any, **__: Any) -> Iterator[None]:
        yield


def manual_parts(adapter: Adapter, training_step: Callable[[Any], Any], batch: Any) -> Parts:
    """Sound only if one call steps each optimizer once, after the backward passes that are meant for it."""
    script = _rehearse(adapter, training_step, batch)

    def step_fn_for(number: int) -> StepFn:
        def step_fn(model: nn.Module, batch: Any) -> Tensor:
            (call := _Script(adapter, training_step, number)).run(batch)
            if len(call.phases) <= number or not call.phases[number][0]:
                adapter.doubt = "its training_step does not make the same updates on every batch"
            first, *others = call.phases[number][0]
            return sum(others, first)

        return step_fn

    schedulers = [config.scheduler for config in adapter.trainer.lr_scheduler_configs]
    played = [scheduler for scheduler in schedulers if script.schedulers.count(scheduler) == 1]
    is_steered = any(scheduler not in played and not plateau_in(scheduler) for scheduler in schedulers)
    if len(script.phases) == 1:
        return Parts(script.phases[0][1], step_fn_for(0), played, is_steered=is_steered)
    optimizers = {f"optimizer {adapter.optimizers.index(own[0])}": own for _, own in script.phases}
    step_fns = {name: step_fn_for(number) for number, name in enumerate(optimizers)}
    return Parts(optimizers, step_fns, played, is_steered=is_steered)


def _rehearse(adapter: Adapter, training_step: Callable[[Any], Any], batch: Any) -> _Script:
    if not adapter.optimizers:
        raise Unsupported("it has no optimizer")
    script = _Script(adapter, training_step)
    with sandbox({"model": adapter.model, "optimizers": adapter.optimizers}):
        try:
            script.run(batches.copy_to(batch, adapter.device))
            for losses, _ in script.phases:
                for loss in losses:  # which fails if the step has since written over what they need
                    loss.backward(retain_graph=True)
        except Exception as error:
            raise Unsupported(
                f"its training_step optimises by hand, and without that raises {first_line(error)}"
            ) from None
    stepped = [optimizer for _, optimizers in script.phases for optimizer in optimizers]
    if sorted(map(id, stepped)) != sorted(map(id, adapter.optimizers)):
        script.oddity = "does not step each optimizer once on the first batch"
    elif script.pending or any(not losses or (losses[1:] and own[1:]) for losses, own in script.phases):
        script.oddity = "does not follow each loss's manual_backward with its own optimizer's step"
    if script.oddity:
        raise Unsupported(f"its training_step optimises by hand, and {script.oddity}")
    return script
