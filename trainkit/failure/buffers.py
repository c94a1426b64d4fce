"""Backs up the buffers, the only part of a module that a step changes before its update."""

from typing import Any

from torch import nn

from trainkit.failure.buffer_copies import BufferCopies


class BufferBackup:
    """The buffers as they were before the step. A bad forward pass can write NaN to BatchNorm's running mean."""

    def __init__(self, *roots: Any) -> None:
        self._modules = [module for root in roots if isinstance(root, nn.Module) for module in root.modules()]
        self._registries = [module._buffers for module in self._modules]
        self._copies = BufferCopies(self._modules)

    def save(self) -> None:
        buffers = [buffer for registry in self._registries if registry for buffer in registry.values()]
        any_set = any(buffer is not None for buffer in (*buffers, *self._copies.buffers))  # a loss's is often None
        if any_set and not self._copies.refresh(buffers):
            self._copies = BufferCopies(self._modules)

    def restore(self) -> None:
        self._copies.restore()
