"""Two things that programs do to a model, and that torch refuses for a sharded one: copy it, and load whole weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainkit.parallel import sharding

_TORCHS = "__composable_api"  # how the attributes begin that fully_shard gives a module


class Added(partial[Any]):
    """A method that we give a module, and that it is without while it acts as an ordinary one."""


def whole_copy(module: nn.Module, plain: Callable[[], AbstractContextManager[Any]], memo: dict[int, Any]) -> nn.Module:
    """A module's `__deepcopy__`: an ordinary one, whole on every rank. Inside `plain`, it has none of our hooks."""
    for parameter in filter(sharding.is_sharded, module.parameters()):
        if id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(sharding.whole(parameter).clone(), parameter.requires_grad)
    with plain():
        return copy.deepcopy(module, memo)


@contextmanager
def without_added_attributes(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for attributes in map(vars, model.modules()):
            names = [name for name, value in attributes.items() if name.startswith(_TORCHS) or type(value) is Added]
            added = {name: attributes.pop(name) for name in names}
            stack.callback(attributes.update, added)
        yield


def keep_own_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before `load_state_dict`."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if parameter is not None and isinstance(value, Tensor) and value.shape == parameter.shape:
            state[prefix + name] = sharding.spread_like(value, parameter)
