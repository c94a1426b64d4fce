"""Metrics as curves of bounded size: a log of any length is read once, in constant memory, and keeps its spikes."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]  # a row of (step, value) for each point

COUNTERS = ("step", "epoch")
_CHUNK = 4096  # rows that are read at a time
_HUGE = 1e300  # differences between values must not overflow


class Series:
    """Exact up to `size` points. Past that, steps fall into buckets that keep their extremes and mean."""

    def __init__(self, size: int) -> None:
        self.size, self.count, self.non_finite = size, 0, 0
        self.last = math.nan
        self.points: Points = np.empty((0, 2))
        self.gaps = np.empty(0)  # steps whose value is not finite
        self._sums = np.empty((0, 3))  # of steps, of values, and how many
        self._width = 1.0  # of a bucket, in steps

    @classmethod
    def of(cls, values: Sequence[Any], size: int) -> Self:
        """Values at steps 1, 2, 3 and so on."""
        series = cls(size)
        series.add(np.arange(1, len(values) + 1), values)
        return series

    def add(self, steps: NDArray[Any], values: Collection[Any]) -> None:
        new = np.column_stack([steps, _numbers(values)])
        if not len(new):
            return
        finite = np.isfinite(new[:, 1])
        self.count, self.last = self.count + len(new), float(new[-1, 1])
        self.non_finite += int((~finite).sum())
        self.gaps = np.concatenate([self.gaps, new[~finite, 0]])
        new = new[finite].clip(-_HUGE, _HUGE)
        self.points = np.concatenate([self.points, new])
        self._sums = np.concatenate([self._sums, np.column_stack([new, np.ones(len(new))])])
        if self.count > self.size:
            self._shrink()

    def trend(self, size: int) -> Points:
        """The means of about `size` stretches of steps."""
        stretch = np.arange(len(self._sums)) * size // max(len(self._sums), 1)
        sums = _sum_by(stretch, self._sums)
        return sums[:, :2] / sums[:, 2:]

    def _shrink(self) -> None:
        # Buckets only ever double, so the extremes of a new one are among the extremes of two old ones.
        span = np.ptp(np.concatenate([self.points[:, 0], self.gaps]))
        while span > self._width * self.size / 2:
            self._width *= 2
        self.gaps = self.gaps[np.unique(self.gaps // self._width, return_index=True)[1]]
        if not len(self.points):
            return
        self._sums = _sum_by(self._sums[:, 0] / self._sums[:, 2] // self._width, self._sums)
        buckets = self.points[:, 0] // self._width
        # Sorted by bucket and then by value, each bucket starts with its lowest point and ends with its highest.
        order = np.lexsort((self.points[:, 1], buckets))
        firsts = np.flatnonzero(np.diff(buckets[order], prepend=-np.inf))
        lowest, highest = order[firsts], order[np.append(firsts[1:], len(order)) - 1]
        self.points = self.points[np.unique(np.concatenate([lowest, highest, [0, len(order) - 1]]))]


def collect(rows: Iterable[Any], size: int) -> dict[str, Series]:
    """A series for each name in the rows, in order of first appearance. A row with no step is numbered."""
    found: dict[str, Series] = {}
    remaining, seen = (row for row in rows if type(row) is dict or isinstance(row, Mapping)), 0
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        steps = _numbers([row.get("step") for row in chunk])
        steps = np.where(np.isfinite(steps), steps, seen + 1 + np.arange(len(chunk)))
        seen += len(chunk)
        for name, count in Counter(itertools.chain.from_iterable(chunk)).items():
            rows_with_name = slice(None) if count == len(chunk) else [name in row for row in chunk]
            series = found.setdefault(str(name), Series(size))
            series.add(steps[rows_with_name], [row[name] for row in chunk if name in row])
    return found


def panels(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the names that share a chart: `val/loss`, `val/ema/loss` and `val/test/loss` go with `loss`."""
    names = list(names)
    trained = {name for name in names if not name.startswith("val/")}
    # The averaged weights and each named loader have a loss of their own, which tells them from a metric's parts.
    starts = {"val/"} | {
        name.removesuffix(loss)
        for name in names
        for loss in trained
        if is_loss(loss) and name.startswith("val/") and name.endswith(f"/{loss}")
    }
    grouped: dict[str, list[str]] = {}
    for name in names:
        start = max((start for start in starts if name.startswith(start)), key=len, default="")
        grouped.setdefault(name.removeprefix(start), []).append(name)
    return grouped


def is_loss(name: str) -> bool:
    return name.rpartition("/")[2] == "loss"


def wants_log(values: NDArray[np.float64]) -> bool:
    """Whether a linear axis would press most of these values flat against zero."""
    if not len(values) or values.min() < 0 or not values.any():
        return False
    return bool(values.max() > 10 * np.median(values[values > 0]))


def number(value: Any) -> float:
    """Run folders write a non-finite number as null, "nan" or "inf"."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _numbers(values: Collection[Any]) -> NDArray[np.float64]:
    try:
        return np.fromiter(values, float)
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(number, values), float)


def _sum_by(keys: NDArray[Any], rows: NDArray[np.float64]) -> NDArray[np.float64]:
    groups = np.unique(keys, return_inverse=True)[1]
    return np.column_stack([np.bincount(groups, column) for column in rows.T])
