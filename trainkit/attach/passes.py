"""Sees the backward passes of a loop that is not ours, through hooks on a few parameters."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.attach.stack import Stack
from trainkit.engine import to_floats


class Pass(NamedTuple):
    loss: float | None  # None where backward did not start from one number
    cleared: bool  # whether the gradients had been cleared before it
    training: bool  # whether any module was in training mode


class Passes:
    """Collects the passes until `take`. Nothing here waits for the accelerator before then."""

    def __init__(self, models: Sequence[nn.Module], stack: Stack, on_pass: Callable[["Passes"], None]) -> None:
        self._models, self._stack, self._on_pass = models, stack, on_pass
        self._hook = torch.compiler.disable(self._on_gradient)  # backward may be called from compiled code
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self.loss: float | None = None  # the sum over the passes taken since the gradients were cleared
        self._task = -1  # autograd's id of the last backward pass
        self._root: Callable[[], object] = lambda: None  # a weak reference to the tensor that it started from
        self._pending: list[tuple[Tensor | None, Tensor | bool, bool]] = []  # loss, had a gradient, training

    def __len__(self) -> int:
        return len(self._pending)

    def listen(self, parameters: Sequence[Tensor]) -> None:
        """Moves the hooks to these parameters."""
        for handle in self._handles:
            handle.remove()
        self._handles = [p.register_hook(partial(self._hook, p)) for p in parameters]

    def listen_to_few(self, parameters: Sequence[Tensor]) -> None:
        """A hook on every parameter is slow. Three that get gradients are enough to see each pass."""
        if reached := [p for p in parameters if p.requires_grad and p.grad is not None]:
            self.listen(list({reached[0], reached[len(reached) // 2], reached[-1]}))

    def take(self, *others: Tensor | float) -> tuple[list[Pass], list[float]]:
        """The passes so far, and `others` as floats, in one transfer."""
        pending, self._pending = self._pending, []
        pairs = [value for loss, had_grad, _ in pending for value in (0.0 if loss is None else loss, had_grad)]
        numbers = to_floats([*pairs, *others])
        passes = [
            Pass(None if loss is None else numbers[2 * i], not numbers[2 * i + 1], training)
            for i, (loss, _, training) in enumerate(pending)
        ]
        for backward in passes:
            if backward.loss is not None:
                self.loss = backward.loss + (0.0 if backward.cleared else self.loss or 0.0)
        return passes, numbers[len(pairs) :]

    def clear(self) -> None:
        self._pending, self.loss = [], None

    def _on_gradient(self, parameter: Tensor, _: Tensor) -> None:
        """Runs before this pass's gradient is added to the parameter's."""
        if (task := torch._C._current_graph_task_id()) == self._task:
            return
        self._task = task
        # A hook is not told the loss, so we read it from the outermost `torch.autograd.backward` on the stack.
        # Activation checkpointing nests such calls, and `autograd.grad` makes none.
        frames = self._stack.frames()
        calls = [f for f in frames if f.f_code.co_name == "backward" and f.f_globals is vars(torch.autograd)]
        roots = calls[-1].f_locals.get("tensors") if calls else None
        if not isinstance(roots, tuple) or not roots or roots[0] is self._root():
            return
        root, grad = roots[0], parameter.grad
        is_tensor = isinstance(root, Tensor)
        self._root = weakref.ref(root) if is_tensor else lambda: None
        loss = root.detach().reshape(()).clone() if is_tensor and root.numel() == len(roots) == 1 else None
        had_grad = grad is not None and (grad._values() if grad.is_sparse else grad).any()
        training = any(module.training for model in self._models for module in model.modules())
        self._pending.append((loss, had_grad, training))
        self._on_pass(self)
