"""The places where a program holds its parameters. Sharding puts new objects there, and so does lending."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Slot = tuple[nn.Module, str]


def slots_in(root: nn.Module) -> dict[Tensor, list[Slot]]:
    """A tied weight has several."""
    found: dict[Tensor, list[Slot]] = {}
    for module in root.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(parameter, []).append((module, name))
    return found


def fill(slots: Iterable[Slot], parameter: Tensor) -> None:
    for module, name in slots:
        setattr(module, name, parameter)  # and not `_parameters`, since an RNN keeps a list of its own


@contextmanager
def filled(root: nn.Module, stand_ins: Mapping[Any, Tensor]) -> Iterator[None]:
    """Inside, the modules hold these in place of their parameters."""
    slots = slots_in(root)
    try:
        for parameter, stand_in in stand_ins.items():
            fill(slots[parameter], stand_in)
        yield
    finally:
        for parameter in stand_ins:
            fill(slots[parameter], parameter)


@contextmanager
def refilled(table: dict[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """Inside, it has these entries instead. It stays the same object, since others may share it."""
    before = dict(table)
    table.clear()
    table.update(entries)
    try:
        yield
    finally:
        table.clear()
        table.update(before)


class Moved(nn.Parameter):
    """A parameter from before the sharding, which a closure or a callback may still hold. It acts as the new one."""

    _slot: Slot

    @classmethod
    def forward(cls, old: Tensor, slot: Slot) -> None:
        old.grad, old.data = None, old.new_empty(0)
        old.__class__ = cls
        old._slot = slot  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Moved, current, (args, kwargs or {}))
        return function(*args, **kwargs)


def current(tensor: Tensor) -> Tensor:
    """What the model now holds in a moved parameter's place. Any other tensor is itself."""
    return getattr(*tensor._slot) if isinstance(tensor, Moved) else tensor


def repoint(optimizer: torch.optim.Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]


def follow(optimizer: torch.optim.Optimizer) -> None:
    """Gives it the new parameter for each moved one."""
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    new = {parameter: current(parameter) for parameter in held if current(parameter) is not parameter}
    if new:
        repoint(optimizer, new)
        optimizer.state.update({new[old]: optimizer.state.pop(old) for old in new if old in optimizer.state})
