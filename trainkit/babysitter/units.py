"""Units that die during training.

A dead unit's weights get a gradient of exactly zero, which costs nothing to see. Only when many have,
an extra forward pass confirms it and finds the activation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.analysis.units import LayerUnits, UnitCounter
from trainkit.babysitter.alert import Alert
from trainkit.babysitter.curve import Curve
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_LOOKS = 3  # without any gradient, for a unit to count as dead
_MANY, _MOST, _NEARLY_ALL = 0.5, 0.75, 0.9
_FEWEST_UNITS = 4
_LARGEST_PROBED = 1 << 30  # bytes of weights, since the extra pass needs a copy to leave no trace


UNITS_DIED = Code(
    "units-died",
    severity="warning",
    stage="babysitter",
    means="many of a layer's units have died or saturated during training, and will not recover.",
    measured="as for `units-dying`, with 75% dead and the loss set back, or 90% dead and the loss stuck. It is also "
    "enough that half died between two looks after step 20, if the extra forward pass confirms it.",
    fix="lower the learning rate or warm it up, or use an activation that leaks, such as GELU.",
    limits="without the extra pass, units that a mask switches off look dead.",
)

UNITS_DYING = Code(
    "units-dying",
    severity="info",
    stage="babysitter",
    means="half of a layer's units have died, with no harm seen in the loss. It is always `info`.",
    measured="of four or more units that once had a gradient, half have had exactly none at three looks in a row. It "
    "covers `Linear`, `Conv1d` to `Conv3d`, `LayerNorm`, `GroupNorm` and `RMSNorm`. An extra forward pass confirms "
    "it, except in `watch`, on several ranks and with over 1 GiB of weights.",
    fix="none if the model learns well enough. Otherwise lower the learning rate or warm it up, or use an activation "
    "that leaks, such as GELU.",
    limits="a sparse layer has units that fire too rarely for three batches to show it.",
)


@dataclass
class DyingUnits(Alert):
    alive_at: dict[str, Tensor] = field(default_factory=dict)  # each unit's last step with a gradient, or 0
    looks: list[int] = field(default_factory=list)
    judged: list[Any] = field(default_factory=list)  # the last verdict's grounds, so that probes stay rare

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        self.looks = [*self.looks[1 - _LOOKS :], run.step]
        layer, share = "", _MANY
        for name, active in _active_units(weights).items():
            if len(self.alive_at.get(name, ())) != len(active):
                self.alive_at[name] = torch.zeros(len(active), dtype=torch.int64)
            alive_at = self.alive_at[name].numpy()
            alive_at[active] = run.step
            if (born := np.count_nonzero(alive_at)) >= _FEWEST_UNITS:
                # A wholly dead layer silences all those before it, so the last one is to blame.
                died = 1 - np.count_nonzero(alive_at >= self.looks[0]) / born
                layer, share = (name, float(died)) if died >= share else (layer, share)
        return self._judge(run, curve, layer, share) if layer else None

    def _judge(self, run: Run, curve: Curve, layer: str, share: float) -> Finding | None:
        alive_at = self.alive_at[layer].numpy()
        deaths = alive_at[(alive_at > 0) & (alive_at < self.looks[0])]
        began = int(np.sort(deaths)[len(deaths) // 2]) + 1
        # The first updates settle which units are used, and may retire many at once.
        at_once = began > 20 and np.sum(deaths == began - 1) >= _MANY * np.count_nonzero(alive_at)
        harmful = share >= (_MOST if curve.set_back else _NEARLY_ALL if curve.stuck else math.inf)
        grounds = [bool(at_once), harmful, share >= _NEARLY_ALL]
        if grounds in self.judged:
            return None
        self.judged.append(grounds)
        measured = _probe(run)
        seen = next((units for units in measured or () if _covers(units, layer, share)), None)
        if seen is None and (measured is not None or (share == 1 and not (harmful and curve.norms[-1]))):
            return None  # an idle expert, a mask, or a loss that has reached its floor
        state = "are saturated" if seen and seen.saturates else "are dead"
        return (UNITS_DIED if harmful or (at_once and seen) else UNITS_DYING).finding(
            f"{len(deaths)} of the {len(alive_at)} units of {layer} {state}: they died at about "
            f"step {began} and get no gradient, so they will not recover.{curve.jump_before(began)}",
            [layer, *(seen.where() if seen else ())],
            step=began,
            evidence={"dead_share": share, "threshold": _MANY},
            help="Lower the learning rate or warm it up, or use an activation that leaks, such as GELU.",
        )


def _active_units(weights: Sequence[Weight]) -> dict[str, np.ndarray]:
    layers: dict[str, np.ndarray] = {}
    for weight in weights:
        if weight.active is not None:
            others = layers.get(weight.layer, weight.active)
            layers[weight.layer] = others | weight.active if len(others) == len(weight.active) else others
    return layers


def _covers(units: LayerUnits, layer: str, share: float) -> bool:
    """An activation is named for its dense or convolutional layer, and `layer` may be the norm between."""
    near = units.name == layer or units.name.rpartition(".")[0] == layer.rpartition(".")[0]
    return near and units.share >= 0.8 * share


def _probe(run: Run) -> list[LayerUnits] | None:
    """The activations on this step's batch. None where an extra pass might not be harmless."""
    counter, size = UnitCounter(run.model), sum(parameter.nbytes for parameter in run.model.parameters())
    return counter.layers() if size <= _LARGEST_PROBED and run.rerun(counter) else None
