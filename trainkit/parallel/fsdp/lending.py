"""Lets one rank use the model and its optimizers as if they were whole: for preflight, explanations and replay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainkit.parallel import sharding
from trainkit.parallel.fsdp import slots
from trainkit.parallel.fsdp.borrowed import Borrowed, as_parameter
from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.remote import Leader, Ref

if TYPE_CHECKING:
    from trainkit.engine import Program

COPIED_BYTES = 16 << 20  # of the smallest weights, which are fetched once and for all, with their optimizers' state


@contextmanager
def lent(program: Program, sharded: ShardedModel, leader: Leader, writable: bool = False) -> Iterator[None]:
    """Unless `writable`, the small weights are copies. Whoever changes the others must put them back, in a sandbox."""
    tensors = sharding.sharded_tensors(program)
    copied = _smallest(list(sharded.slots), 0 if writable else COPIED_BYTES)
    names = {tensor: name for name, tensor in tensors.items()}

    def stand_in(value: Tensor, owner: Tensor) -> Tensor:
        if value not in names:
            return value if sharding.is_sharded(value) else value.clone()
        borrowed = Borrowed.of(Ref(names[value]), value.shape)
        return borrowed.fetched().clone() if owner in copied else borrowed

    with ExitStack() as stack:
        leader.lend()
        Borrowed.leader = leader
        stack.callback(setattr, Borrowed, "leader", None)
        parameters = {p: as_parameter(stand_in(p, p), p.requires_grad) for p in sharded.slots if p in names}
        for parameter, new in parameters.items():
            vars(new).update({key: value for key, value in vars(parameter).items() if key != "_is_param"})
        stack.enter_context(sharded.unhooked())
        stack.enter_context(slots.filled(sharded.model, parameters))
        for optimizer in program.optimizers:
            state: defaultdict[Any, Any] = defaultdict(dict)
            for key, entries in optimizer.state.items():
                state[parameters.get(key, key)] = tree_map_only(Tensor, lambda v, key=key: stand_in(v, key), entries)  # type: ignore[misc]
            stack.callback(_refill, optimizer.state, dict(optimizer.state))
            stack.callback(slots.repoint, optimizer, {new: old for old, new in parameters.items()})
            _refill(optimizer.state, state)
            slots.repoint(optimizer, parameters)
        yield


def _smallest(parameters: list[Tensor], room: int) -> set[Tensor]:
    found = set()
    for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
        if (room := room - parameter.nbytes) >= 0:
            found.add(parameter)
    return found


def _refill(state: dict[Any, Any], entries: dict[Any, Any]) -> None:
    """In place, since an optimizer that wraps another may share it."""
    state.clear()
    state.update(entries)
