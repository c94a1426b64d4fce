"""Puts a checkpoint into the program's objects: the weights, then the optimizer, then everything else."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import nn

from trainkit.engine import follows_validation
from trainkit.findings import SettingsError
from trainkit.storage import as_built, by_rank, modules, optimizers, structure
from trainkit.storage.codec import Decoder, Stored, decode
from trainkit.storage.decoder import CallbackDecoder
from trainkit.storage.originals import Originals

if TYPE_CHECKING:
    from trainkit.storage.state import TrainingState


class Loader:
    def __init__(self, state: TrainingState, saved: Stored) -> None:
        self.state, self.program = state, state.step.program
        self.nodes = by_rank.for_rank(saved.nodes, state.step.strategy.ranks)
        self.decoder = Decoder(saved.tensors, state.shared(), state.step.device)
        self.of_callbacks = self.decoder

    def value(self, key: str, live: Any = None) -> Any:
        """None for an entry that an earlier format lacks."""
        return self.decoder(self.nodes.get(key), live, key)

    def load(self, parts: Mapping[str, Any]) -> list[str]:
        """Returns the names of the hyperparameters in which the current program overrides the saved ones."""
        program, now = self.program, self.state.as_built
        if (saved_type := self.nodes["optimizer_type"]) != type(program.optimizer).__name__:
            raise SettingsError(f"the optimizer was {saved_type}, not {type(program.optimizer).__name__}")
        if "pruned" in self.nodes:
            structure.prune_like(program.model, self.nodes["pruned"])
        self._check_model()
        before, saved_parts = self.value("as_built"), dict(self.nodes["parts"])
        built = len(program.optimizer.param_groups)
        added = self._groups_to_add(len(before["groups"]))
        order = self._match(added)
        schedules = before["scheduler"], now["scheduler"]
        if "scheduler" in saved_parts:
            saved_parts["scheduler"] = order.of_scheduler(saved_parts["scheduler"], *schedules)
        before["groups"] = order.of_groups(before["groups"])
        before["scheduler"] = order.of_scheduler(before["scheduler"], *schedules)
        saved_schedule = decode(saved_parts.get("scheduler", {}), self.decoder.tensors)
        changed = as_built.changes(before, now, program.scheduler, saved_schedule)
        class_weights = as_built.changed_class_weights(before, now)

        self._load_weights()
        # With new hyperparameters, the scheduler is stepped up to the saved step instead of being loaded.
        fast_forward = bool(changed) and program.scheduler is not None and not follows_validation(program.scheduler)
        if fast_forward:  # follow the schedule that the new settings would have given from the start
            program.optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch warns about the order
            for _ in range(self.nodes["step"]):
                program.scheduler.step()
        for parameters in added:
            program.optimizer.add_param_group({"params": parameters})
        self._load_other_parameters(order)
        self._load_optimizer(order, before, changed, built if fast_forward else 0)
        if fast_forward or as_built.SCHEDULER in changed:
            saved_parts.pop("scheduler", None)
        overridden = {*(f"scheduler.{key}" for key in changed), *class_weights}
        # The load may have made or replaced buffers, which a callback may hold.
        self.decoder.shared = self.state.shared()
        self.of_callbacks = CallbackDecoder(self.decoder.tensors, self.decoder.shared, self.decoder.device)
        for name, part in parts.items():
            if name in saved_parts:
                kept = [path.removeprefix(f"{name}.") for path in overridden if path.startswith(f"{name}.")]
                held = self.decoder(self.nodes.get("held_optimizers", {}).get(name, {}))
                with self.state.held_optimizers(part).in_saved_order(held) as unmatched:
                    self._load_part(name, part, saved_parts[name], kept)
                self.decoder.lost |= {f"{name}{path}": True for path in unmatched}
        return changed + class_weights + self.decoder.overridden + self.of_callbacks.overridden

    def _check_model(self) -> None:
        """Before anything is loaded, so that a refusal leaves the program its values."""
        model, changes = self.program.model, self.nodes.get("buffers", {}).get("model", {"buffers": {}})
        free = {*changes["buffers"], *self.state.buffers["model"].changed(), *modules.placeholders(model)}
        if problem := modules.mismatch(self.nodes["model"], model.state_dict(), self.decoder, free):
            if change := self.nodes.get("model_change"):
                problem += f". The saved run {change} while it trained. {structure.ADVICE}"
            raise SettingsError(f"the model is not the one that was saved: {problem}")

    def _groups_to_add(self, saved_as_built: int) -> list[list[nn.Parameter]]:
        """The groups that the optimizer was given during the saved run, as when layers are unfrozen."""
        built = len(self.program.optimizer.param_groups)
        named, held = dict(self.program.model.named_parameters()), set(self.program.optimized)
        return [
            [named[name] for name in names]
            for names in (self.nodes.get("group_names", [])[built:] if built == saved_as_built else ())
            if all(name in named and named[name] not in held for name in names)
        ]

    def _match(self, added: list[list[nn.Parameter]]) -> optimizers.Order:
        names = {parameter: name for name, parameter in self.program.model.named_parameters()}
        live = self.state.group_names()
        live.extend([names[parameter] for parameter in group] for group in added)
        if "group_names" in self.nodes:
            return optimizers.match(self.nodes["group_names"], live, names.values())
        groups = self.decoder.entries(self.nodes["optimizer"])["param_groups"]
        return optimizers.match([[None] * len(group["params"]) for group in groups], live, ())

    def _load_weights(self) -> None:
        changes, versions = self.nodes.get("buffers", {}).get("model"), self.value("model_versions")
        modules.load(self.state.buffers["model"], self.nodes["model"], changes, self.decoder, "model", versions)
        requires_grad = self.nodes.get("requires_grad", {})
        for name, parameter in self.program.model.named_parameters():
            if name in requires_grad:
                parameter.requires_grad_(requires_grad[name])
                self.state.built_trainable[name] = not requires_grad[name]

    def _load_other_parameters(self, order: optimizers.Order) -> None:
        inside, nodes = dict(self.program.model.named_parameters()), iter(self.nodes["other_parameters"])
        names = self.nodes.get("group_names", [])
        saved = [[None if name in inside else next(nodes, None) for name in group] for group in names]
        reordered = [node for node in optimizers.flat(order.of_parameters(saved) if saved else ()) if node is not None]
        for tensor, node in zip(self.state.other_parameters(), [*reordered, *nodes], strict=False):
            tensor.detach().copy_(self.decoder(node))

    def _load_optimizer(self, order: optimizers.Order, before: dict[str, Any], changed: list[str], kept: int) -> None:
        """The first `kept` groups keep their current hyperparameters."""
        optimizer = self.program.optimizer
        live = optimizers.groups_only(optimizer) if optimizers.is_sharded(optimizer) else optimizer.state_dict()
        if not optimizers.is_usual(live, self.state.group_names()):
            if changed or not order.is_unchanged():
                what = changed[0] if changed else "order of parameters"
                raise SettingsError(f"the optimizer's state_dict has a layout of its own, so its {what} cannot change")
            optimizer.load_state_dict(self.value("optimizer", live))
            return
        as_saved = [live["param_groups"][order.groups.index(number)] for number in range(len(order.groups))]
        stored = order.of_optimizer(self.value("optimizer", live | {"param_groups": as_saved}))
        if kept:
            stored["param_groups"] = [*live["param_groups"][:kept], *stored["param_groups"][kept:]]
        elif changed:
            groups = zip(stored["param_groups"], before["groups"], self.state.as_built["groups"], strict=False)
            for group, old, now in groups:
                # A new learning rate keeps the decay that the old one had reached.
                decay = group["lr"] / old["lr"] if old.get("lr") else 1
                group.update({key: now[key] * decay if key == "lr" else now[key] for key in changed if key in now})
        optimizers.load(optimizer, stored, self.nodes.get("parameter_dtypes") == self.state.parameter_dtypes())

    def _load_part(self, name: str, part: Any, node: Any, kept: list[str]) -> None:
        """The entries in `kept` keep their current values instead of the saved ones."""
        if name in self.state.buffers:
            buffers, changes = self.state.buffers[name], self.nodes.get("buffers", {}).get(name)
            if modules.is_plain_module(part):
                modules.load(buffers, self.decoder.entries(node), changes, self.decoder, name, kept=kept)
                return
            if changes is not None:
                buffers.load_state_dict(self.decoder(changes))
        live = None
        with suppress(Exception):  # a callback may have no state until it has started
            live = part.state_dict()
        decoder = self.of_callbacks if name.startswith("callback") else self.decoder
        decoder.originals = self.state.originals.get(name, Originals())
        state = decoder(node, live, name)
        if kept and live is not None:
            state = {key: value for key, value in state.items() if key not in kept}
            state |= {key: value for key, value in live.items() if key in kept}
        try:
            part.load_state_dict(state)
        except RuntimeError as error:
            if not isinstance(part, nn.Module):
                raise
            raise SettingsError(f"{name} is not the one that was saved: {error}") from None
