"""Puts a checkpoint into the program's objects: the weights, then the optimizers, then everything else."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import nn

from trainkit.findings import SettingsError
from trainkit.parallel.sharding import is_sharded
from trainkit.storage import as_built, by_rank, frozen, modules, optimizers, structure
from trainkit.storage.codec import Decoder, Stored
from trainkit.storage.decoder import CallbackDecoder
from trainkit.storage.optimizer_loading import OptimizerLoader
from trainkit.storage.originals import Originals

if TYPE_CHECKING:
    from trainkit.storage.state import TrainingState


class Loader:
    def __init__(self, state: TrainingState, saved: Stored) -> None:
        self.state, self.program = state, state.step.program
        self.nodes = by_rank.for_rank(saved.nodes, state.step.strategy.ranks)
        self.decoder = Decoder(saved.tensors, state.shared(), state.step.device)
        self.decoder.was_on_cpu = modules.was_on_cpu(self.nodes["model"])
        self.of_callbacks = self.decoder

    def value(self, key: str, live: Any = None) -> Any:
        """None for an entry that an earlier format lacks."""
        return self.decoder(self.nodes.get(key), live, key)

    def load(self, parts: Mapping[str, Any]) -> list[str]:
        """Returns the names of the hyperparameters in which the current program overrides the saved ones."""
        program, saved_parts = self.program, dict(self.nodes["parts"])
        saved_types = [kind for key, kind in self.nodes.items() if key.rstrip("+") == "optimizer_type"]
        if saved_types != (types := [type(optimizer).__name__ for optimizer in program.optimizers]):
            raise SettingsError(f"the optimizer was {' and '.join(saved_types)}, not {' and '.join(types)}")
        if "pruned" in self.nodes:
            structure.prune_like(program.model, self.nodes["pruned"])
        self._check_model()
        updaters = [OptimizerLoader(self, *each, saved_parts) for each in optimizers.by_suffix(program.optimizers)]
        class_weights = as_built.changed_class_weights(self.value("as_built"), self.state.as_built)

        for optimizer in self.state.step.with_modes:  # as it was saved, though its state_dict may not say so
            optimizer.train()
        self._load_weights()
        # Without sharding, a checkpoint does not say which of the optimizer's tensors follow the weights.
        whole_shapes = {tuple(p.shape) for p in program.optimized if not is_sharded(p)}
        self.decoder.sharded_shapes = {tuple(p.shape) for p in program.optimized} - whole_shapes
        for updater in updaters:
            updater.load()
        self.decoder.sharded_shapes = ()
        changed = list(dict.fromkeys(key for updater in updaters for key in updater.changed))
        overridden = set(class_weights).union(*(updater.overridden for updater in updaters))
        # The load may have made or replaced buffers, which a callback may hold.
        self.decoder.shared = self.state.shared()
        self.of_callbacks = CallbackDecoder(self.decoder.tensors, self.decoder.shared, self.decoder.device)
        self.of_callbacks.was_on_cpu = self.decoder.was_on_cpu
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
        frozen.verify(model, left_out := self.nodes.get("frozen", {}))
        if problem := modules.mismatch(self.nodes["model"], model.state_dict(), self.decoder, {*free, *left_out}):
            if change := self.nodes.get("model_change"):
                problem += f". The saved run {change} while it trained. {structure.ADVICE}"
            raise SettingsError(f"the model is not the one that was saved: {problem}")

    def _load_weights(self) -> None:
        changes, versions = self.nodes.get("buffers", {}).get("model"), self.value("model_versions")
        buffers, left_out = self.state.buffers["model"], self.nodes.get("frozen", {})
        modules.load(buffers, self.nodes["model"], changes, self.decoder, "model", versions, kept=left_out)
        requires_grad = self.nodes.get("requires_grad", {})
        for name, parameter in self.program.model.named_parameters():
            if name in requires_grad:
                parameter.requires_grad_(requires_grad[name])
                self.state.built_trainable[name] = not requires_grad[name]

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
