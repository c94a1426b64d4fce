"""Gives every rank the first rank's buffers. DDP's own broadcast fails on those that are sparse, or that grow."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.parallel.ranks import Ranks

_BUCKET_BYTES = 250 << 20  # as in DDP


class SharedBuffers:
    """Shares those that have one shape and type on all ranks. Each rank keeps the rest, such as a cache, to itself."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._layout: dict[str, Any] = {}
        self._shared: list[str] = []

    def have_changed(self) -> bool:
        return self._current_layout() != self._layout

    def compare(self) -> None:
        """Finds the buffers that can be shared. Every rank must call it, when they have changed on any."""
        self._layout = self._current_layout()
        layouts = self._ranks.gather(self._layout)
        self._shared = [name for name, kind in layouts[0].items() if all(other.get(name) == kind for other in layouts)]

    def broadcast(self) -> None:
        if self._shared:
            buffers = dict(self._model.named_buffers())
            sendable = [_sendable(buffers[name].detach()) for name in self._shared]
            # It sends contiguous copies, which NCCL needs.
            dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), sendable, _BUCKET_BYTES, 0)

    def _current_layout(self) -> dict[str, Any]:
        return {
            name: (buffer.shape, buffer.dtype)
            for name, buffer in self._model.named_buffers()
            if not is_lazy(buffer) and _is_plain(buffer) and buffer.device.type == self._ranks.device.type
        }


def _is_plain(buffer: Tensor) -> bool:
    dense = buffer.layout == torch.strided and not (buffer.is_quantized or buffer.is_nested)
    expanded = dense and any(
        size > 1 and not stride for size, stride in zip(buffer.shape, buffer.stride(), strict=True)
    )
    return dense and buffer.numel() > 0 and not expanded


def _sendable(buffer: Tensor) -> Tensor:
    """The same memory, in a type that every back end can send."""
    if buffer.is_complex():
        return torch.view_as_real(buffer.conj() if buffer.is_conj() else buffer)
    return buffer.view({1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}[buffer.itemsize])
