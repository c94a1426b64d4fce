"""Matches an optimizer's saved state to today's parameters by name, in whatever order either lists them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.analysis import objects
from trainkit.findings import SettingsError

Names = Sequence[Sequence[str | None]]  # of the parameters in each group; None for one that has no name

PER_GROUP = re.compile(r"(^|_)(lrs?|lr_lambdas|momentums)$")  # a scheduler's lists with an entry for each group


class Order(NamedTuple):
    groups: list[int]  # for each of today's groups, its number among the saved ones
    places: list[list[int]]  # for each of its parameters, the place in that saved group

    def is_unchanged(self) -> bool:
        return all(numbers == sorted(numbers) for numbers in (self.groups, *self.places))

    def of_groups(self, saved: Sequence[Any]) -> list[Any]:
        """A saved list with an entry for each of the first groups, in today's order."""
        return [saved[number] for number in self.groups if number < len(saved)]

    def of_parameters(self, saved: Sequence[Sequence[Any]]) -> list[list[Any]]:
        return [
            [group[place] for place in places] for group, places in zip(self.of_groups(saved), self.places, strict=True)
        ]

    def of_optimizer(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state_dict as today's optimizer would have written it."""
        if self.is_unchanged():
            return saved
        before = [group["params"] for group in saved["param_groups"]]
        after = self.of_parameters(before)
        numbers = dict(zip(flat(after), flat(before), strict=True))
        groups = [dict(group) for group in self.of_groups(saved["param_groups"])]
        for group, old, places in zip(groups, after, self.places, strict=True):
            group["params"] = [numbers[number] for number in old]
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in places]
        state = {numbers.get(key, key): entry for key, entry in saved["state"].items()}
        return saved | {"state": state, "param_groups": groups}

    def of_scheduler(self, saved: Any, before: Any, now: Any, key: str = "") -> Any:
        """Its saved state in today's order. `before` and `now` are its state as it was built, then and today."""
        if isinstance(saved, dict) and "$" not in saved:
            before, now = (built if isinstance(built, dict) else {} for built in (before, now))
            return {
                name: self.of_scheduler(item, before.get(name), now.get(name), name) for name, item in saved.items()
            }
        if not isinstance(saved, list) or self.groups == sorted(self.groups):
            return saved
        if not (isinstance(before, list) and isinstance(now, list) and len(before) == len(now) == len(saved)):
            before = now = [None] * len(saved)
        # How it was built shows whether a list follows the groups. Where its entries were alike, its name must tell.
        as_it_was, reordered = before == now, self.of_groups(before) == now
        follows = bool(PER_GROUP.search(key)) if as_it_was == reordered else reordered
        if follows and 1 < len(saved) <= len(self.groups):
            return self.of_groups(saved)
        return [self.of_scheduler(*entries) for entries in zip(saved, before, now, strict=True)]


def match(saved: Names, live: Names, in_model: Collection[str]) -> Order:
    """Parameters outside the model that have no name in both are matched by their order."""
    known = ({*flat(saved)} & {*flat(live)} | {*in_model}) - {None}

    def labels(groups: Names) -> list[list[str]]:
        return [[name if name is not None and name in known else "" for name in group] for group in groups]

    old, new = labels(saved), labels(live)
    if sorted(map(sorted, old)) != sorted(map(sorted, new)):
        hint = _first_difference(old, new)
        raise SettingsError(f"the optimizer does not hold the same groups of parameters as the saved one{hint}")
    groups = _places([tuple(sorted(group)) for group in old], [tuple(sorted(group)) for group in new])
    return Order(groups, [_places(old[number], group) for number, group in zip(groups, new, strict=True)])


def by_name(saved: Any, names: Names) -> Any:
    """A state_dict with each group sorted, so that it compares equal on ranks that list a group in different orders."""
    if not is_usual(saved, names):
        return saved
    places = [sorted(range(len(group)), key=[name or "" for name in group].__getitem__) for group in names]
    order = Order(list(range(len(names))), places)
    state = order.of_optimizer(saved)
    entries = sorted(state["state"].items(), key=lambda entry: str(entry[0]))
    return state | {"state": entries, "names": order.of_parameters(names)}


