"""Notices reentrant activation checkpointing. Its backward pass starts others, and DDP cannot follow those."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def noticing_checkpoints(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` in a forward pass that uses torch's own. Searching each step's graph for it would be slow."""
    forward = CheckpointFunction.forward

    def noticed(*arguments: Any) -> Any:
        notice()
        return forward(*arguments)

    CheckpointFunction.forward = staticmethod(noticed)  # type: ignore[method-assign]
    try:
        yield
    finally:
        CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]


class ReentryProbe:
    """Finds any library's, but only afterwards: a gradient comes from a pass other than the one that `anchor` is in."""

    def __init__(self, parameters: Iterable[Tensor], anchor: Tensor) -> None:
        self._anchor = anchor
        self._passes: dict[bool, set[int]] = {True: set(), False: set()}
        self._hooks = [p.register_post_accumulate_grad_hook(self._note) for p in parameters if p.requires_grad]

    def close(self) -> bool:
        for hook in self._hooks:
            hook.remove()
        return bool(self._passes[False] - self._passes[True])

    def _note(self, parameter: Tensor) -> None:
        self._passes[parameter is self._anchor].add(torch._C._current_graph_task_id())
