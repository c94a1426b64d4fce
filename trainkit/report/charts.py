"""The geometry of the page's charts. SVG draws the lines and HTML sets the text, so both fit any width."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from trainkit.report.series import Points, Series, wants_log

_TREND_POINTS, _MAX_DECADES, _PIXELS_PER_DOT = 150, 16, 20
_VALIDATION_STYLES = ("val", "val-1", "val-2", "val-3")


@dataclass(frozen=True)
class Axis:
    """`low` and `high` are exponents of ten on a logarithmic axis."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, values: Any, from_zero: bool = False) -> Self:
        if not len(values):
            return cls(0, 1)
        if from_zero:
            values = np.append(values, 0)
        elif wants_log(values):
            high = math.log10(values.max())
            low = max(math.log10(values[values > 0].min()), high - _MAX_DECADES)
            return cls(low - (high - low) / 20, high + (high - low) / 20, log=True)
        low, high = float(values.min()), float(values.max())
        if high - low <= max(abs(high) * 1e-9, 1e-300):  # constant, but for rounding
            return cls(min(0, 2 * high), max(0, 2 * high)) if abs(high) > 1e-290 else cls(0, 1)
        margin = (high - low) / 20
        return cls(0 if 0 <= low < high / 3 else low - margin, high + margin)  # from zero, if that is near

    def place(self, value: Any) -> Any:
        """From 0 to 100. What lies off the axis, as zero does on a logarithmic one, goes to its end."""
        value = np.log10(np.maximum(value, 1e-320)) if self.log else value
        return np.clip((value - self.low) / (self.high - self.low), 0, 1) * 100

    def ticks(self, most: int = 5, whole: bool = False) -> list[tuple[float, str]]:
        """The places and labels of round values."""
        rough = max((self.high - self.low) / most, 1 if whole or self.log else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        if self.log:
            factors = (1, 3) if self.high - self.low < 2.5 else (1,)  # few decades get ticks at 3, 30 and so on too
            values = [f * 10.0**power for power in (values[0] - step, *values) for f in factors]
            values = [value for value in values if value and self.low <= math.log10(value) <= self.high]
        return [(float(self.place(value)), short(value, 10)) for value in values]


class Line(NamedTuple):
    name: str
    last: float
    path: str
    spread: str  # under a `path` that is a mean: every step, or each bucket's extremes
    dots: str
    style: str  # its class in the page's CSS


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    gaps: list[float]  # places where a value is not finite
    non_finite: int

    def places(self, steps: Iterable[int]) -> dict[float, int]:
        """The steps that are on the chart, by place. Where several would hide each other, the last stays."""
        # Places are rounded to half a per cent of the width.
        return {round(200 * step / self.x.high) / 2: step for step in steps if step <= self.x.high}


def line_chart(
    title: str, curves: Mapping[str, Series], last_step: float, width: int, from_zero: bool = False
) -> Chart:
    """`width` is roughly the chart's width in pixels."""
    x = Axis(0, max(last_step, 1))
    y = Axis.around(np.concatenate([series.points[:, 1] for series in curves.values()]), from_zero)
    lines, styles = [], itertools.cycle(_VALIDATION_STYLES)
    for name, series in curves.items():
        style = next(styles) if name.startswith("val/") else ""
        drawn = Series(3 * width)
        drawn.add(*series.points.T)
        path = _path(drawn.points, x, y)
        if series.count > 2 * _TREND_POINTS and len(series.points):
            trend = _path(series.trend(min(_TREND_POINTS, series.count // 8)), x, y)
            lines.append(Line(name, series.last, trend, path, "", style))
        else:
            sparse = len(series.points) * _PIXELS_PER_DOT <= width
            dots = _path(series.points, x, y, "M{:.0f} {:.0f}h0") if sparse else ""
            lines.append(Line(name, series.last, path, "", dots, style))
    gaps = {round(float(x.place(step))) for series in curves.values() for step in series.gaps}
    return Chart(title, x, y, lines, sorted(gaps), sum(series.non_finite for series in curves.values()))


def short(value: float, digits: int = 4) -> str:
    """Such as 0.25, 1e-5, 1500 and 20k."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < size * 1e3:
            return f"{value / size:.{digits}g}{suffix}"
    text = f"{value:.{digits}g}" if 1e-3 <= abs(value) < 1e4 or not value else f"{value:.{digits - 1}e}"
    mantissa, _, exponent = text.partition("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}" if exponent else text.replace("nan", "NaN")


def _path(points: Points, x: Axis, y: Axis, command: str = "L{:.0f} {:.0f}") -> str:
    """An SVG path in a box of 4000 by 1000. By default it joins the points with lines."""
    moves = "".join(map(command.format, 40 * x.place(points[:, 0]), 1000 - 10 * y.place(points[:, 1])))
    return moves and f"M{moves[1:]}"
