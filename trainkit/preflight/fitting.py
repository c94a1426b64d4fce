"""Trains on a few fixed batches from the starting state, and says how far the loss fell."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trainkit.analysis.observation import Observation
from trainkit.analysis.terms import bounds
from trainkit.engine import NonFiniteError
from trainkit.preflight.budget import OutOfTime

Verdict = Literal["fits", "levels off", "stuck", "diverges", "inconclusive", "skipped"]

FITTED = 0.8  # of the way from the loss of a model that ignores its input, to that of a perfect one
_PATIENCE = 50  # steps without progress


@dataclass(frozen=True)
class Goal:
    """The losses that a run is measured by. Those of a custom loss are unknown, and taken as `initial` and 0."""

    initial: float
    chance: float
    floor: float
    known: bool

    @classmethod
    def of(cls, passes: Sequence[Observation]) -> Goal:
        initial = statistics.fmean(seen.value for seen in passes)
        terms = [term for seen in passes if (term := seen.main)]
        # The term's bounds are the loss's own only if other terms add little to it.
        if len(terms) == len(passes) and (found := bounds(terms)):
            share = statistics.fmean(term.value * (term.weight or 0) for term in terms)
            mean = statistics.fmean(term.mean for term in terms)
            if mean > 0 and abs(initial - share) <= 0.1 * initial:
                floor, chance = (bound * share / mean + initial - share for bound in found)
                # A constant fits one sample, and a pretrained model starts out better than any constant.
                useful = chance - floor > 1e-3 * abs(chance) and chance < initial and len(terms[0].target.shape) > 0
                return cls(initial, chance if useful else initial, floor, True)
        return cls(initial, initial, min(0.0, 2 * initial), False)

    @property
    def gap(self) -> float:
        return self.chance - self.floor

    def progress(self, loss: float) -> float:
        return (self.chance - loss) / self.gap if math.isfinite(loss) else -math.inf


@dataclass
class Fit:
    goal: Goal
    verdict: Verdict = "inconclusive"
    losses: list[float] = field(default_factory=list)  # the mean of each epoch
    out_of_time: bool = False
    error: Exception | None = None

    @property
    def final(self) -> float:
        if self.verdict == "diverges" and self.error is not None:
            return math.inf
        last = self.losses[-1:] if self.verdict == "fits" else self.losses[-max(1, len(self.losses) // 5) :]
        return statistics.fmean(last or [self.goal.initial])

    @property
    def progress(self) -> float:
        return self.goal.progress(self.final)


def fit(steps: Iterator[float], goal: Goal, per_epoch: int, epochs: int, enough: float = FITTED) -> Fit:
    """Stops as soon as the loss has fallen far enough, or has stopped falling."""
    result, best, waited = Fit(goal), math.inf, 0
    try:
        while len(result.losses) < epochs and waited < max(_PATIENCE / per_epoch, 5):
            result.losses.append(loss := statistics.fmean(next(steps) for _ in range(per_epoch)))
            if goal.progress(loss) >= enough:
                result.verdict = "fits"
                return result
            best, waited = (loss, 0) if loss < best - 0.005 * goal.gap else (best, waited + 1)
    except OutOfTime:
        result.out_of_time = True
        return result
    except Exception as error:
        result.verdict, result.error = (
            "diverges" if isinstance(error, NonFiniteError) else "skipped",
            error.with_traceback(None),
        )
        return result
    if result.final > goal.initial + 2 * (goal.initial - goal.floor):
        result.verdict = "diverges"
    elif waited >= min(max(_PATIENCE / per_epoch, 5), len(result.losses) / 2):
        result.verdict = "levels off" if result.progress >= 0.1 else "stuck"
    return result
