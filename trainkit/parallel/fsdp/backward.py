"""FSDP expects one backward pass, that enters each block by its output. This gathers weights for any other.

Without it, such a pass meets weights whose memory has been freed.
"""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils._pytree import tree_leaves

from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.order import Order


class _Call(NamedTuple):
    """Of a block. Autograd numbers its nodes as it makes them, and runs them from the highest number down."""

    first: int
    end: int
    outputs: set[int]
    path: str


class Backward:
    def __init__(self, sharded: ShardedModel, order: Order) -> None:
        self._sharded, self._order = sharded, order
        self._blocks: dict[str, Any] = dict(sharded.blocks)
        self._calls: list[_Call] | None = None  # during a forward pass
        self._first = 0
        self._holds = False

    def begin_forward(self) -> None:
        self._calls = []

    def before_block(self) -> None:
        self._first = _next_number()

    def after_block(self, path: str, output: Any) -> None:
        graded = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if graded:
            torch.autograd.graph.register_multi_grad_hook(graded, lambda _: self._reach(path), mode="any")
        if self._calls is not None and self._first < _next_number():
            outputs = {leaf.grad_fn._sequence_nr() for leaf in graded if leaf.grad_fn is not None}
            self._calls.append(_Call(self._first, _next_number(), outputs, path))

    def end_forward(self, loss: Tensor) -> Tensor:
        """The loss to go backward from."""
        calls, self._calls = self._calls, None
        if not loss.requires_grad:
            return loss
        for call, node in _side_entries(loss, calls or []):
            node.register_prehook(partial(self._enter, call.path))
        loss = loss.clone()  # its hook comes before torch's, and so `_finish` before torch's last reduction
        loss.register_hook(lambda _: Variable._execution_engine.queue_callback(self._finish))
        return loss

    def drop(self) -> None:
        """After a forward pass that no backward pass will follow."""
        self._calls = None
        if self._holds:
            self._hold(False)
            self._sharded.root.zero_grad()  # of the gathered weights, which nothing else would reach

    def _reach(self, path: str) -> None:
        self._order.reach("goes backward through", path)
        # A gradient penalty takes a gradient inside the forward pass, and its graph needs these weights again.
        if self._calls is not None and not self._holds:
            self._hold(True)

    def _enter(self, path: str, _: Any) -> None:
        self._reach(path)
        self._blocks[path]._get_fsdp_state()._pre_backward(None)

    def _finish(self) -> None:
        self._order.reach("ends its backward pass")
        if self._holds:
            self._hold(False)
            for block in self._blocks.values():
                block._get_fsdp_state()._fsdp_param_group.post_backward()

    def _hold(self, holds: bool) -> None:
        """While it holds, what is gathered stays so, and keeps its gradient."""
        self._holds = holds
        self._sharded.root.set_reshard_after_backward(not holds)
        self._sharded.root.set_requires_gradient_sync(not holds)
        for block in self._blocks.values():
            block.set_reshard_after_forward(self._sharded.reshards and not holds, recurse=False)


def _next_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def _side_entries(loss: Tensor, calls: list[_Call]) -> Iterator[tuple[_Call, Any]]:
    """The first node to run in each call, where that is no output: as for a hook's features, or an auxiliary loss."""
    starts, entries = [call.first for call in calls], dict[int, tuple[int, Any]]()
    waiting, seen = [loss.grad_fn] if calls and loss.grad_fn else [], set[Any]()
    while waiting:
        at = bisect(starts, number := (node := waiting.pop())._sequence_nr()) - 1
        if at >= 0 and entries.get(at, (-1,))[0] < number < calls[at].end:
            entries[at] = number, node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return ((calls[at], node) for at, (number, node) in entries.items() if number not in calls[at].outputs)
