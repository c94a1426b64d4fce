"""One number for each class or layer: all of them at a glance, and by name those that matter most."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainkit.report.charts import Axis, short
from trainkit.report.series import number

_MOST_NAMED, _MOST_NOTABLE, _MOST_LISTED, _MOST_COLUMNS = 16, 8, 1000, 500
_HEALTHY = ("ok", "frozen")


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


def class_bars(counts: Mapping[str, int]) -> Bars:
    axis, total = Axis(0, max([1, *counts.values()])), sum(counts.values()) or 1
    bars = [Bar(name, axis.place(n), f"{n:,}", f"{n / total:.1%}") for name, n in counts.items()]
    if len(bars) > _MOST_NAMED:
        bars.sort(key=lambda bar: -bar.length)
    half = _MOST_NOTABLE // 2
    return _arrange(bars, axis, bars[:half] + bars[-half:], "The commonest and the rarest")


def gradient_bars(parameters: Sequence[Mapping[str, Any]]) -> Bars:
    """The norm over each layer's own parameters, on a logarithmic axis."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for parameter in parameters:
        name = parameter["name"]
        owner, _, own = name.rpartition(".")
        layers.setdefault(owner if owner and own in ("weight", "bias") else name, []).append(parameter)
    norms = {
        name: math.hypot(*(number(parameter.get("norm") or 0) for parameter in members))
        for name, members in layers.items()
    }
    powers = [math.log10(norm) for norm in norms.values() if 0 < norm < 1e300] or [0]
    axis = Axis(math.floor(min(powers) - 0.5), math.ceil(max(powers) + 1e-9), log=True)
    bars = []
    for name, norm in norms.items():
        statuses = [parameter.get("status", "ok") for parameter in layers[name]]
        note = ", ".join(dict.fromkeys(status for status in statuses if status != "ok"))
        flagged = any(status not in _HEALTHY for status in statuses)
        has_gradient = any(parameter.get("norm") is not None for parameter in layers[name])
        length = axis.place(norm) if math.isfinite(norm) else 100
        bars.append(Bar(name, length, short(norm, 2) if has_gradient else "", note, flagged))
    if flagged_bars := [bar for bar in bars if bar.flagged]:
        return _arrange(bars, axis, flagged_bars, f"Flagged: {len(flagged_bars):,} of {len(bars):,} layers")
    ranked, half = (
        sorted((bar for bar in bars if bar.length), key=lambda bar: -bar.length),
        _MOST_NOTABLE // 2,
    )
    return _arrange(bars, axis, ranked[:half] + ranked[half:][-half:], "The strongest and the weakest")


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


def _arrange(bars: list[Bar], axis: Axis, notable: list[Bar], named_as: str) -> Bars:
    if len(bars) <= _MOST_NAMED:
        return Bars(len(bars), bars)
    each = math.ceil(len(bars) / _MOST_COLUMNS)
    groups = (bars[start : start + each] for start in range(0, len(bars), each))
    columns = [max(group, key=lambda bar: (bar.flagged, bar.length)) for group in groups]
    return Bars(
        len(bars), notable[:_MOST_NOTABLE], named_as, columns, bars[:_MOST_LISTED], axis.ticks(4, True)
    )
