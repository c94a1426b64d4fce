"""Walks the tuples, dicts, dataclasses and bare tensors that batches are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainkit.parallel.values import fingerprint


def named_parts(value: Any) -> dict[Any, Any] | None:
    """The parts of a mapping or a dataclass, by name."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return None


def leaves(value: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each leaf with its name, written as the expression that gets it: `batch[0]`, `batch['x']`."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from leaves(part, f"{name}[{key!r}]")
    elif (parts := value._asdict() if hasattr(value, "_fields") else named_parts(value)) is not None:
        for key, part in parts.items():
            yield from leaves(part, f"{name}.{key}")
    elif isinstance(value, list | tuple) and not _is_column(value):
        for index, part in enumerate(value):
            yield from leaves(part, f"{name}[{index}]")
    else:
        yield name, value


def tensors(value: Any, name: str = "batch") -> dict[str, Tensor]:
    return {key: leaf for key, leaf in leaves(value, name) if isinstance(leaf, Tensor)}


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the containers, of the same types, with `function` applied to each leaf."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple) and not _is_column(value):
        mapped = [map_leaves(function, part) for part in value]
        if isinstance(value, PackedSequence):
            mapped[1] = value.batch_sizes  # which must stay on the CPU
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    parts = named_parts(value)
    if parts is None:
        return function(value)
    parts = {key: map_leaves(function, part) for key, part in parts.items()}
    if type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
        return parts
    result = copy.copy(value)
    for key, part in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # frozen dataclasses too
    return result


def to_device(batch: Any, device: torch.device) -> Any:
    # Unless it is waited for, a copy to the CPU may be read too soon, and one to MPS may outlive its source.
    waits = device.type in ("cpu", "mps")

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=not waits)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


def clone(batch: Any) -> Any:
    """A copy that a step may change in place."""
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf), batch)


def row_count(batch: Any) -> int:
    """The number of samples, taken as the first tensor's first dimension."""
    return next((len(tensor) for tensor in tensors(batch).values() if tensor.ndim), 1)


def take_rows(batch: Any, rows: Sequence[int], count: int | None = None) -> Any:
    """A batch of the given rows, which may repeat. Fields that are not `count` long are kept whole."""
    count = count or row_count(batch)
    if _lists_samples(batch, count):
        return type(batch)(type(field)(clone(field[row]) for row in rows) for field in batch)

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf[list(rows)] if leaf.ndim and len(leaf) == count and not leaf.is_sparse else leaf.clone()
        if isinstance(leaf, list | tuple) and len(leaf) == count:
            return type(leaf)(leaf[row] for row in rows)
        return leaf

    return map_leaves(take, batch)


def _lists_samples(batch: Any, count: int) -> bool:
    """Whether each field is a list with an entry for each sample, as `tuple(zip(*samples))` leaves a detector's."""
    if type(batch) not in (list, tuple) or not all(type(f) in (list, tuple) and len(f) == count for f in batch):
        return False
    return not all(tensor.shape[:1] == (count,) for tensor in tensors(batch).values())


def _is_column(values: Sequence[Any]) -> bool:
    """Whether this is one field with a value for each sample, as default_collate leaves strings."""
    return bool(values) and all(isinstance(value, str | bytes) for value in values)


def digest(batch: Any) -> int:
    """Equal for two batches whose tensors are equal."""
    return hash(tuple(fingerprint(tensor.to_dense()) for tensor in tensors(batch).values()))


def copy_to(data: Any, device: torch.device) -> Any:
    """A copy that a step may write to, even if the batch is on that device already."""
    return to_device(clone(data), device)
