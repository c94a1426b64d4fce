"""What the alerts remember of the loss, the gradient's norm and the learning rate. Its size is bounded."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

Trend = list[list[float]]  # [step, value], oldest first

BLOCK = 10  # steps between updates of the levels
_RECENT = 200  # steps that are kept one by one
_FAIR_TIME = 100  # steps
_SMOOTHING = 30  # steps whose median is a level


def extend(trend: Trend, step: int, value: float) -> None:
    """Keeps the last seven eighths of the run in about 130 points."""
    if not trend or step - trend[-1][0] >= step / 64:
        trend.append([step, value])
        while len(trend) > 100 and trend[0][0] < step / 8:
            del trend[0]


def since(trend: Trend, step: float) -> list[float]:
    return [value for at, value in trend if at >= step]


def last_below(trend: Trend, line: float) -> int:
    """The last step at which the value was at most `line`, or 0."""
    return int(next((step for step, value in reversed(trend) if value <= line), 0))


@dataclass
class Curve:
    """Losses may be negative, so they are judged by differences. Medians ignore the odd hard batch."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    steps: int = 0  # how many were seen
    first: float = math.nan
    start: float = math.nan  # the first loss, or the next few if it was luckily low
    highest: float = -math.inf
    level: float = math.nan
    noise: float = 0.0  # the usual change from one batch to the next
    best: float = math.inf  # the lowest level
    noise_at_best: float = 0.0
    levels: Trend = field(default_factory=list)
    peak_rate: float = 0.0
    rate_jump: list[float] = field(default_factory=list)  # step, the peak until then, the new rate

    def add(self, step: int, loss: float | None, norm: float, rate: float) -> None:
        self.steps += 1
        self.norms.append(norm)
        self.rates.append(rate)
        if rate > self.peak_rate:
            if rate >= 3 * self.peak_rate > 0:  # neither a warm-up nor a warm restart does that
                self.rate_jump = [step, self.peak_rate, rate]
            self.peak_rate = rate
        if loss is not None:
            self.losses.append(loss)
            if len(self.losses) <= 5:
                self.first = self.losses[0]
                self.start = max(self.first, median(self.losses))
            if loss > self.highest:
                self.highest = loss
        if self.steps % BLOCK == 0:
            del self.losses[:-_RECENT], self.norms[:-_RECENT], self.rates[:-_RECENT]
            if len(self.losses) >= BLOCK:
                self._smooth(step)

    @property
    def gain(self) -> float:
        """The most that the loss has fallen."""
        return max(self.start - self.best, 0.0)

    @property
    def has_learned(self) -> bool:
        return self.gain > max(3 * self.noise_at_best, 0.1 * abs(self.start))

    @property
    def wanders(self) -> bool:
        """The loss of a critic or a policy starts near 0 and takes either sign. Its level says nothing."""
        return self.best < 0 and abs(self.start) < max(self.gain / 4, 3 * self.noise)

    @property
    def set_back(self) -> bool:
        """Whether half of what was learned is lost again."""
        return self.has_learned and not self.wanders and self.level > self.start - self.gain / 2

    @property
    def stuck(self) -> bool:
        """Whether, after a fair time, the loss is hardly below its first value and is not falling."""
        hardly = max(0.1 * abs(self.first), 2 * self.noise)
        if len(self.losses) < _FAIR_TIME or self.first - self.level > hardly or self.wanders:
            return False
        earlier = since(self.levels, self.levels[-1][0] / 2)[0]
        return earlier - self.level <= max(self.noise, 0.01 * abs(self.level))

    def jump_before(self, step: int) -> str:
        """A sentence about a jump in the learning rate shortly before `step`, if there was one."""
        if not self.rate_jump or not -BLOCK <= step - self.rate_jump[0] <= _SMOOTHING:
            return ""
        at, before, after = self.rate_jump
        return f" The learning rate jumped from {before:.3g} to {after:.3g} at step {at:.0f}."

    def _smooth(self, step: int) -> None:
        recent = self.losses[-_SMOOTHING:]
        self.level = median(recent)
        self.noise = median([abs(after - before) for before, after in pairwise(recent)])
        if self.level < self.best:
            self.best, self.noise_at_best = self.level, self.noise
        extend(self.levels, step, self.level)
