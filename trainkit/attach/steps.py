"""Hooks on optimizers that fire once for each update, at the moment when its gradients are there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainkit.attach.stack import Stack
from trainkit.engine.updates import STEP_WRAPPER
from trainkit.findings import SettingsError


class Steps:
    def __init__(self, stack: Stack, before: Callable[[Optimizer], None], after: Callable[[], None]) -> None:
        self._stack, self._before, self._after = stack, before, after
        self._depth = 0  # of the calls of `step` that are under way

    @contextmanager
    def listening(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """To these optimizers or, if there are none, to all."""
        before, after = map(torch.compiler.disable, (self._on_call, self._on_return))
        with ExitStack() as exits:
            for optimizer in optimizers:
                exits.enter_context(optimizer.register_step_pre_hook(before))
                exits.enter_context(optimizer.register_step_post_hook(after))
            if not optimizers:
                exits.enter_context(register_optimizer_step_pre_hook(before))
                exits.enter_context(register_optimizer_step_post_hook(after))
            yield

    def _on_call(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # One optimizer may step another, or its own parent class. If the last step has raised, none is under way.
        if self._depth and sum(frame.f_code is STEP_WRAPPER for frame in self._stack.frames()) > 1:
            self._depth += 1
            return None
        self._depth = 1
        if torch._C._current_graph_task_id() != -1:  # each parameter has its own, which steps inside backward
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before(optimizer)
            return None
        is_first = True

        def checked() -> Any:  # with a closure, as in Lightning, the gradients are not there before it ran
            nonlocal is_first
            loss = closure()
            if is_first:  # LBFGS calls it again
                is_first = False
                self._before(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _on_return(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._after()


def inner_optimizer(optimizer: Any) -> Optimizer:
    """Without Accelerate's and Lightning's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise SettingsError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    return optimizer


def parameters_of(optimizer: Optimizer | None) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer is not None else []
