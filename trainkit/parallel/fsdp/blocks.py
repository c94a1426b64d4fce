"""Chooses the blocks: the modules whose weights are gathered one at a time. The rest are gathered for a whole pass."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from trainkit.config import FsdpConfig
from trainkit.findings import SettingsError, nearest
from trainkit.parallel.sharding import has_rows

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LEAST_PARAMETERS = 100_000  # a smaller block saves too little memory to be worth its three collectives


def choose(model: nn.Module, settings: FsdpConfig) -> dict[str, nn.Module]:
    """By path. None lies inside another."""
    classes = {type(module).__name__ for module in model.modules()}
    for name in (name for name in settings.wrap if name not in classes):
        raise SettingsError(f"fsdp.wrap names {name}, but the model has no such module; {nearest(name, classes)}")
    declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    if settings.wrap or (declared & classes and settings.min_params is None):
        found = set(_of_classes(model, settings.wrap or declared))
    else:
        least = _LEAST_PARAMETERS if settings.min_params is None else settings.min_params
        found = set(_items(model, least)) or set(_large(model, least))
    tied = _tied(model, found)
    return {path: module for path, module in model.named_modules() if module in found and module not in tied}


def _of_classes(module: nn.Module, names: Collection[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__name__ in names and _can_be_block(child):
            yield child
        else:
            yield from _of_classes(child, names)


def _items(module: nn.Module, least: int) -> Iterator[nn.Module]:
    """The outermost large items of lists, as a network's layers are. One that is most of its list is a whole stage."""
    for child in (child for child in module.children() if _size(child) >= least):
        is_stage = 2 * _size(child) > _size(module) and not isinstance(module, nn.ModuleList)
        is_item = isinstance(module, _CONTAINERS) and _can_be_block(child)
        inner = list(_items(child, least)) if is_stage or not is_item or isinstance(child, _CONTAINERS) else []
        yield from inner or [child] * is_item


def _large(module: nn.Module, least: int) -> Iterator[nn.Module]:
    """The large layers of a model that has no list of them."""
    for child in (child for child in module.children() if _size(child) >= least):
        inner = [] if child._parameters else list(_large(child, least))
        yield from inner or [child] * _can_be_block(child)


def _tied(model: nn.Module, blocks: set[nn.Module]) -> set[nn.Module]:
    """The blocks that share a weight with something outside them. FSDP can gather it only with both."""
    owners = Counter(parameter for block in blocks for parameter in block.parameters())
    owners.update(set(_outside(model, blocks)))
    return {block for block in blocks if any(owners[parameter] > 1 for parameter in block.parameters())}


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        yield from () if child in blocks else _outside(child, blocks)


def _can_be_block(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and any(map(has_rows, module.parameters()))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
