"""Backs up the model's buffers, the only part of it that a step changes before its update."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.data import same_bits


class BufferBackup:
    """The buffers as they were before the step. A bad forward pass can write NaN to BatchNorm's running mean."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module._buffers, name) for module in model.modules() for name in module._buffers]
        self._originals: list[Any] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []

    def save(self) -> None:
        if not self._slots:
            return
        current = [buffers.get(name) for buffers, name in self._slots]
        if list(map(id, current)) == list(map(id, self._originals)):
            with suppress(RuntimeError):  # raised if one was resized in place, or if there are none
                torch._foreach_copy_(self._copies, self._live)
                return
        self._originals = current
        self._live = [buffer.detach() for buffer in current if buffer is not None and not is_lazy(buffer)]
        self._copies = [buffer.clone() for buffer in self._live]

    def restore(self) -> None:
        for (buffers, name), buffer in zip(self._slots, self._originals, strict=False):
            buffers[name] = buffer
        for buffer, copy in zip(self._live, self._copies, strict=True):
            if not same_bits(buffer, copy):
                buffer.copy_(copy)
