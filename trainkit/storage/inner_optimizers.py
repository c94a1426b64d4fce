"""The state of an optimizer that another one wraps, where the outer one's `state_dict` leaves it out, as SAM's does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainkit.data import map_leaves, tensors_in
from trainkit.parallel.sharding import identity, is_sharded, spread_like
from trainkit.storage import optimizers


def left_out(outer: Optimizer, saved: Any) -> dict[str, list[list[Any]]]:
    """By the attribute that holds it, an entry for each of the outer one's parameters, group by group."""
    inner = _held_by(outer)
    held = {identity(tensor) for tensor in tensors_in(saved) if not tensor.is_sparse} if inner else set()
    return {
        name: [[each.state.get(parameter) for parameter in group["params"]] for group in outer.param_groups]
        for name, each in inner.items()
        if any(tensor.is_sparse or identity(tensor) not in held for tensor in tensors_in(list(each.state.values())))
    }


def load(outer: Optimizer, saved: Mapping[str, list[list[Any]]], order: optimizers.Order) -> None:
    for name, inner in _held_by(outer).items():
        if name in saved:
            inner.state.clear()
            entries = optimizers.flat(order.of_parameters(saved[name]))
            for parameter, entry in zip(optimizers.parameters(outer), entries, strict=True):
                if entry is not None:
                    inner.state[parameter] = _beside(parameter, entry)


def shard_like_parameters(outer: Optimizer) -> None:
    """Under FSDP, whatever has been loaded whole for a sharded parameter, in it and in those that it wraps."""
    for optimizer in (outer, *_held_by(outer).values()):
        for parameter, entry in optimizer.state.items():
            for key, value in entry.items() if is_sharded(parameter) and isinstance(entry, dict) else ():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    entry[key] = spread_like(value, parameter)


@contextmanager
def staying_joined(outer: Optimizer) -> Iterator[None]:
    """A load gives an optimizer new groups, and the one that it wraps would be left with the old ones."""
    joined = [inner for inner in _held_by(outer).values() if inner.param_groups is outer.param_groups]
    yield
    for inner in joined:
        inner.param_groups = outer.param_groups


def _held_by(outer: Optimizer) -> dict[str, Optimizer]:
    if optimizers.is_sharded(outer):  # it wraps this rank's share, which it collects itself
        return {}
    return {name: value for name, value in getattr(outer, "__dict__", {}).items() if isinstance(value, Optimizer)}


def _beside(parameter: Tensor, entry: Any) -> Any:
    """A count of steps stays where it was."""
    return map_leaves(lambda leaf: leaf.to(parameter.device) if isinstance(leaf, Tensor) and leaf.ndim else leaf, entry)
