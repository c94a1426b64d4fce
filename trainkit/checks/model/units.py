"""The dead-neuron scan: compares the counts from `analysis/units.py` with what chance would give."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from trainkit.analysis import cures
from trainkit.analysis.places import lies_in
from trainkit.analysis.units import LayerUnits, UnitCounter
from trainkit.analysis.weights import looks_trained
from trainkit.data import Batch
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, Finding, check, listed
from trainkit.preflight import Lab, Note, OutOfTime, Results

WARNING_SHARE, CRITICAL_SHARE = 0.2, 0.5  # of a layer's units
_MAX_SAMPLES = 256


DEAD_UNITS = Code(
    "dead-units",
    severity="warning",
    stage="dead neurons",
    means="many rectifier units are off for every sample, so they pass on no signal and no gradient.",
    measured="dead units outnumber those that are nearly always on by over 20% of the layer (50% if the model looks "
    "trained) and by more than chance. Or over 20% lie far below the threshold, or a whole layer of eight or more is "
    "dead. It is an error if a whole layer is dead and the model does not learn.",
    fix="look for a large negative bias or inputs that are far from centred, or use `leaky_relu`.",
    limits="a sparse layer has units that fire too rarely for these samples.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "weights-unchanged"),
    cure=cures.reinitialise,
)

SATURATED_UNITS = Code(
    "saturated-units",
    severity="warning",
    stage="dead neurons",
    means="many `tanh` or `sigmoid` units get inputs so large that their slope is nearly zero.",
    measured="over 20% of a layer's units (50% if the model looks trained) are beyond ±3 for `tanh`, or ±6 for "
    "`sigmoid`, 90% of the time. A trained model's layers of under 16 units count only if it does not learn.",
    fix="scale down the layer's input or its initial weights.",
    limits="a gate may start fully open or shut on purpose.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "weights-unchanged"),
    cure=cures.reinitialise,
)


@check("dead neurons", cost=0.5)
def check_units(lab: Lab) -> Results:
    counter, samples = UnitCounter(lab.model), 0
    lab.reset()
    # Ahead of a rectifier, dropout would leave no unit always on to weigh the dead against.
    for layer in (module for module in lab.model.modules() if isinstance(module, _DropoutNd)):
        layer.eval()
    with suppress(OutOfTime):
        for batch in map(Batch.copy, lab.probe_batches):
            size = lab.sampler.size(batch)
            with lab.budget.spend(f"forward{lab.prefix}", size, essential=not samples):
                lab.lead_up([batch])
                with counter:
                    lab.step.forward(batch)
            if (samples := samples + size) >= _MAX_SAMPLES:
                break
    # Another phase's layers are judged there, on all the input that they get.
    foreign = lab.paths(lab.foreign)
    layers = [layer for layer in counter.layers() if not lies_in(layer.name, foreign)]
    rows = [{"name": layer.name, "kind": layer.kind, "units": layer.units, "dead": layer.dead} for layer in layers]
    dead, units = sum(layer.dead for layer in layers), sum(layer.units for layer in layers)
    summary = f"{dead} of {units} units idle on {samples} samples" if layers else "no activation that can die"
    yield Note(summary, {"layers": rows})
    yield from judge_units(layers, lab.model, lab.learns)


def judge_units(layers: Sequence[LayerUnits], model: nn.Module, learns: bool | None = None) -> list[Finding]:
    """`learns` is the overfit sweep's verdict, if there is one."""
    trained = bool(looks_trained(model.modules()))
    found = []
    if dead := [layer for layer in layers if not layer.saturates and _is_dying(layer, trained, learns)]:
        found.append(
            _finding(
                DEAD_UNITS,
                dead,
                "dead: their input is negative for every sample, so they pass on no signal and no gradient",
                severity="error" if learns is False and any(layer.share == 1 for layer in dead) else "warning",
                help="Look for a large negative bias or inputs that are far from centred, or use leaky_relu.",
            )
        )
    if saturated := [layer for layer in layers if layer.saturates and _is_saturated(layer, trained, learns)]:
        found.append(
            _finding(
                SATURATED_UNITS,
                saturated,
                "saturated: their input is so large that their slope is nearly zero",
                help="Scale down the layer's input or its initial weights.",
            )
        )
    return found


def _is_dying(layer: LayerUnits, trained: bool, learns: bool | None) -> bool:
    """A random layer whose input barely varies has up to half of its units off, and as many always on.

    So the dead must clearly outnumber the always-on, or lie far below the threshold. A trained layer may
    be sparse, so there it takes more of them, and enough samples for rare units to fire.
    """
    if layer.share == 1 and (learns is False or layer.units >= 8):
        return layer.observations > 1 or learns is False or layer.units >= 16
    if layer.buried >= 3 and layer.buried > WARNING_SHARE * layer.units and layer.buried > 2 * layer.always_on:
        return True
    excess = layer.dead - layer.always_on
    if trained and (excess <= CRITICAL_SHARE * layer.units or layer.observations < 64):
        return False
    # By chance alone, the excess has a standard deviation of about sqrt(dead + always on).
    return excess > WARNING_SHARE * layer.units and excess > 3.5 * math.sqrt(layer.dead + layer.always_on)


def _is_saturated(layer: LayerUnits, trained: bool, learns: bool | None) -> bool:
    if trained and learns is not False and layer.units < 16:  # a trained gate or output is meant to be decisive
        return False
    limit = CRITICAL_SHARE if trained else WARNING_SHARE
    return layer.share > limit and (layer.observations >= 16 or layer.share == 1)


def _finding(code: Code, layers: Sequence[LayerUnits], problem: str, **fields: Any) -> Finding:
    worst = max(layers, key=lambda layer: layer.share)
    others = dict.fromkeys(layer.name for layer in layers if layer.name != worst.name)
    likewise = f"; likewise after {listed(others)}" if others else ""
    return code.finding(
        f"{worst.dead} of the {worst.units} {worst.kind} units after {worst.name or 'the model'} are "
        f"{problem}{likewise}.",
        [part for layer in layers for part in layer.where()],
        evidence={
            "share": worst.share,
            "limit": f"{CRITICAL_SHARE} (critical)" if worst.share > CRITICAL_SHARE else WARNING_SHARE,
            "values seen for each unit": worst.observations,
        },
        **fields,
    )
