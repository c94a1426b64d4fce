"""One number for each class or layer: all of them at a glance, and by name those that matter most."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkit.report.charts import Axis, short
from trainkit.report.series import number

_MOST_NAMED, _MOST_NOTABLE, _MOST_LISTED, _MOST_COLUMNS = 16, 8, 1000, 500
_GRADIENT_NOTES = {"ok": "", "none": "no gradient"}


class Bar(NamedTuple):
    name: str
    length: float  # from 0 to 100
    text: str
    note: str = ""
    flagged: bool = False


class Bars(NamedTuple):
    total: int
    named: list[Bar]
    named_as: str = ""  # how `named` was chosen, where it is not all of them
    columns: Sequence[Bar] = ()  # the overview
    listed: Sequence[Bar] = ()
    ticks: Sequence[tuple[float, str]] = ()
    ends: Sequence[str] = ()


def class_bars(counts: Mapping[str, int]) -> Bars:
    axis, total = Axis(0, max([1, *counts.values()])), sum(counts.values()) or 1
    bars = [Bar(name, axis.place(n), f"{n:,}", _per_cent(n / total)) for name, n in counts.items()]
    if len(bars) > _MOST_NAMED:
        bars.sort(key=lambda bar: -bar.length)
    return _arrange(bars, axis, _both_ends(bars), "The commonest and the rarest")


def gradient_bars(parameters: Sequence[Mapping[str, Any]], alarmed: bool) -> Bars:
    """Each layer's norm. Sound models have zero gradients too, so only an `alarmed` stage flags any."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for parameter in parameters:
        owner, _, own = parameter["name"].rpartition(".")
        layer = owner if owner and own in ("weight", "bias") else parameter["name"]
        layers.setdefault(layer, []).append(parameter)
    norms = {name: math.hypot(*(number(p.get("norm") or 0) for p in own)) for name, own in layers.items()}
    powers = [math.log10(norm) for norm in norms.values() if 0 < norm < 1e300] or [0]
    axis = Axis(math.floor(min(powers) - 0.5), math.floor(max(powers)) + 1, log=True)
    bars = []
    for name, norm in norms.items():
        # The strongest parameter speaks for the layer: a bias before a norm layer never has a gradient.
        strongest = max(layers[name], key=lambda p: np.nan_to_num(number(p.get("norm") or 0), nan=math.inf))
        status = strongest.get("status", "ok")
        length, text = axis.place(norm) if math.isfinite(norm) else 100, short(norm, 2) if norm else ""
        flagged = alarmed and status not in ("ok", "frozen")
        bars.append(Bar(name, length, text, _GRADIENT_NOTES.get(status, status), flagged))
    if flagged_bars := [bar for bar in bars if bar.flagged]:
        return _arrange(bars, axis, flagged_bars, f"Flagged: {len(flagged_bars):,} of {len(bars):,} layers")
    ranked = sorted((bar for bar in bars if bar.length), key=lambda bar: -bar.length)
    return _arrange(bars, axis, _both_ends(ranked), "The strongest and the weakest")


def dead_bars(layers: Sequence[Mapping[str, Any]], blamed: Sequence[str]) -> Bars:
    """Some dead units are normal, so only a layer that a finding names is flagged."""
    bars = []
    for layer in layers:
        name, dead, units = layer["name"], layer["dead"], layer["units"]
        share = 100 * dead / (units or 1)
        bars.append(Bar(name, share, f"{dead:,} of {units:,}", layer.get("kind", ""), name in blamed))
    worst = sorted((bar for bar in bars if bar.length), key=lambda bar: (not bar.flagged, -bar.length))
    arranged = _arrange(bars, Axis(0, 100), worst, "The most affected" if worst else "No unit is dead.")
    return arranged._replace(ticks=[(place, f"{label}%") for place, label in arranged.ticks])


def _per_cent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _both_ends(ranked: list[Bar]) -> list[Bar]:
    half = _MOST_NOTABLE // 2
    return ranked[:half] + ranked[half:][-half:]


def _arrange(bars: list[Bar], axis: Axis, notable: list[Bar], named_as: str) -> Bars:
    if len(bars) <= _MOST_NAMED:
        return Bars(len(bars), bars)
    each = math.ceil(len(bars) / _MOST_COLUMNS)
    groups = (bars[start : start + each] for start in range(0, len(bars), each))
    columns = [max(group, key=lambda bar: (bar.flagged, bar.length)) for group in groups]
    ticks, ends = axis.ticks(4, whole=True), (bars[0].name, bars[-1].name)
    return Bars(len(bars), notable[:_MOST_NOTABLE], named_as, columns, bars[:_MOST_LISTED], ticks, ends)
