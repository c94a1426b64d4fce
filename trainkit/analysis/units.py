"""Counts the dead and the saturated units of each layer, whether its activation is a module or a function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.analysis.graph import Op
from trainkit.analysis.operations import CONVOLUTIONS, DROPOUTS, MOVES, TRANSPOSES
from trainkit.analysis.places import Place
from trainkit.analysis.recorder import Recorder

# At or below this input, a rectifier's output and slope are zero, or as good as zero.
_OFF_BELOW = {"relu": 0.0, "relu6": 0.0, "hardswish": -3.0, "gelu": -5.0, "silu": -12.0, "mish": -12.0}
# Beyond this input, the slope is under 1% of its peak.
_FLAT_BEYOND = {"tanh": 3.0, "sigmoid": 6.0}
_NEARLY_ALWAYS = 0.9
_PRODUCTS = {"matmul", "mm", "addmm"}
# After these operations, each unit can still be traced to its layer.
_KEEP_UNITS = {"add", "mul", "div", "pow", "cat", "chunk", "split", "pad", "interpolate", "leaky_relu", "elu"}
_KEEP_UNITS |= MOVES | DROPOUTS | _OFF_BELOW.keys() | _FLAT_BEYOND.keys()


@dataclass(frozen=True)
class LayerUnits:
    """One activation. A unit is a feature of a dense layer or a channel of a convolution."""

    name: str  # the layer whose outputs these are
    kind: str  # the activation, such as "relu" or "tanh"
    units: int
    dead: int  # rectifiers that never fired, or sigmoid and tanh units that were nearly always saturated
    always_on: int  # rectifiers that nearly always fired: chance makes about as many of these as dead ones
    buried: int  # dead ones that stay twice as far below the threshold as any unit gets above it
    observations: int  # values seen for each unit
    place: Place  # where the activation runs

    @property
    def share(self) -> float:
        return self.dead / self.units

    @property
    def saturates(self) -> bool:
        return self.kind in _FLAT_BEYOND

    def where(self) -> list[str]:
        return [part for part in dict.fromkeys([self.name, *self.place.where()]) if part]


class _UnitAxis(NamedTuple):
    """Where a tensor keeps the units of the layer that it came from."""

    layer: str
    axis: int
    curved: bool = False  # multiplied by itself, as inside a GELU that is written out with tanh


@dataclass
class _Tally:
    highest: Tensor
    hits: Tensor  # how often each unit fired, or was saturated
    observations: int


class UnitCounter(Recorder):
    """Counts over all the forward passes that it records."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._units: dict[Op, _UnitAxis] = {}
        self._tallies: dict[tuple[str, str, int, Place], _Tally] = {}

    def layers(self) -> list[LayerUnits]:
        """In the order in which they first ran."""
        found = []
        for (layer, kind, units, place), tally in self._tallies.items():
            nearly_always = int((tally.hits >= _NEARLY_ALWAYS * tally.observations).sum())
            if kind in _FLAT_BEYOND:
                counts = nearly_always, 0, 0  # dead, always on, buried
            else:
                margin = tally.highest - _OFF_BELOW[kind]
                counts = int((margin <= 0).sum()), nearly_always, int((margin < -2 * margin.max().clamp(min=0)).sum())
            found.append(LayerUnits(layer, kind, units, *counts, tally.observations, place))
        return found

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Counts before the activation runs, since it may overwrite its input."""
        if (kind := _kind(op)) in _OFF_BELOW | _FLAT_BEYOND and args and op.inputs[0] in self._units:
            self._count(kind, op, args[0])

    def after(self, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not outputs[0].is_nested and (units := self._follow(op, inputs, outputs[0])):
            self._units[op] = units

    def _follow(self, op: Op, inputs: list[Tensor], output: Tensor) -> _UnitAxis | None:
        name = _kind(op)
        weighted = name in _PRODUCTS and isinstance(op.inputs[-1].origin().leaf, nn.Parameter)
        if name == "linear" or weighted or name in CONVOLUTIONS:
            layer = op.place.module
            axis = 1 - inputs[1].ndim if name in CONVOLUTIONS and len(inputs) > 1 else -1
            return None if layer is None or output.ndim < -axis else _UnitAxis(layer, axis)
        tracked = [
            (tensor, self._units[maker])
            for tensor, maker in zip(inputs, op.inputs, strict=False)
            if maker in self._units
        ]
        if name in _PRODUCTS:  # a graph convolution mixes rows, and keeps the units
            tracked = tracked[:1] if len(tracked) == 1 and tracked[0][0] is inputs[-1] else []
        elif name not in _KEEP_UNITS and not name.endswith("_norm") and "pool" not in name:
            return None
        if not tracked or output.layout != torch.strided:
            return None
        source, units = tracked[0]
        size = source.shape[units.axis]
        if name in TRANSPOSES:
            steps = list(zip(output.shape, output.stride(), strict=True))
            return units._replace(axis=steps.index((size, source.stride(units.axis))) - output.ndim)
        if output.ndim != source.ndim:
            axis = -1 if units.axis == -1 else 1 - output.ndim
            return units._replace(axis=axis) if output.ndim > 1 and output.shape[axis] == size else None
        curved = name == "pow" or (name == "mul" and len(tracked) > 1)
        return units._replace(curved=curved or any(other.curved for _, other in tracked))

    def _count(self, kind: str, op: Op, tensor: Tensor) -> None:
        units, place = self._units[op.inputs[0]], op.place
        if place.module is None or not tensor.numel() or (units.curved and kind in _FLAT_BEYOND):
            return
        values = tensor.detach().movedim(units.axis, -1)
        values = values.reshape(-1, values.shape[-1])
        hits = values.abs() > _FLAT_BEYOND[kind] if kind in _FLAT_BEYOND else values > _OFF_BELOW[kind]
        highest = values.amax(0).float().nan_to_num(math.inf)
        key = units.layer, kind, len(highest), place
        tally = self._tallies.setdefault(key, _Tally(highest, torch.zeros_like(highest), 0))
        tally.highest, tally.hits = tally.highest.maximum(highest), tally.hits + hits.sum(0)
        tally.observations += len(values)


def _kind(op: Op) -> str:
    return "relu6" if op.name == "hardtanh" and op.settings.get("min_val") == 0 else op.name  # as nn.ReLU6 is written
