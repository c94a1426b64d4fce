"""Lets one rank use the model and its optimizers as if they were whole: for preflight, explanations and replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.parallel import sharding
from trainkit.parallel.fsdp import slots
from trainkit.parallel.fsdp.borrowed import Borrowed, as_parameter
from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.remote import Leader, Ref
from trainkit.parallel.values import fingerprint

if TYPE_CHECKING:
    from trainkit.engine import Program

COPIED_BYTES = 16 << 20  # of the smallest weights, which are fetched once and for all, with their optimizers' state


@contextmanager
def lent(program: Program, sharded: ShardedModel, leader: Leader, room: float | None = None) -> Iterator[None]:
    """The smallest weights are copies, up to `room` bytes. What is written to any weight goes to its shards."""
    tensors = sharding.sharded_tensors(program)
    copied = _smallest(list(sharded.slots), COPIED_BYTES if room is None else room)
    names = {tensor: name for name, tensor in tensors.items()}

    def stand_in(value: Tensor, owner: Tensor) -> Tensor:
        if value not in names:
            return value if sharding.is_sharded(value) else value.clone()
        borrowed = Borrowed.of(Ref(names[value]), value.shape)
        return borrowed.fetched().clone() if owner in copied and (room is None or value is owner) else borrowed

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
            state = {}
            for key, entries in optimizer.state.items():
                state[parameters.get(key, key)] = tree_map_only(Tensor, partial(stand_in, owner=key), entries)
            stack.enter_context(slots.refilled(optimizer.state, state))
            stack.callback(slots.repoint, optimizer, {new: old for old, new in parameters.items()})
            slots.repoint(optimizer, parameters)
        marks = {parameter: fingerprint(parameters[parameter]) for parameter in parameters if parameter in copied}
        yield
        for parameter in (each for each, mark in marks.items() if fingerprint(parameters[each]) != mark):
            leader.scatter(parameters[parameter].detach(), into=Ref(names[parameter]))


def for_a_user(model: nn.Module, work: Callable[[], Any]) -> Any:
    """What it returns outlives the lending, and a state_dict may go to safetensors. So both get their values."""
    with model.register_state_dict_post_hook(lambda _, state, *__: state.update(_with_values(dict(state)))):
        return _with_values(work())


def _with_values(tree: Any) -> Any:
    wholes: dict[Any, Tensor] = {}  # so that tied weights stay tied

    def fetch(tensor: Borrowed) -> Tensor:
        key = tensor._shards, tensor.shape, tensor.stride(), tensor.storage_offset()
        return wholes[key] if key in wholes else wholes.setdefault(key, tensor.fetched())

    return tree_map_only(Borrowed, fetch, tree) if any(map(sharding.is_borrowed, tree_leaves(tree))) else tree


def _smallest(parameters: list[Tensor], room: float) -> set[Tensor]:
    found = set()
    for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes):
        if (room := room - parameter.nbytes) >= 0:
            found.add(parameter)
    return found
