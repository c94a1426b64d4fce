"""Copies of modules' buffers, of any kind, and the way back from buffers that have appeared, gone or grown since."""

from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.data import same_bits
from trainkit.parallel.values import is_dense
from trainkit.storage.buffers import is_writable, outline

_shape = attrgetter("shape")


class BufferCopies:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._registries = [dict(module._buffers.items()) for module in modules]
        self._attributes = {module: dict(vars(module)) for module in modules}
        self._holders = [module for module in modules if module._buffers]
        self.buffers = [buffer for registry in self._registries for buffer in registry.values()]
        present = {id(buffer): buffer for buffer in self.buffers if buffer is not None}.values()
        self._lazy = [buffer for buffer in present if is_lazy(buffer)]
        self._dense = [buffer for buffer in present if not is_lazy(buffer) and _is_plain(buffer)]
        self._shapes = list(map(_shape, self._dense))
        self._copies = [buffer.detach().clone() for buffer in self._dense]
        # A sparse or quantised one is usually constant, so it is copied again only once it has been written to.
        others = [buffer for buffer in present if not (is_lazy(buffer) or _is_plain(buffer) or buffer.is_inference())]
        self._others = [(buffer, buffer._version, buffer.detach().clone()) for buffer in others]

    def refresh(self, buffers: list[Any]) -> bool:
        """Copies the values again. Returns False if `buffers` are no longer the ones that it has room for."""
        if len(buffers) != len(self.buffers) or not all(map(is_, buffers, self.buffers)):
            return False
        if list(map(_shape, self._dense)) != self._shapes or not all(map(is_lazy, self._lazy)):
            return False
        if any(buffer._version != version for buffer, version, _ in self._others):
            return False
        try:
            if self._dense:
                with torch.no_grad():
                    torch._foreach_copy_(self._copies, self._dense)
        except RuntimeError:  # a subclass of Tensor may lack this operation
            return False
        for module in self._holders:
            self._attributes[module] = vars(module).copy()
        return True

    def restore(self) -> None:
        written = [(buffer, copy) for buffer, version, copy in self._others if buffer._version != version]
        written += [pair for pair in zip(self._dense, self._copies, strict=True) if not same_bits(*pair)]
        replaced = {id(buffer): copy.clone() for buffer, copy in written if not _copied_back(buffer, copy)}
        for module, before in zip(self._modules, self._registries, strict=True):
            registry = {name: replaced.get(id(buffer), buffer) for name, buffer in before.items()}
            if _outlines(registry) != _outlines(module._buffers):  # a cache may keep its length in an attribute
                training = module.training
                vars(module).clear()
                vars(module).update(self._attributes[module], training=training)
                for name in module._buffers.keys() - registry.keys():
                    del module._buffers[name]
            for name, buffer in registry.items():
                module._buffers[name] = buffer


def _is_plain(buffer: Tensor) -> bool:
    return is_dense(buffer) and not buffer.is_meta


def _copied_back(buffer: Tensor, copy: Tensor) -> bool:
    if fits := is_writable(buffer) and outline(buffer) == outline(copy):
        buffer.detach().copy_(copy)
    return fits


def _outlines(registry: Any) -> dict[str, Any]:
    return {name: None if buffer is None else outline(buffer) for name, buffer in registry.items()}
