"""Says which part of a loader's batch a value is, so that another batch can take its place."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.data import named_parts

_MAX_PARTS, _MAX_DEPTH = 64, 3


class Part(NamedTuple):
    """A template is one of these, or a `Mixed`."""

    path: tuple[Any, ...]
    device: torch.device | None = None  # where the script had it
    requires_grad: bool = False

    def of(self, batch: Any) -> Any:
        for key in self.path:
            batch = (named_parts(batch) or batch)[key]
        if isinstance(batch, Tensor) and self.device not in (None, batch.device):
            batch = batch.to(self.device)
        return batch.requires_grad_() if self.requires_grad else batch


class Mixed(NamedTuple):
    """A list, tuple or dict, of which some entries come from the batch."""

    whole: Any
    templates: dict[Any, "Part | Mixed"]

    def of(self, batch: Any) -> Any:
        entries = _entries(self.whole) | {key: template.of(batch) for key, template in self.templates.items()}
        kind = type(self.whole)
        if isinstance(self.whole, list | tuple):
            return kind(*entries.values()) if hasattr(kind, "_fields") else kind(entries.values())
        return kind(entries) if hasattr(kind, "keys") else kind(**entries)


def template_for(value: Any, parts: dict[int, tuple[Any, tuple[Any, ...]]], depth: int = 0) -> Part | Mixed | None:
    """`parts` is from `parts_by_id`. None if the value holds nothing of that batch."""
    if id(value) in parts:
        return Part(parts[id(value)][1], _device(value))
    if issubclass(type(value), Tensor):  # a wrapper round the loader may have moved it
        moved = (path for part, path in parts.values() if _device(part) != value.device and is_equal(part, value))
        return next((Part(path, value.device) for path in moved), None)
    entries = _entries(value) if depth < _MAX_DEPTH else {}
    found = {key: template for key, entry in entries.items() if (template := template_for(entry, parts, depth + 1))}
    return Mixed(type(value)(value) if type(value) in (list, dict) else value, found) if found else None


def parts_by_id(batch: Any) -> dict[int, tuple[Any, tuple[Any, ...]]]:
    """Each part with its path. Small numbers are left out, since Python shares them."""
    return {id(part): (part, path) for path, part in parts_of(batch) if not isinstance(part, int | type(None))}


def parts_of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield path, value
    for key, entry in _entries(value).items() if len(path) < _MAX_DEPTH else ():
        yield from parts_of(entry, (*path, key))


def is_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype, one.layout) != (other.shape, other.dtype, other.layout):
            return False
        return bool(torch.isclose(one.to_dense().cpu(), other.to_dense().cpu(), 0, 0, equal_nan=True).all())
    if type(one) is not type(other) and not (isinstance(one, list | tuple) and isinstance(other, list | tuple)):
        return False
    if (entries := _entries(one)) and (others := _entries(other)):
        return entries.keys() == others.keys() and all(is_equal(entries[key], others[key]) for key in entries)
    try:
        same = one == other
        return bool(same.all() if hasattr(same, "all") else same)
    except (RuntimeError, ValueError):  # it holds arrays, which have no one truth
        return False


def _entries(value: Any) -> dict[Any, Any]:
    if issubclass(type(value), list | tuple):
        return dict(enumerate(value)) if len(value) <= _MAX_PARTS else {}
    is_named = issubclass(type(value), dict | UserDict) and len(value) <= _MAX_PARTS
    return (named_parts(value) or {}) if is_named or hasattr(type(value), "__dataclass_fields__") else {}


def _device(value: Any) -> torch.device | None:
    return value.device if isinstance(value, Tensor) else None
