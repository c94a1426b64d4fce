"""Averages the gradients over the ranks, bucket by bucket, and carries a note from each rank along with them.

All ranks send all buckets, in one order, whichever parameters they have used. So a rank needs to know nothing of the
others' passes, and decides by itself which buckets leave during its backward pass, and which after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from trainkit.parallel import sparse
from trainkit.parallel.buckets import Bucket, fill_buckets
from trainkit.parallel.messages import FEW_BYTES, start_gather, wait_for_ranks
from trainkit.parallel.ranks import FEW_RANKS, Ranks


class Reducer:
    def __init__(self, dense: Sequence[Tensor], sparse: Sequence[Tensor], ranks: Ranks) -> None:
        self.parameters, self._sparse, self._ranks = [*dense, *sparse], sparse, ranks
        self.group: Any = None  # the default one
        self._buckets = buckets = fill_buckets(dense, ranks.device)
        size = sum(bucket.length * bucket.dtype.itemsize for bucket in buckets)
        self._is_small = len(buckets) == 1 and ranks.size <= FEW_RANKS and 0 < size < FEW_BYTES
        self._sent: list[tuple[Tensor, Any]] = []  # each bucket's values and its work
        self._sent_early: list[tuple[Tensor, Tensor | None, int]] = []  # a parameter, its gradient, and the version
        self._is_overlapping = False
        self._awaited: list[int] = []  # by bucket, how many gradients this backward pass has yet to give
        # Nothing is left to overlap with the last bucket, so a small model gets no hooks.
        early = [bucket for bucket in buckets if not bucket.is_elsewhere][:-1]
        self.can_overlap = bool(early)
        self._nodes = [[_accumulator(parameter) for parameter in bucket.parameters] for bucket in early]
        self._hooks = [
            node.register_hook(partial(self._on_gradient, number))
            for number, nodes in enumerate(self._nodes)
            for node in nodes
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._nodes, self._sent, self._sent_early = [], [], []

    def overlap_next_pass(self) -> None:
        self._is_overlapping, self._awaited = True, []

    def sent_too_soon(self) -> bool:
        """Whether a gradient has changed since it left, as it does in the inner passes of reentrant checkpointing."""
        return any(
            parameter.grad is not grad or (grad is not None and grad._version != version)
            for parameter, grad, version in self._sent_early
        )

    @torch.no_grad()
    def finish(self, note: Tensor, keep: bool) -> Tensor:
        """Sends what is left, and returns every rank's note. With `keep`, each dense parameter gets the mean."""
        self._is_overlapping = False
        means, notes = self._gather_all(note) if self._is_small else self._reduce_rest(note)
        if self._sparse:
            sparse.average(self._sparse, self._ranks, self.group)
        if keep:
            for bucket, mean in zip(self._buckets, means, strict=True):
                bucket.unpack(mean)
        return notes

    def _gather_all(self, note: Tensor) -> tuple[list[Tensor], Tensor]:
        """A small model's whole step in one message. Every rank gets all the gradients, and adds them itself."""
        flat = self._buckets[0].pack(self._ranks.size)
        everyone, work = start_gather(torch.cat([note.view(torch.uint8), flat.view(torch.uint8)]), self.group)
        wait_for_ranks(work)
        notes, shares = (part.contiguous() for part in everyone.split_with_sizes([note.nbytes, flat.nbytes], dim=1))
        # One after another, since the order within `sum` may differ between the ranks' processors.
        return [reduce(torch.add, shares.view(flat.dtype).unbind())], notes.view(note.dtype)

    def _reduce_rest(self, note: Tensor) -> tuple[list[Tensor], Tensor]:
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        notes, work = start_gather(note, self.group)
        sent, self._sent, self._sent_early = self._sent, [], []
        wait_for_ranks(*(work for _, work in sent), work)
        return [flat for flat, _ in sent], notes

    def _on_gradient(self, number: int, *_: Any) -> None:
        if not self._is_overlapping:
            return
        if not self._awaited:  # the engine knows which parameters its pass reaches, so unused ones hold nothing up
            self._awaited = [sum(map(torch._C._will_engine_execute_node, nodes)) for nodes in self._nodes]
        self._awaited[number] -= 1
        while (following := len(self._sent)) < len(self._awaited) and self._awaited[following] <= 0:
            bucket = self._buckets[following]
            self._sent_early += [(p, p.grad, 0 if p.grad is None else p.grad._version) for p in bucket.parameters]
            self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        flat = bucket.pack(self._ranks.size)
        self._sent.append((flat, dist.all_reduce(flat, group=self.group, async_op=True)))


def _accumulator(parameter: Tensor) -> Any:
    """The node that writes its gradient, which it keeps while it is frozen. A hook there runs after the user's own."""
    was_trainable = parameter.requires_grad
    try:
        return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(was_trainable)
