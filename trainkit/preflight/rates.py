"""The learning rates of the whole run, from a dry run of the scheduler."""

import time
from dataclasses import dataclass

from trainkit.engine import Program, follows_validation, learning_rates

_MOST_STEPS = 200_000
_IF_UNKNOWN = 1000


@dataclass(frozen=True)
class Rates:
    """`curve` has the highest rate of any group at each step, and runs past the end while that still rises."""

    curve: list[float]
    peaks: list[float]  # of each parameter group
    error: Exception | None = None  # what the scheduler raised after the last step in `curve`

    @property
    def peak(self) -> float:
        return max(self.peaks)

    @property
    def warm_up(self) -> int:
        """The steps before the rate first comes near its peak."""
        return next((number for number, rate in enumerate(self.curve) if rate >= 0.9 * self.peak), 0)


def dry_run(program: Program, steps: int | None, seconds: float) -> Rates:
    """Steps the scheduler, so restore the state afterwards."""
    peaks = learning_rates(program.param_groups)
    curve, deadline = [max(peaks)], time.monotonic() + seconds
    schedulers = [scheduler for scheduler in program.schedulers if not follows_validation(scheduler)]
    if not schedulers:
        return Rates(curve, peaks)
    while len(curve) < _MOST_STEPS and (len(curve) < _IF_UNKNOWN or time.monotonic() < deadline):
        rising = len(curve) < 2 or curve[-1] > curve[-2] or (not max(peaks) and len(curve) < _IF_UNKNOWN)
        if len(curve) > (steps or _IF_UNKNOWN) and not rising:
            break
        try:
            for scheduler in schedulers:
                scheduler.step()
        except Exception as error:
            return Rates(curve, peaks, error)
        now = learning_rates(program.param_groups)
        peaks = list(map(max, peaks, now))
        curve.append(max(now))
    return Rates(curve, peaks)
