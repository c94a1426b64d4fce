"""The dead-neuron scan: judges the counts from `units.py` against what chance gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from trainkit.analysis.units import LayerUnits, UnitCounter
from trainkit.analysis.weights import looks_trained
from trainkit.data import Batch
from trainkit.findings import Finding
from trainkit.findings.wording import listed
from trainkit.preflight.budget import OutOfTime
from trainkit.preflight.lab import Lab, Note, Results

WARNING_SHARE, CRITICAL_SHARE = 0.2, 0.5
_ENOUGH = 256  # samples


def check_units(lab: Lab) -> Results:
    counter, samples = UnitCounter(lab.model), 0
    lab.reset()
    with suppress(OutOfTime):
        for batch in map(Batch.copy, lab.probes):
            size = lab.sampler.size(batch)
            with lab.budget.spend("forward", size, essential=not samples), counter:
                lab.step.forward(batch)
            if (samples := samples + size) >= _ENOUGH:
                break
    layers = counter.layers()
    rows = [{"name": layer.name, "kind": layer.kind, "units": layer.units, "dead": layer.dead} for layer in layers]
    dead, units = sum(layer.dead for layer in layers), sum(layer.units for layer in layers)
    summary = f"{dead} of {units} units idle on {samples} samples" if layers else "no activation that can die"
    yield Note(summary, {"layers": rows})
    yield from judge_units(layers, lab.model, lab.stage, lab.learns)


def judge_units(
    layers: Sequence[LayerUnits], model: nn.Module, stage: str, learns: bool | None = None
) -> list[Finding]:
    """`learns` is the overfit sweep's verdict, if there is one."""
    trained = bool(looks_trained(model.modules()))
    found = []
    if dead := [layer for layer in layers if not layer.saturates and _is_dying(layer, trained, learns)]:
        worst = max(dead, key=lambda layer: layer.share)
        found.append(
            Finding(
                "dead-units", "error" if worst.share == 1 and learns is False else "warning", stage,
                f"{worst.dead} of the {worst.units} {worst.kind} units after {worst.name or 'the model'} are dead: "
                f"their input is negative for every sample, so they pass on no signal and no gradient"
                f"{_others(dead, worst)}.",
                _where(dead), evidence=_evidence(worst),
                help="Look for a large negative bias or inputs that are far from centred, or use leaky_relu.",
            )
        )  # fmt: skip
    limit = CRITICAL_SHARE if trained else WARNING_SHARE
    # The gates and the outputs of a trained model are meant to be decisive.
    if flat := [
        u
        for u in layers
        if u.saturates
        and u.share > limit
        and (u.observations >= 16 or u.share == 1)
        and not (trained and learns is not False and u.units < 16)
    ]:
        worst = max(flat, key=lambda layer: layer.share)
        found.append(
            Finding(
                "saturated-units", "warning", stage,
                f"{worst.dead} of the {worst.units} {worst.kind} units after {worst.name or 'the model'} are "
                f"saturated: their input is so large that their slope is nearly zero{_others(flat, worst)}.",
                _where(flat), evidence=_evidence(worst), help="Scale down the layer's input or its initial weights.",
            )
        )  # fmt: skip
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
    return excess > WARNING_SHARE * layer.units and excess > 3.5 * math.sqrt(layer.dead + layer.always_on)


def _others(layers: Sequence[LayerUnits], worst: LayerUnits) -> str:
    others = [layer.name for layer in layers if layer.name != worst.name]
    return f"; likewise after {listed(dict.fromkeys(others))}" if others else ""


def _where(layers: Sequence[LayerUnits]) -> list[str]:
    return list(dict.fromkeys(part for layer in layers for part in layer.where()))


def _evidence(layer: LayerUnits) -> dict[str, object]:
    critical = layer.share > CRITICAL_SHARE
    return {
        "share": layer.share,
        "limit": f"{CRITICAL_SHARE} (critical)" if critical else WARNING_SHARE,
        "values seen for each unit": layer.observations,
    }
