"""`summary`: what a model is made of."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis.graph import Shape
from trainkit.analysis.memory import format_bytes
from trainkit.analysis.recorder import ModuleRecorder
from trainkit.analysis.sandbox import sandbox
from trainkit.checks.model.weights import check_devices, check_trainable, devices
from trainkit.findings import counted
from trainkit.tools import probe
from trainkit.tools.repeats import runs
from trainkit.tools.result import MAX_ROWS, Part, Table, Verdict, shapes_text


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    parameters: int  # a shared one counts only under the first layer that holds it
    trainable: int
    output_shapes: list[Shape]  # of its first call; empty if it did not run
    calls: int
    tied_to: str | None
    lazy: bool  # it has weights whose size is not known yet

    def _cells(self) -> list[str]:
        frozen = "frozen" if not self.trainable else "partly frozen"
        notes = {
            frozen: self.trainable < self.parameters,
            f"tied to {self.tied_to}": self.tied_to is not None,
            f"{self.calls} calls": self.calls > 1,
            "lazy": self.lazy,
        }
        note = ", ".join(text for text, applies in notes.items() if applies)
        count = f"{self.parameters:,}" if self.parameters else ""
        return [self.name or "(model)", self.kind, shapes_text(self.output_shapes), count, note]


@dataclass(frozen=True, repr=False)
class Summary(Verdict):
    model: str
    layers: list[Layer]
    total_parameters: int
    trainable_parameters: int
    frozen_parameters: int
    parameter_bytes: int
    buffer_bytes: int
    devices: list[str]
    dtypes: list[str]
    output_shapes: list[Shape]

    def _headline(self) -> str:
        return f"{self.model}, {counted(self.total_parameters, 'parameter')}: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        output = "output" if any(layer.calls for layer in self.layers) else ""
        rows = [layer._cells() for layer in self.layers]
        shown = rows if len(rows) <= MAX_ROWS else list(self._folded(rows))
        yield Table(["layer", "type", output, ">parameters", ""], shown)
        weights, buffers = format_bytes(self.parameter_bytes), format_bytes(self.buffer_bytes)
        lines = [
            f"{self.trainable_parameters:,} trainable, {self.frozen_parameters:,} frozen",
            f"{weights} of parameters, {buffers} of buffers",
            f"{', '.join(self.dtypes)} on {', '.join(self.devices)}" if self.dtypes else "",
            f"returns {shapes_text(self.output_shapes)}" if self.output_shapes else "",
        ]
        if any(layer.lazy for layer in self.layers):
            lines.append("Lazy layers have no size yet; pass sample_input to count them.")
        yield "\n".join(filter(None, lines))

    def _folded(self, rows: list[list[str]]) -> Iterator[list[str]]:
        # In a deep model, rows that differ only in the numbers in their names are shown once.
        for run in runs([(re.sub(r"\d+", "", name), *rest) for name, *rest in rows]):
            yield from rows[run.start : run.repeat]
            if run.copies:
                count = sum(layer.parameters for layer in self.layers[run.repeat : run.stop])
                note = f"the {counted(run.repeat - run.start, 'row')} above, {counted(run.copies, 'more time')}"
                yield [f"… {rows[run.stop - 1][0]}", "", "", f"{count:,}", note]


def summary(model: nn.Module, sample_input: Any = None) -> Summary:
    """Parameters per layer and in all. With `sample_input`, a pass in eval mode adds the output shapes."""
    model = probe.unwrapped(model)
    if sample_input is None:
        return _summarise(model, {})
    with sandbox({"model": model}), torch.no_grad():
        args, kwargs = probe.arguments(model, sample_input)
        # A model on mixed devices raises, and the finding about that says more than the error.
        explained = [RuntimeError] if any(check_devices(model)) else []
        with ModuleRecorder(model) as recorder, suppress(*explained):
            model.eval()(*args, **kwargs)
        outputs: dict[nn.Module, list[list[Shape]]] = {}
        for call in recorder.calls:
            outputs.setdefault(call.module, []).append(call.shapes)
        return _summarise(model, outputs)  # inside the sandbox, where lazy layers still have their weights


def _summarise(model: nn.Module, outputs: dict[nn.Module, list[list[Shape]]]) -> Summary:
    owners: dict[Tensor, str] = {}
    layers = []
    for path, module, own in probe.layers_of(model):
        owners |= dict.fromkeys(own, path)
        held = list(module.parameters(recurse=probe.is_layer(module)))
        calls = outputs.get(module, [])
        layers.append(
            Layer(
                name=path,
                kind=type(module).__name__,
                parameters=probe.count(own),
                trainable=probe.count(p for p in own if p.requires_grad),
                output_shapes=calls[0] if calls else [],
                calls=len(calls),
                tied_to=next((owners[p] or "(model)" for p in held if owners[p] != path), None),
                lazy=any(map(is_lazy, held)),
            )
        )
    total, trainable = sum(layer.parameters for layer in layers), sum(layer.trainable for layer in layers)
    return Summary(
        model=type(model).__name__,
        layers=layers,
        total_parameters=total,
        trainable_parameters=trainable,
        frozen_parameters=total - trainable,
        parameter_bytes=probe.bytes_of(model.parameters()),
        buffer_bytes=probe.bytes_of(model.buffers()),
        devices=sorted(devices(model)),
        dtypes=sorted({str(p.dtype).removeprefix("torch.") for p in model.parameters()}),
        output_shapes=outputs[model][-1] if model in outputs else [],
        findings=[*check_trainable(model), *check_devices(model)],
    )