def is_usual(saved: Any, names: Names) -> bool:
    """Whether a state_dict is laid out as torch's are. One that wraps other optimizers may have any layout."""
    if not (isinstance(saved, dict) and isinstance(saved.get("state"), dict)):
        return False
    return [len(group["params"]) for group in saved.get("param_groups", ())] == list(map(len, names))


def names_outside(roots: Mapping[str, Any], tensors: Collection[Tensor]) -> dict[Tensor, str]:
    """Names for learned tensors that the model does not hold, in brackets so that they are none of the model's."""
    wanted, names = {id(tensor) for tensor in tensors}, dict[Tensor, str]()
    in_modules: dict[Tensor, str] = {}  # these come first, since a list of parameters gives only places
    for path, value in objects.reachable(roots) if wanted else ():
        if id(value) in wanted and ".param_groups[" not in path:  # that path would be only its place again
            names[value] = f"({path})"
        elif isinstance(value, nn.Module):
            for name, parameter in value.named_parameters(path, recurse=False):
                if id(parameter) in wanted:
                    in_modules.setdefault(parameter, f"({name})")
    return names | in_modules


def by_suffix(several: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each optimizer or scheduler with what ends its keys in a checkpoint: nothing, "+", "++" and so on."""
    return [("+" * number, each) for number, each in enumerate(several)]


def parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return flat([group["params"] for group in optimizer.param_groups])


def dtypes(optimizer: torch.optim.Optimizer) -> list[str]:
    return sorted({str(parameter.dtype) for parameter in parameters(optimizer)})


def is_sharded(optimizer: Any) -> bool:
    """Whether each rank has a share of its state, which must be collected before `state_dict`, as ZeRO's must."""
    return hasattr(optimizer, "consolidate_state_dict")


@contextmanager
def unsharded(optimizer: Any) -> Iterator[None]:
    """Inside, ZeRO updates every parameter, from a fresh state, and not only this rank's share."""
    if not (is_sharded(optimizer) and hasattr(optimizer, "_optim_constructor")):
        yield
        return
    share, groups = optimizer.optim, [dict(group) for group in optimizer.param_groups]
    optimizer.optim = optimizer._optim_constructor(groups, **optimizer._optim_defaults)
    try:
        yield
    finally:
        optimizer.optim = share


def groups_only(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A state_dict with no state in it, which needs no other rank."""
    return torch.optim.Optimizer.state_dict(optimizer) | {"state": {}}


def load(optimizer: torch.optim.Optimizer, saved: dict[str, Any], exact_dtypes: bool) -> None:
    """torch casts the state to its parameter's dtype, which would round a bf16 model's float32 moments or a count."""
    optimizer.load_state_dict(saved)
    if not exact_dtypes:
        return
    numbers = flat([group["params"] for group in saved["param_groups"]])
    for number, parameter in zip(numbers, parameters(optimizer), strict=True):
        entry, loaded = saved["state"].get(number), optimizer.state.get(parameter)
        if not (isinstance(entry, dict) and isinstance(loaded, dict)):
            continue
        for key, value in entry.items():
            if isinstance(value, str):  # which torch takes for a sequence, and garbles
                loaded[key] = value
            elif isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor) and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)


def flat(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def _places(old: Sequence[Any], new: Sequence[Any]) -> list[int]:
    """Where each of `new` is in `old`. Equal ones keep their order."""
    places: dict[Any, list[int]] = {}
    for place in reversed(range(len(old))):
        places.setdefault(old[place], []).append(place)
    return [places[label].pop() for label in new]


def _first_difference(old: list[list[str]], new: list[list[str]]) -> str:
    before, now = ({name: number for number, group in enumerate(groups) for name in group} for groups in (old, new))
    for name in filter(None, before | now):
        if name not in before or name not in now:
            return f": {name} is {'new' if name in now else 'gone'}"
    moved = [name for name in before if name and before[name] != now[name]]
    return f": {moved[0]} is in another group" if moved else ""
