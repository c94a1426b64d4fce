"""What a module's state_dict does not tell: buffers that have appeared, gone or grown, and those that it leaves out."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.data.inspection import tensors_in
from trainkit.parallel.values import fingerprint, is_dense
from trainkit.storage import tensor_kinds

PLAIN = (bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device)
_ABSENT = object()


class BufferChanges:
    """Compares a module's buffers with how they were built. With no `as_built`, every buffer and attribute is new.

    A buffer that the run has not changed is still as the program builds it, so a new setting for it takes effect, or
    is refused as another model. Those that it has changed come from the checkpoint, whatever their shape.
    """

    def __init__(self, root: nn.Module, as_built: bool = True) -> None:
        self.root, self._as_built = root, as_built
        self._built = dict(_descriptions(root)) if as_built else {}
        self._attributes = {name: _remembered(value) for name, value in _attributes(root)} if as_built else {}

    def changed(self) -> list[str]:
        now = dict(_descriptions(self.root))
        names = [name for name in self._built | now if self._built.get(name, _ABSENT) != now.get(name, _ABSENT)]
        return [name for name in names if self._built.get(name) != "lazy"]

    def state_dict(self) -> dict[str, Any]:
        """Also has the attributes that changed beside such a buffer, since a cache often keeps its length in one."""
        buffers: dict[str, Any] = dict.fromkeys(self.changed())  # None stays for one that was deleted
        for name in buffers:
            module, key = owner(self.root, name)
            if module is not None and key in module._buffers:
                persistent = key not in module._non_persistent_buffers_set
                buffers[name] = {"value": module._buffers[key], "persistent": persistent}
        if not self._as_built:
            return {"buffers": buffers, "attributes": dict(_attributes(self.root, with_lists=True))}
        holders = {name.rpartition(".")[0] for name in buffers}
        attributes = {
            name: value
            for name, value in (_attributes(self.root) if holders else ())
            if name.rpartition(".")[0] in holders and not _is_same(self._attributes.get(name, _ABSENT), value)
        }
        return {"buffers": buffers, "attributes": attributes}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in self.changed():  # a program that has run may have made or deleted buffers since the save
            module, key = owner(self.root, name)
            is_gone = module is not None and key not in module._buffers
            if name not in saved["buffers"] and (is_gone or self._built.get(name) is None):
                self._put(name, {"value": None, "persistent": None} if name in self._built else None)
        for name, entry in saved["buffers"].items():
            self._put(name, entry)
        for name, value in saved["attributes"].items():
            module, key = owner(self.root, name)
            if module is not None:
                vars(module)[key] = inert(value)

    def _put(self, name: str, entry: dict[str, Any] | None) -> None:
        module, key = owner(self.root, name)
        if module is None:
            return
        if entry is None:
            module._buffers.pop(key, None)
            return
        live, value = module._buffers.get(key), inert(entry["value"])
        if live is not None and value is not None and is_writable(live) and outline(live) == outline(value):
            live.detach().copy_(value)  # in place, since others may hold it
        else:
            vars(module).pop(key, None)  # a plain attribute may have held its place
            module._buffers[key] = value
        if entry["persistent"] is not None:
            left_out = module._non_persistent_buffers_set
            (left_out.discard if entry["persistent"] else left_out.add)(key)


def owner(root: nn.Module, name: str) -> tuple[nn.Module | None, str]:
    """The module that holds what has this dotted name, if there is one, and its own name for it."""
    *path, key = name.split(".")
    module: Any = root
    for part in path:
        module = module._modules[part] if module is not None and part in module._modules else None
    return module, key


def foreign_types(value: Any, allowed: tuple[type, ...] = (), depth: float = math.inf) -> Iterator[type]:
    """Of what is neither plain nor `allowed`, inside lists, tuples and dicts. One nested past `depth` counts too."""
    if type(value) in (list, tuple, dict) and depth > 0:
        for item in value.items() if type(value) is dict else value:
            yield from foreign_types(item, allowed, depth - 1)
    elif type(value) not in PLAIN and not isinstance(value, allowed):
        yield type(value)


def inert(value: Any) -> Any:
    """Refuses anything but tensors and plain values. A module would call an object that took a hook's place."""
    if (kind := next(foreign_types(value, (Tensor,)), None)) is not None:
        raise ValueError(f"a module's saved attribute cannot be of type {kind.__qualname__}")
    return value


def outline(tensor: Tensor) -> Any:
    return "lazy" if is_lazy(tensor) else (tensor.layout, tensor.dtype, None if tensor.is_nested else tensor.shape)


def is_writable(tensor: Tensor) -> bool:
    """Whether any tensor of its outline can be copied into it. An expanded one holds each value only once."""
    if is_lazy(tensor) or not is_dense(tensor) or tensor.is_inference() or tensor.is_meta:
        return False
    return all(stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _descriptions(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in root.named_modules(remove_duplicate=False):
        for key, buffer in module._buffers.items():
            description = None if buffer is None else outline(buffer)
            if buffer is not None and key in module._non_persistent_buffers_set and not is_lazy(buffer):
                parts = None if buffer.is_meta else tensor_kinds.split(buffer.detach())
                description = description, [fingerprint(part) for part in tensors_in(parts or buffer)]
            yield f"{path}.{key}".lstrip("."), description


def _attributes(root: nn.Module, with_lists: bool = False) -> Iterator[tuple[str, Any]]:
    """Those that are plain values or tensors."""
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            if with_lists and type(value) is list:
                is_plain = all(type(item) in (Tensor, *PLAIN) for item in value)
            else:
                is_plain = type(value) is Tensor or _is_plain(value)
            if is_plain and key != "training":
                yield f"{path}.{key}".lstrip("."), value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in PLAIN


def _remembered(value: Any) -> Any:
    return weakref.ref(value) if isinstance(value, Tensor) else value


def _is_same(remembered: Any, value: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(remembered, weakref.ref) and remembered() is value
    return type(remembered) is type(value) and remembered == value
