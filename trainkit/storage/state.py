"""Turns the training state into one dictionary for a checkpoint, and loads it back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis.sandbox import step_objects
from trainkit.data import Position, non_finite
from trainkit.engine import Step, follows_validation, numbered
from trainkit.findings import SettingsError
from trainkit.storage import as_built
from trainkit.storage.codec import fill_unsaved


@dataclass
class Progress:
    step: int = 0  # updates made
    position: Position = field(default_factory=Position)
    skips: list[int] = field(default_factory=list)  # the steps at which on_failure=skip dropped a window
    stopped: bool = False  # by a callback, short of the limit


class TrainingState:
    def __init__(self, step: Step, callbacks: Sequence[Any] = ()) -> None:
        self.step, self.callbacks, self.progress = step, callbacks, Progress()
        self._as_built = as_built.record(step.program)
        self._built_trainable = {name: p.requires_grad for name, p in step.program.model.named_parameters()}
        # A mask may be -inf from the start; only a value that turns non-finite is a failure.
        self._initially_non_finite = set(non_finite(step.program.model.state_dict().items()))

    def state_dict(self) -> dict[str, Any]:
        program, progress = self.step.program, self.progress
        weights, named = program.model.state_dict(), dict(program.model.named_parameters())
        names = {parameter: name for name, parameter in named.items()}
        return {
            "step": progress.step,
            "position": list(progress.position),
            "skips": list(progress.skips),
            "stopped": progress.stopped,
            "model": dict(weights),
            "model_versions": dict(getattr(weights, "_metadata", {})),
            "other_parameters": self._other_parameters(),
            "optimizer": program.optimizer.state_dict(),
            "optimizer_type": type(program.optimizer).__name__,
            "as_built": self._as_built,
            # What a callback that freezes or unfreezes layers has done so far.
            "requires_grad": {
                name: p.requires_grad for name, p in named.items() if p.requires_grad != self._built_trainable.get(name)
            },
            "group_names": [[names.get(p) for p in group["params"]] for group in program.optimizer.param_groups],
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> list[str]:
        """Returns the names of the hyperparameters in which the current program overrides the saved ones."""
        program = self.step.program
        if saved["optimizer_type"] != type(program.optimizer).__name__:
            raise SettingsError(f"the optimizer was {saved['optimizer_type']}, not {type(program.optimizer).__name__}")
        changed = as_built.changes(saved, self._as_built, program.scheduler)
        class_weights = as_built.changed_class_weights(saved, self._as_built)
        self._load_weights(saved)
        # With new hyperparameters, the scheduler is stepped up to the saved step instead of being loaded.
        fast_forward = bool(changed) and program.scheduler is not None and not follows_validation(program.scheduler)
        self._load_optimizer(saved, changed, fast_forward)
        keep_scheduler = fast_forward or as_built.SCHEDULER in changed
        overridden = {*(f"scheduler.{key}" for key in changed), *class_weights}
        for name, part in self._parts().items():
            if name in saved["parts"] and not (name == "scheduler" and keep_scheduler):
                _load_part(name, part, saved["parts"][name], overridden)
        position, stopped = Position(*saved["position"]), saved.get("stopped", False)
        self.progress = Progress(saved["step"], position, list(saved["skips"]), stopped)
        return changed + class_weights

    def newly_non_finite_weights(self) -> list[str]:
        found = non_finite(self.step.program.model.state_dict().items())
        return [name for name in found if name not in self._initially_non_finite]

    def _parts(self) -> dict[str, Any]:
        """Everything with a state, besides the model and the first optimizer."""
        # A callback goes by the name of its class, so that adding one does not shift the others. Renaming a built-in
        # one would therefore lose its state.
        callbacks = numbered((f"callback {type(callback).__name__}", callback) for callback in self.callbacks)
        return {
            name: part
            for name, part in (step_objects(self.step, with_data=False) | callbacks).items()
            if name not in ("model", "optimizer") and hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        }

    def _other_parameters(self) -> list[Tensor]:
        inside = set(self.step.program.model.parameters())
        return [parameter for parameter in self.step.program.optimized if parameter not in inside]

    def _load_weights(self, saved: dict[str, Any]) -> None:
        model = self.step.program.model
        weights = model.state_dict()  # filled in place, to keep the type that carries `_metadata`
        if problem := _mismatch(saved["model"], weights):
            raise SettingsError(f"the model is not the one that was saved: {problem}")
        weights.update(fill_unsaved(saved["model"], weights))
        weights._metadata = saved["model_versions"]  # type: ignore[attr-defined]
        model.load_state_dict(weights)
        for name, parameter in model.named_parameters():
            if (trainable := saved.get("requires_grad", {}).get(name)) is not None:
                parameter.requires_grad_(trainable)
                self._built_trainable[name] = not trainable
        with torch.no_grad():
            for tensor, value in zip(self._other_parameters(), saved["other_parameters"], strict=False):
                tensor.copy_(value)

    def _load_optimizer(self, saved: dict[str, Any], changed: list[str], fast_forward: bool) -> None:
        optimizer, scheduler = self.step.program.optimizer, self.step.program.scheduler
        if fast_forward:  # follow the schedule that the new settings would have given from the start
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch warns about the order
            for _ in range(saved["step"]):
                scheduler.step()
        built = len(optimizer.param_groups)
        if built == len(saved["as_built"]["groups"]):
            self._add_groups(saved.get("group_names", [])[built:])
        live = optimizer.state_dict()
        stored = fill_unsaved(saved["optimizer"], live)
        if [len(g["params"]) for g in stored["param_groups"]] != [len(g["params"]) for g in live["param_groups"]]:
            raise SettingsError("the optimizer does not hold the same groups of parameters as the saved one")
        if fast_forward:
            stored["param_groups"] = [*live["param_groups"][:built], *stored["param_groups"][built:]]
        elif changed:
            groups = zip(stored["param_groups"], saved["as_built"]["groups"], self._as_built["groups"], strict=False)
            for group, before, now in groups:
                # A new learning rate keeps the decay that the old one had reached.
                decay = group["lr"] / before["lr"] if before.get("lr") else 1
                group.update({key: now[key] * decay if key == "lr" else now[key] for key in changed if key in now})
        optimizer.load_state_dict(stored)

    def _add_groups(self, groups: list[list[str]]) -> None:
        """Adds the parameter groups that the optimizer was given during the saved run, as when layers are unfrozen."""
        named, held = dict(self.step.program.model.named_parameters()), set(self.step.program.optimized)
        for names in groups:
            if all(name in named and named[name] not in held for name in names):
                self.step.program.optimizer.add_param_group({"params": [named[name] for name in names]})


def _load_part(name: str, part: Any, saved: Any, overridden: set[str]) -> None:
    """The entries whose paths are in `overridden` keep their current values instead of the saved ones."""
    live = part.state_dict()
    state = fill_unsaved(saved, live)
    if any(path.startswith(f"{name}.") for path in overridden):
        state = {key: value for key, value in state.items() if f"{name}.{key}" not in overridden}
        state |= {key: value for key, value in live.items() if f"{name}.{key}" in overridden}
    try:
        part.load_state_dict(state)
    except RuntimeError as error:
        if not isinstance(part, nn.Module):
            raise
        raise SettingsError(f"{name} is not the one that was saved: {_mismatch(state, live) or error}") from None


def _mismatch(saved: dict[str, Any], live: dict[str, Any]) -> str | None:
    for name in (*live, *saved):
        if name not in saved or name not in live:
            return f"{name} is {'new' if name in live else 'gone'}"
        old, new = saved[name], live[name]
        if isinstance(old, Tensor) and isinstance(new, Tensor) and not is_lazy(new) and old.shape != new.shape:
            return f"{name} had shape {list(old.shape)}, and now has {list(new.shape)}"
    return None
