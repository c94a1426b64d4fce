"""Turns the training state into one dictionary for a checkpoint, and loads it back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit.analysis.sandbox import step_objects
from trainkit.data import Position
from trainkit.data.inspection import spoiled
from trainkit.engine import Step, numbered, plateau_in
from trainkit.storage import as_built, by_rank, callback_names, inner_optimizers, optimizers, structure
from trainkit.storage.aliases import LinkingEncoder
from trainkit.storage.buffers import BufferChanges
from trainkit.storage.codec import Encoded, Stored
from trainkit.storage.frozen import FrozenWeights
from trainkit.storage.held_optimizers import HeldOptimizers
from trainkit.storage.loading import Loader
from trainkit.storage.modules import is_plain_module
from trainkit.storage.originals import Originals

Sections = dict[str, dict[str, Any]]  # by the name of an object, what it adds to a checkpoint


@dataclass
class Progress:
    step: int = 0  # updates made
    position: Position = field(default_factory=Position)
    skips: list[int] = field(default_factory=list)  # the steps at which on_failure=skip dropped a window
    stopped: bool = False  # by a callback, short of the limit
    validation_due: bool = False  # the validation after this step has yet to finish
    unfinished: dict[str, float] = field(default_factory=dict)  # the metrics of the next step's phases that are done


class TrainingState:
    def __init__(self, step: Step, callbacks: Sequence[Any] = ()) -> None:
        self.step, self.callbacks, self.progress = step, callbacks, Progress()
        program = step.program
        # A callback goes by the name of its class, so that adding one does not shift the others. Renaming a built-in
        # one would therefore lose its state.
        self._marks = numbered((f"callback {type(c).__name__}", callback_names.marks_of(c)) for c in callbacks)
        self.guessed: list[str] = []  # the callbacks that the last load could not tell from others of their class
        self._built_shapes = structure.shapes(program.model)
        self.as_built = as_built.record(program)
        self.frozen = FrozenWeights(program.model, step.config.checkpoint.trainable_only, step.strategy.ranks)
        self.built_trainable = {name: p.requires_grad for name, p in program.model.named_parameters()}
        parts = self._parts()
        roots = {"model": program.model} | parts
        self.buffers = {name: BufferChanges(root) for name, root in roots.items() if isinstance(root, nn.Module)}
        self.originals = {name: Originals(part) for name, part in parts.items() if not is_plain_module(part)}
        self.differing: set[str] = set()  # the sections that have been seen to differ between the ranks
        self.lost: dict[str, bool] = {}  # as `Decoder.lost`, from the last load
        self._names_outside = self._name_other_parameters()
        # A weight may be -inf from the start; only a value that turns non-finite is a failure.
        self._initially_non_finite = set(spoiled(program.model))

    def state_dict(self) -> dict[str, Any]:
        """What this rank holds, with no collective of ours. That leaves out a sharded optimizer's state."""
        sections, errors = self.sections()
        for error in errors.values():
            raise error
        return by_rank.merged(self.counters(), *sections.values())

    def gathered(self) -> tuple[dict[str, Any], dict[str, Exception]]:
        """The state of all ranks, whole on the first. Every rank must call it.

        Also returns the errors of callbacks that work only on the first rank, whose state then serves for all.
        """
        ranks, optimizer = self.step.strategy.ranks, self.step.program.optimizer
        if sharded := optimizers.is_sharded(optimizer):
            optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
        sections, errors = self.sections(consolidated=sharded and ranks.is_main)
        for name, error in errors.items():
            if ranks.is_main or not name.startswith("callback"):
                raise error
        whole = by_rank.merged(self.counters(), *sections.values())
        if not ranks.is_alone:
            own = self._own(sections)
            if sharded or not by_rank.differing(ranks, {"optimizer": _comparable("optimizer", own["optimizer"])}):
                del own["optimizer"]  # which is too large to be checksummed whole without cause
            if found := by_rank.collect(ranks, own):
                whole["by_rank"] = {"count": ranks.size, "ranks": found}
                self.differing.update(*found.values())
        return whole, errors

    def compare_ranks(self, sections: Sections) -> None:
        """Brings `differing` up to date. Every rank must call it."""
        if not (ranks := self.step.strategy.ranks).is_alone:
            own = {name: _comparable(name, section) for name, section in self._own(sections).items()}
            self.differing.update(by_rank.differing(ranks, own))

    def ranks_own(self, sections: set[str]) -> set[str]:
        """Those in which a difference matters. DDP shares the model's buffers, and our callbacks work on one rank."""
        ours = {name for name, c in self.named_callbacks().items() if type(c).__module__.startswith("trainkit.")}
        return sections - {"model", *ours}

    def counters(self) -> dict[str, Any]:
        progress = self.progress
        return {
            "step": progress.step,
            "position": list(progress.position),
            "skips": list(progress.skips),
            "stopped": progress.stopped,
            "validation_due": progress.validation_due,
            "unfinished": dict(progress.unfinished),
            "parts": {},
            "callback_marks": self._marks,
        }

    def sections(self, consolidated: bool = False) -> tuple[Sections, dict[str, Exception]]:
        """Also returns the errors of the objects that could not give their state."""
        sections, errors = {}, {}
        parts, shared = self._parts(), self.shared()
        encoder, linking = LinkingEncoder(shared), {}
        for name in ("model", "optimizer", *parts):
            encoder.originals = self.originals.get(name, Originals())
            try:
                if name == "model":
                    section = self._model_section()
                elif name == "optimizer":
                    section = self._optimizer_section(consolidated)
                elif name in self._marks and not is_plain_module(parts[name]):
                    section, linking[name] = {}, encoder(parts[name].state_dict(), name)
                else:
                    section = {"parts": {name: Encoded.of(parts[name].state_dict(), name, shared, encoder.originals)}}
                if name in parts and (held := self.held_optimizers(parts[name]).names()):
                    section["held_optimizers"] = {name: held}
                if name in self.buffers:
                    section["buffers"] = {name: self.buffers[name].state_dict()}
                sections[name] = section
            except Exception as error:
                errors[name] = error
        for name, encoded in encoder.linked({name: linking[name] for name in linking if name in sections}).items():
            sections[name]["parts"] = {name: encoded}
        return sections, errors

    def load_state_dict(self, saved: Mapping[str, Any]) -> list[str]:
        """Returns the names of the hyperparameters in which the current program overrides the saved ones."""
        stored = Stored.of(saved)
        self._take_callback_names(stored)
        loader = Loader(self, stored)
        changed = loader.load(self._parts())
        step, position, skips = (loader.value(key) for key in ("step", "position", "skips"))
        stopped, validation_due = (bool(loader.value(key)) for key in ("stopped", "validation_due"))
        self.progress = Progress(
            step, Position(*position), skips, stopped, validation_due, loader.value("unfinished") or {}
        )
        self.lost = loader.decoder.lost | loader.of_callbacks.lost
        return changed

    def newly_non_finite_weights(self) -> list[str]:
        return [name for name in spoiled(self.step.program.model) if name not in self._initially_non_finite]

    def shared(self) -> dict[str, Any]:
        """The objects that a checkpoint holds anyway, and so need not hold again as a part of a callback's state."""
        model = self.step.program.model
        named = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
        inside = {f"model.{name}": part for name, part in named if name}
        held = {f"optimizer{suffix}": each for suffix, each in optimizers.by_suffix(self.step.program.optimizers)}
        return inside | {"model": model} | held | self._parts()

    def group_names(self, optimizer: Optimizer) -> list[list[str | None]]:
        names = self._names_outside | {p: name for name, p in self.step.program.model.named_parameters()}
        return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]

    def other_parameters(self, *held_by: Optimizer) -> list[Tensor]:
        """Those that the model does not hold."""
        inside = set(self.step.program.model.parameters())
        return [parameter for each in held_by for parameter in optimizers.parameters(each) if parameter not in inside]

    def named_callbacks(self) -> dict[str, Any]:
        return dict(zip(self._marks, self.callbacks, strict=False))  # a replay has none

    def held_optimizers(self, part: Any) -> HeldOptimizers:
        return HeldOptimizers(part, self.step.program.model, self.step.program.optimizers)

    def _take_callback_names(self, saved: Stored) -> None:
        """From now on each callback goes by the name that it was saved under."""
        marks = saved.get("callback_marks", dict.fromkeys(saved.nodes["parts"], ()))  # format 1 has none
        names, guessed = callback_names.match(marks, self._marks)
        self.guessed = [name for name in guessed if name in saved.nodes["parts"]]
        self.buffers = {names.get(name, name): changes for name, changes in self.buffers.items()}
        self.originals = {names.get(name, name): originals for name, originals in self.originals.items()}
        self._marks = {names[name]: own for name, own in self._marks.items()}
        self._names_outside = self._name_other_parameters()

    def _name_other_parameters(self) -> dict[Tensor, str]:
        program = self.step.program
        holders = {name: root for name, root in program.forward_objects().items() if name != "model"}
        holders |= self.named_callbacks() | {"model": program.model}
        return optimizers.names_outside(holders, self.other_parameters(*program.optimizers))

    def _parts(self) -> dict[str, Any]:
        """Everything with a state, besides the model and the optimizers."""
        found = step_objects(self.step, with_data=False) | {"strategy": self.step.strategy} | self.named_callbacks()
        for suffix, scheduler in optimizers.by_suffix(self.step.program.schedulers):
            if (inner := plateau_in(scheduler)) not in (None, scheduler):  # whose count of bad epochs timm's drops
                found[f"plateau{suffix}"] = inner
        return {
            name: part
            for name, part in found.items()
            if name.rstrip("+") not in ("model", "optimizer")
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        }

    def _model_section(self) -> dict[str, Any]:
        model = self.step.program.model
        weights, frozen = model.state_dict(), self.frozen.unchanged()
        return {
            "model": {name: value for name, value in weights.items() if name not in frozen},
            "frozen": frozen,
            "model_versions": dict(getattr(weights, "_metadata", {})),
            "pruned": structure.pruned(model),
            "model_change": structure.change(self._built_shapes, model, weights),
            # What a callback that freezes or unfreezes layers has done so far.
            "requires_grad": {
                name: parameter.requires_grad
                for name, parameter in model.named_parameters()
                if parameter.requires_grad != self.built_trainable.get(name)
            },
        }

    def _optimizer_section(self, consolidated: bool) -> dict[str, Any]:
        """The keys of each optimizer after the first have a suffix."""
        whole = consolidated or not optimizers.is_sharded(self.step.program.optimizer)
        section = {"optimizer_is_whole": whole, "as_built": self.as_built}
        for suffix, optimizer in optimizers.by_suffix(self.step.program.optimizers):
            saved = optimizer.state_dict() if whole else optimizers.groups_only(optimizer)
            own = {
                "optimizer": saved,
                "inner_optimizers": inner_optimizers.left_out(optimizer, saved),
                "optimizer_type": type(optimizer).__name__,
                "group_names": self.group_names(optimizer),
                "other_parameters": [parameter.detach() for parameter in self.other_parameters(optimizer)],
                "parameter_dtypes": optimizers.dtypes(optimizer),
            }
            section |= {key + suffix: value for key, value in own.items()}
        return section

    def _own(self, sections: Sections) -> Sections:
        """Without the model's parameters, which the strategy keeps the same on all ranks, and their averages."""
        alike = [name for name, callback in self.named_callbacks().items() if hasattr(callback, "first_rank_serves")]
        sections = {name: section for name, section in sections.items() if name not in alike}
        if "model" not in sections:
            return sections
        parameters = dict(self.step.program.model.named_parameters(remove_duplicate=False))
        rest = {name: value for name, value in sections["model"]["model"].items() if name not in parameters}
        return sections | {"model": {"model": rest, "buffers": sections["model"]["buffers"]}}


def _comparable(name: str, section: dict[str, Any]) -> Any:
    if name != "optimizer":
        return section
    suffixes = [key.removeprefix(name) for key in section if key.rstrip("+") == name]
    return [optimizers.by_name(section[name + suffix], section[f"group_names{suffix}"]) for suffix in suffixes]
