"""Records one forward pass for a diagram, and keeps the operations that are worth drawing."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainkit.analysis.graph import ModuleCall, Op, shape_of
from trainkit.analysis.recorder import ModuleRecorder
from trainkit.data import batches
from trainkit.tools import probe


def record(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[ModuleCall | Op]:
    """The inputs, what the model ran, and the outputs."""
    inputs: dict[str, torch.Tensor] = {}
    for variable, value in _by_name(model, args, kwargs).items():
        inputs |= batches.tensors(value, variable)
    with ModuleRecorder(model, inputs) as recorder:
        output = model(*args, **kwargs)
    everything = recorder.running[0]
    for name, tensor in batches.tensors(output, "output").items():
        everything.items.append(Op("output", inputs=[recorder.maker(tensor)], shapes=[shape_of(tensor)], label=name))
    _prune(everything, set())
    return everything.items


def stays_whole(call: ModuleCall) -> bool:
    """A layer stays in one piece, unless it is the whole model and the user's own."""
    builtin = type(call.module).__module__.startswith("torch.")
    return probe.is_layer(call.module) and (builtin or call.path != "")


def _prune(call: ModuleCall, needed: set[Op]) -> None:
    """Drops constants, and operations that feed nothing, such as assertions. An idle layer is news, and stays."""
    kept: list[ModuleCall | Op] = []
    for item in reversed(call.items):
        if isinstance(item, ModuleCall):
            _prune(item, needed)
            kept += [item] if item.items else []
        elif item in needed or item.label or (stays_whole(call) and item.shapes and _is_variable(item)):
            # A parameter is drawn at each use, so that tied layers stay apart.
            item.inputs = [replace(op) if op.name == "source" else op for op in item.inputs if _is_variable(op)]
            needed.update(item.inputs)
            kept += [item, *(op for op in reversed(item.inputs) if op.name == "source")]
    call.items = kept[::-1]


def _is_variable(op: Op) -> bool:
    return bool(op.label) if op.name == "source" else bool(op.fields) or op.learned


def _by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(model.forward).bind(*args).arguments) if args else kwargs
    except (TypeError, ValueError):
        return {"input": args[0] if len(args) == 1 else args}
