"""Matches by name the optimizers that a callback or a loss has of its own, however its state_dict saves them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainkit.analysis import objects
from trainkit.findings import SettingsError
from trainkit.storage import optimizers
from trainkit.storage.optimizers import Names, Order


class HeldOptimizers:
    """Those that `part` holds, other than the `trainers`."""

    def __init__(self, part: Any, model: nn.Module, trainers: Collection[Optimizer]) -> None:
        self._part, self._model, self._trainers = part, model, trainers

    def names(self) -> dict[str, Names]:
        """By the path of each, the names of its parameters."""
        return {path: self._names(optimizer) for path, optimizer in self._find().items()}

    @contextmanager
    def in_saved_order(self, saved: Mapping[str, Names]) -> Iterator[list[str]]:
        """Inside, a load by position is right. Afterwards the list has the paths of those for which it was not."""
        moved, unmatched = [], list[str]()
        for path, optimizer in (self._find() if saved else {}).items():
            now = self._names(optimizer)
            if path in saved and (order := self._match(now, saved[path])) and not order.is_unchanged():
                self._arrange(optimizer, order)
                moved.append((optimizer, optimizers.match(saved[path], now, ())))
        yield unmatched
        for path, now in (self.names() if saved else {}).items():  # the load may have made it, or added a group
            if path in saved and not ((order := self._match(now, saved[path])) and order.is_unchanged()):
                unmatched.append(path)
        for optimizer, order in moved:
            self._arrange(optimizer, order)

    def _find(self) -> dict[str, Optimizer]:
        held = objects.nearest(self._part)
        found = {path: value for path, value in held if isinstance(value, Optimizer) and value not in self._trainers}
        # One that a trainer wraps, as ZeRO wraps this rank's share, is the trainer's to load.
        inner = objects.reachable({str(number): each for number, each in enumerate(self._trainers)} if found else {})
        wrapped = {id(value) for path, value in inner if "_hooks[" not in path}
        return {path: value for path, value in found.items() if id(value) not in wrapped}

    def _names(self, optimizer: Optimizer) -> Names:
        groups = [group["params"] for group in optimizer.param_groups]
        names = optimizers.names_outside({"": self._part}, optimizers.flat(groups))
        names |= {parameter: name for name, parameter in self._model.named_parameters()}
        return [[names.get(parameter) for parameter in group] for group in groups]

    def _match(self, now: Names, wanted: Names) -> Order | None:
        try:
            return optimizers.match(now, wanted, dict(self._model.named_parameters()))
        except SettingsError:
            return None

    def _arrange(self, optimizer: Optimizer, order: Order) -> None:
        optimizer.param_groups[:] = order.of_groups(optimizer.param_groups)
        for group, places in zip(optimizer.param_groups, order.places, strict=True):
            for key in group.keys() & {"params", "param_names"}:
                group[key] = [group[key][place] for place in places]
        for _, value in objects.nearest(self._part):
            attributes = objects.attributes(value)
            if attributes.get("optimizer") is optimizer and hasattr(value, "last_epoch"):  # a scheduler
                for key, entries in attributes.items():
                    if optimizers.PER_GROUP.search(key) and type(entries) is list and len(entries) == len(order.groups):
                        attributes[key] = order.of_groups(entries)
