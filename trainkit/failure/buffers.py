"""Keeps the one part of the model that a step changes before its update."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.data import same_bits


class BufferBackup:
    """The model's buffers as they were before the step. Forward changes them, and NaN poisons them."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module._buffers, name) for module in model.modules() for name in module._buffers]
        self._held: list[Any] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        if not self._slots:
            return
        held = [buffers.get(name) for buffers, name in self._slots]
        if list(map(id, held)) == list(map(id, self._held)):
            with suppress(RuntimeError):  # unless one was resized in place, or there are none
                torch._foreach_copy_(self._copies, self._live)
                return
        self._held = held
        self._live = [buffer.detach() for buffer in held if buffer is not None and not is_lazy(buffer)]
        self._copies = [buffer.clone() for buffer in self._live]

    def restore(self) -> None:
        for (buffers, name), buffer in zip(self._slots, self._held, strict=False):
            buffers[name] = buffer
        for buffer, copy in zip(self._live, self._copies, strict=True):
            if not same_bits(buffer, copy):
                buffer.copy_(copy)
