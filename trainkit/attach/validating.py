"""Validation that runs in train mode. Teachers, Monte Carlo dropout and BatchNorm's recalibration look much like it."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from trainkit.analysis.modes import affected_by_mode
from trainkit.analysis.places import Place
from trainkit.attach.epochs import Epochs, Reading
from trainkit.attach.stack import Stack
from trainkit.data import fingerprint, tensors_in
from trainkit.findings import Code, Finding, listed

_COMPARED_CALLS = 4
_SPLIT, _THING = "val|valid|validation|test", "x|data|inputs?|images|features|batch|loss|preds?|logits|out|outputs?|acc"
_VARIABLE = re.compile(rf"\b(({_SPLIT})_?({_THING})|({_THING})_?({_SPLIT}))\b", re.I)
_FUNCTION = re.compile(r"(\w*_)?(eval|evaluate|evaluation|validate|validation)(_\w*)?|val|valid|test|estimate_loss")


VALIDATION_IN_TRAIN_MODE = Code(
    "validation-in-train-mode",
    severity="warning",
    stage="watch",
    means="validation runs with dropout on, and BatchNorm learns from the validation data.",
    measured="between two updates, a model with dropout or running statistics is called in train mode, with no "
    "backward pass, on two batches or more of a DataLoader whose samples it does not train on. With no DataLoader, it "
    "is called under `no_grad` from a function or on a variable that is named for validation. An input that comes "
    "twice, as in Monte Carlo dropout, is left alone, and so is a loop that has once validated in eval mode.",
    fix="call `model.eval()` before validation, and `model.train()` after it.",
    limits="some image-to-image GANs are evaluated in train mode on purpose. `watch` leaves out a compiled model.",
    about_learning=False,
)


@dataclass
class _Suspect:
    """A model's calls in train mode, on one loader's batches or from one line, between two updates."""

    place: Place
    layers: list[str]
    reading: Reading | None
    is_named: bool
    inputs: list[int] = field(default_factory=list)  # the first few, as checksums
    repeats: bool = False


class Validating:
    """It listens from each update until training's next forward pass, and not at all once it has decided."""

    def __init__(self, models: Sequence[nn.Module], epochs: Epochs, stack: Stack, safely: Callable[..., None]) -> None:
        self.is_decided = False
        self._models, self._epochs, self._stack = models, epochs, stack
        self._hook = lambda module, inputs: None if torch.compiler.is_compiling() else safely(self._see, module, inputs)
        self._handle: Any = None
        self._layers: dict[nn.Module, list[str]] = {}
        self._suspects: dict[Hashable, _Suspect] = {}  # since the last update
        self._earlier: dict[Hashable, _Suspect] = {}  # and before it

    @property
    def matters(self) -> bool:
        """Whether the mode makes a difference to some model."""
        return any(map(self._layers_of, self._models))

    def listen(self) -> None:
        # A hook on the model itself would be copied and saved with it.
        if self._handle is None and not self.is_decided:
            self.is_decided = not self.matters
            self._handle = None if self.is_decided else register_module_forward_pre_hook(self._hook)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def on_update(self, step: int) -> Iterator[Finding]:
        """The verdict waits for one more update: a loader that is read for each, as for a teacher, is training's."""
        earlier, self._earlier, self._suspects = self._earlier, self._suspects, {}
        for key, suspect in earlier.items():
            if suspect.is_named or key not in self._earlier:
                yield from self._judge(suspect, step - 2)
            else:
                self._earlier[key].repeats = True

    def on_end(self, step: int) -> Iterator[Finding]:
        for key, suspect in self._suspects.items():
            if suspect.is_named or (key not in self._earlier and step > 1):
                yield from self._judge(suspect, step)
        for key, suspect in self._earlier.items():
            if suspect.is_named or (key not in self._suspects and step > 2):
                yield from self._judge(suspect, step - 1)

    def _layers_of(self, model: nn.Module) -> list[str]:
        if model not in self._layers:
            self._layers[model] = affected_by_mode(model)
        return self._layers[model]

    def _see(self, module: nn.Module, inputs: Any) -> None:
        reading = self._epochs.latest
        is_held_out = reading is not None and self._epochs.is_held_out(reading)
        if torch.is_grad_enabled() and not is_held_out:
            if next(module.parameters(), None) is not None:  # a metric's loss module does not mean training
                self.stop()
            return
        if not any(module in _cores(model) for model in self._models) or not self._layers_of(module):
            return
        is_named = self._is_named()
        if not is_held_out and (not is_named or (reading is not None and module.training)):
            return
        if not module.training:
            if is_named or (reading and reading.is_under_way):
                self.is_decided = True
                self.stop()
        elif is_named or not torch.is_grad_enabled():
            self._note(module, inputs, reading, is_named)

    def _note(self, model: nn.Module, inputs: Any, reading: Reading | None, is_named: bool) -> None:
        place = self._stack.place()
        key = model, reading.samples if reading else place
        if key not in self._suspects:
            layers = {name: layer for name, layer in model.named_modules() if name in self._layers[model]}
            # With no momentum, as update_bn sets it, the statistics are being measured anew.
            if any(isinstance(layer, _BatchNorm) and layer.momentum is None for layer in layers.values()):
                return
            active = [name for name, layer in layers.items() if layer.training]
            self._suspects[key] = _Suspect(place, active, reading, is_named)
        suspect = self._suspects[key]
        suspect.repeats |= reading is not suspect.reading
        if len(suspect.inputs) < _COMPARED_CALLS and (tensors := tensors_in(inputs)):
            checksum = hash(tuple(map(fingerprint, tensors)))
            suspect.repeats |= checksum in suspect.inputs
            suspect.inputs.append(checksum)

    def _is_named(self) -> bool:
        frames = self._stack.users_frames()[:2]
        by_function = any(_FUNCTION.fullmatch(f.f_code.co_name) and f.f_code.co_name[:5] != "test_" for f in frames)
        return by_function or bool(_VARIABLE.search(self._stack.place().source))

    def _judge(self, suspect: _Suspect, step: int) -> Iterator[Finding]:
        reading = suspect.reading
        if suspect.repeats or not suspect.layers or self.is_decided:
            return
        if reading is not None and not (reading.is_under_way and self._epochs.is_held_out(reading)):
            return
        self.is_decided = True
        yield VALIDATION_IN_TRAIN_MODE.finding(
            f"After step {step} the model is validated in train mode, with no model.eval(), so dropout and batch "
            f"statistics stay on in {listed(suspect.layers)}.",
            [*suspect.layers, *suspect.place.where()],
            step=step,
            help="Call model.eval() before validation, and model.train() after it.",
        )


def _cores(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and the one that it wraps: training may call a wrapper that adds the loss, and validation not."""
    yield model
    weighted = list(islice((part for part in model.children() if next(part.parameters(), None) is not None), 2))
    if len(weighted) == 1 and next(model.parameters(recurse=False), None) is None:
        yield from _cores(weighted[0])
