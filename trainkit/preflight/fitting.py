"""Trains on a few fixed batches from the starting state, and says how far the loss fell."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from trainkit.analysis.observation import Observation
from trainkit.analysis.terms import bounds
from trainkit.engine import NonFiniteError
from trainkit.preflight.budget import OutOfTime

Verdict = Literal["fits", "levels off", "stuck", "diverges", "inconclusive", "skipped"]

_FITTED = 0.8  # the progress (see `Goal.progress`) at which a model counts as fitting its data
_PATIENCE = 50  # steps without progress


@dataclass(frozen=True)
class Goal:
    """The reference losses that progress is measured against."""

    initial: float  # before training
    chance: float  # of the best model that ignores its input
    floor: float  # of a perfect model
    known: bool  # False for a custom loss, whose `chance` and `floor` are guesses

    @classmethod
    def of(cls, passes: Sequence[Observation]) -> Self:
        initial = statistics.fmean(trace.value for trace in passes)
        terms = [term for trace in passes if (term := trace.main)]
        # The main term's bounds hold for the whole loss only if the other terms add under 10% to it.
        if len(terms) == len(passes) and (found := bounds(terms)):
            share = statistics.fmean(term.value * (term.weight or 0) for term in terms)
            mean = statistics.fmean(term.mean for term in terms)
            if mean > 0 and abs(initial - share) <= 0.1 * initial:
                floor, chance = (bound * share / mean + initial - share for bound in found)
                # `chance` is no use if a constant output already fits the batch, as it does a single sample,
                # or if the model starts out better than that, as a pretrained one does.
                useful = chance - floor > 1e-3 * abs(chance) and chance < initial and terms[0].target.ndim > 0
                return cls(initial, chance if useful else initial, floor, True)
        return cls(initial, initial, min(0.0, 2 * initial), False)

    @property
    def gap(self) -> float:
        return self.chance - self.floor

    def progress(self, loss: float) -> float:
        """0 at the loss of a model that ignores its input, and 1 at that of a perfect one."""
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
        """The loss at the end. Unless the model fitted, it is the mean of the last fifth, which evens out noise."""
        if self.verdict == "diverges" and self.error is not None:
            return math.inf
        last = self.losses[-1:] if self.verdict == "fits" else self.losses[-max(1, len(self.losses) // 5) :]
        return statistics.fmean(last or [self.goal.initial])

    @property
    def progress(self) -> float:
        return self.goal.progress(self.final)


def fit(steps: Iterator[float], goal: Goal, per_epoch: int, epochs: int, enough: float = _FITTED) -> Fit:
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
    except Exception as error:
        result.verdict = "diverges" if isinstance(error, NonFiniteError) else "skipped"
        result.error = error.with_traceback(None)
    else:
        if result.final > goal.initial + 2 * (goal.initial - goal.floor):
            result.verdict = "diverges"
        elif waited >= min(max(_PATIENCE / per_epoch, 5), len(result.losses) / 2):
            result.verdict = "levels off" if result.progress >= 0.1 else "stuck"
    return result
