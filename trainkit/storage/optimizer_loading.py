"""Loads one optimizer, and decides whether its schedulers are loaded or follow new hyperparameters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from trainkit.engine import Schedules, optimizer_of, plateau_in
from trainkit.findings import SettingsError
from trainkit.storage import as_built, inner_optimizers, optimizers
from trainkit.storage.codec import decode

if TYPE_CHECKING:
    from trainkit.storage.loading import Loader

_KEYS = ("optimizer", "group_names", "other_parameters", "parameter_dtypes")


class OptimizerLoader:
    """Making it changes nothing in the program. It puts its schedulers' entries in `parts` in today's order."""

    def __init__(self, loader: Loader, suffix: str, optimizer: Optimizer, parts: dict[str, Any]) -> None:
        self._loader, self._suffix, self._optimizer, self._parts = loader, suffix, optimizer, parts
        self._state, self._program = loader.state, loader.program
        self._nodes = {key: loader.nodes[key + suffix] for key in _KEYS if key + suffix in loader.nodes}
        before, now = loader.value("as_built"), self._state.as_built
        self._added = self._groups_to_add(len(before[f"groups{suffix}"]))
        self._order = order = self._match()
        self._before = before[f"groups{suffix}"] = order.of_groups(before[f"groups{suffix}"])
        self._schedulers = self._own_schedulers(before)
        changed = []
        for own, scheduler in (self._schedulers or {None: None}).items():
            old, new = as_built.pair(before, suffix, own), as_built.pair(now, suffix, own)
            schedules, name = (old["scheduler"], new["scheduler"]), f"scheduler{own}"
            if name in parts:
                parts[name] = order.of_scheduler(parts[name], *schedules)
            old["scheduler"] = order.of_scheduler(old["scheduler"], *schedules)
            keys = as_built.changes(old, new, scheduler, decode(parts.get(name, {}), loader.decoder.tensors))
            if as_built.SCHEDULER in keys:
                parts.pop(name, None)
            changed += keys
        self.changed = list(dict.fromkeys(changed))  # the hyperparameters in which the program overrides the saved ones

    @property
    def overridden(self) -> set[str]:
        """The entries of its schedulers' states that keep their current values."""
        names = [f"{kind}{own}" for own in self._schedulers for kind in ("scheduler", "plateau")]
        return {f"{name}.{key}" for name in names for key in self.changed}

    def load(self) -> None:
        built = len(self._optimizer.param_groups)
        schedulers = [scheduler for scheduler in self._schedulers.values() if scheduler is not None]
        # With new hyperparameters, follow the schedule that they would have given from the start.
        fast_forward = bool(self.changed and schedulers) and not any(map(plateau_in, schedulers))
        if fast_forward:
            nodes = self._loader.nodes
            Schedules(schedulers, self._state.step.config.schedule_every).play(nodes["step"], nodes["position"][0])
            for own in self._schedulers:
                self._parts.pop(f"scheduler{own}", None)
        for parameters in self._added:
            self._optimizer.add_param_group({"params": parameters})
        self._load_other_parameters()
        with inner_optimizers.staying_joined(self._optimizer):
            self._load_optimizer(built if fast_forward else 0)
        inner_optimizers.load(self._optimizer, self._loader.value(f"inner_optimizers{self._suffix}") or {}, self._order)
        inner_optimizers.shard_like_parameters(self._optimizer)

    def _own_schedulers(self, before: dict[str, Any]) -> dict[str | None, Any]:
        """By suffix. One that the saved run had, and the program lacks, is None, and goes with the first optimizer."""
        every = dict.fromkeys(key.removeprefix("scheduler") for key in before if key.rstrip("+") == "scheduler")
        every |= optimizers.by_suffix(self._program.schedulers)
        return {own: s for own, s in every.items() if optimizer_of(s, self._program.optimizers) is self._optimizer}

    def _groups_to_add(self, saved_as_built: int) -> list[list[nn.Parameter]]:
        """The groups that the optimizer was given during the saved run, as when layers are unfrozen."""
        built = len(self._optimizer.param_groups)
        named, held = dict(self._program.model.named_parameters()), set(optimizers.parameters(self._optimizer))
        return [
            [named[name] for name in names]
            for names in (self._nodes.get("group_names", [])[built:] if built == saved_as_built else ())
            if all(name in named and named[name] not in held for name in names)
        ]

    def _match(self) -> optimizers.Order:
        names = {parameter: name for name, parameter in self._program.model.named_parameters()}
        live = self._state.group_names(self._optimizer)
        live.extend([names[parameter] for parameter in group] for group in self._added)
        if "group_names" in self._nodes:
            return optimizers.match(self._nodes["group_names"], live, names.values())
        groups = self._loader.decoder.entries(self._nodes["optimizer"])["param_groups"]
        return optimizers.match([[None] * len(group["params"]) for group in groups], live, ())

    def _load_other_parameters(self) -> None:
        inside, nodes = dict(self._program.model.named_parameters()), iter(self._nodes["other_parameters"])
        names = self._nodes.get("group_names", [])
        saved = [[None if name in inside else next(nodes, None) for name in group] for group in names]
        ordered = optimizers.flat(self._order.of_parameters(saved) if saved else ())
        reordered = [node for node in ordered if node is not None]
        for tensor, node in zip(self._state.other_parameters(self._optimizer), [*reordered, *nodes], strict=False):
            tensor.detach().copy_(self._loader.decoder(node))

    def _load_optimizer(self, kept: int) -> None:
        """The first `kept` groups keep their current hyperparameters."""
        optimizer, order, changed, key = self._optimizer, self._order, self.changed, f"optimizer{self._suffix}"
        live = optimizers.groups_only(optimizer) if optimizers.is_sharded(optimizer) else optimizer.state_dict()
        if not optimizers.is_usual(live, self._state.group_names(optimizer)):
            if changed or not order.is_unchanged():
                what = changed[0] if changed else "order of parameters"
                raise SettingsError(f"the optimizer's state_dict has a layout of its own, so its {what} cannot change")
            optimizer.load_state_dict(self._loader.value(key, live))
            return
        as_saved = [live["param_groups"][order.groups.index(number)] for number in range(len(order.groups))]
        stored = order.of_optimizer(self._loader.value(key, live | {"param_groups": as_saved}))
        if kept:
            stored["param_groups"] = [*live["param_groups"][:kept], *stored["param_groups"][kept:]]
        elif changed:
            built = self._state.as_built[f"groups{self._suffix}"]
            for group, old, now in zip(stored["param_groups"], self._before, built, strict=False):
                # A new learning rate keeps the decay that the old one had reached.
                decay = group["lr"] / old["lr"] if old.get("lr") else 1
                group.update(
                    {name: now[name] * decay if name == "lr" else now[name] for name in changed if name in now}
                )
        optimizers.load(optimizer, stored, self._nodes.get("parameter_dtypes") == optimizers.dtypes(optimizer))
