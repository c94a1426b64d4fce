"""Sees the backward passes of a loop that is not ours, through hooks on a few parameters."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.engine import to_floats


class Pass(NamedTuple):
    loss: float | None  # None where backward did not start from one number
    fresh: bool  # whether the gradients had been cleared before it
    training: bool


class Passes:
    """Collects the passes until `take`. Nothing here waits for the accelerator before then."""

    def __init__(self, model: nn.Module, noticed: Callable[[], None]) -> None:
        self._model, self._noticed, self._thread = model, noticed, threading.get_ident()
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self.loss: float | None = None  # the sum over the passes taken since the gradients were cleared
        self._task = -1
        self._root: Callable[[], object] = lambda: None
        self._waiting: list[tuple[Tensor | None, Tensor | bool, bool]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def listen(self, parameters: Sequence[Tensor]) -> None:
        """To these, and no longer to any others."""
        for handle in self._handles:
            handle.remove()
        self._handles = [p.register_hook(partial(self._reached, p)) for p in parameters]

    def take(self, *others: Tensor | float) -> tuple[list[Pass], list[float]]:
        """The passes so far, and `others` as floats, in one transfer."""
        waiting, self._waiting = self._waiting, []
        pairs = [value for loss, used, _ in waiting for value in (0.0 if loss is None else loss, used)]
        numbers = to_floats([*pairs, *others])
        passes = [
            Pass(None if loss is None else numbers[2 * i], not numbers[2 * i + 1], training)
            for i, (loss, _, training) in enumerate(waiting)
        ]
        for one in passes:
            if one.loss is not None:
                self.loss = one.loss + (0.0 if one.fresh else self.loss or 0.0)
        return passes, numbers[len(pairs) :]

    def forget(self) -> None:
        self._waiting, self.loss = [], None

    def stack(self) -> list[FrameType]:
        """The loop's frames, innermost first. On a GPU, hooks run in a thread of autograd's own."""
        tops = [sys._getframe(1)]
        if threading.get_ident() != self._thread and (loop := sys._current_frames().get(self._thread)):
            tops.append(loop)
        return [frame for top in tops for frame, _ in traceback.walk_stack(top)]

    def _reached(self, parameter: Tensor, _: Tensor) -> None:
        """Runs before this pass's gradient is added to the parameter's."""
        if (task := torch._C._current_graph_task_id()) == self._task:
            return
        self._task = task
        # Only the call of backward knows the loss. Checkpointing nests such calls; autograd.grad has none.
        calls = [f for f in self.stack() if f.f_code.co_name == "backward" and f.f_globals is _AUTOGRAD]
        roots = calls[-1].f_locals.get("tensors") if calls else None
        if not isinstance(roots, tuple) or not roots or roots[0] is self._root():
            return
        root, grad, model = roots[0], parameter.grad, self._model
        is_tensor = isinstance(root, Tensor)
        self._root = weakref.ref(root) if is_tensor else lambda: None
        loss = root.detach().reshape(()).clone() if is_tensor and root.numel() == len(roots) == 1 else None
        used = grad is not None and (grad._values() if grad.is_sparse else grad).any()
        self._waiting.append((loss, used, model.training or any(m.training for m in model.modules())))
        self._noticed()


_AUTOGRAD = vars(torch.autograd)
