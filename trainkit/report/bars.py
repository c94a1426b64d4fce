"""Bar charts of one number for each class or layer. With many bars, only the most notable are named."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkit.report.charts import Axis, short
from trainkit.report.series import number

_MAX_NAMED, _MAX_NOTABLE, _MAX_LISTED, _MAX_COLUMNS = 16, 8, 1000, 500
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
    columns: Sequence[Bar] = ()  # the overview, in which one column may stand for several bars
    listed: Sequence[Bar] = ()  # the full list, which the page folds away
    ticks: Sequence[tuple[float, str]] = ()
    ends: Sequence[str] = ()  # the names of the first and the last bar


def class_bars(counts: Mapping[str, int]) -> Bars:
    axis, total = Axis(0, max([1, *counts.values()])), sum(counts.values()) or 1
    bars = [Bar(name, axis.place(n), f"{n:,}", _per_cent(n / total)) for name, n in counts.items()]
    if len(bars) > _MAX_NAMED:
        bars.sort(key=lambda bar: -bar.length)
    return _arrange(bars, axis, _both_ends(bars), "The commonest and the rarest")


def gradient_bars(parameters: Sequence[Mapping[str, Any]], has_warning: bool) -> Bars:
    """Each layer's norm. Healthy models have zero gradients too, so layers are flagged only if the stage warned."""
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
        # The status is that of the strongest parameter, since a bias before a norm layer never has a gradient.
        strongest = max(layers[name], key=lambda p: np.nan_to_num(number(p.get("norm") or 0), nan=math.inf))
        status = strongest.get("status", "ok")
        length = axis.place(norm) if math.isfinite(norm) else 100
        text = short(norm, 2) if norm else ""
        flagged = has_warning and status not in ("ok", "frozen")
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
    half = _MAX_NOTABLE // 2
    return ranked[:half] + ranked[half:][-half:]


def _arrange(bars: list[Bar], axis: Axis, notable: list[Bar], named_as: str) -> Bars:
    if len(bars) <= _MAX_NAMED:
        return Bars(len(bars), bars)
    per_column = math.ceil(len(bars) / _MAX_COLUMNS)
    groups = (bars[start : start + per_column] for start in range(0, len(bars), per_column))
    columns = [max(group, key=lambda bar: (bar.flagged, bar.length)) for group in groups]
    ticks, ends = axis.ticks(4, whole=True), (bars[0].name, bars[-1].name)
    return Bars(len(bars), notable[:_MAX_NOTABLE], named_as, columns, bars[:_MAX_LISTED], ticks, ends)
