"""The learning rates of the whole run, from a dry run of the scheduler."""

import time
from dataclasses import dataclass

from trainkit.engine import Program, learning_rates, plateau_in

_MAX_STEPS = 200_000
_DEFAULT_STEPS = 1000  # if the run's length is unknown; this many are also tried however long they take


@dataclass(frozen=True)
class Rates:
    curve: list[float]  # the highest rate of any group at each step; it runs past the run's end while still rising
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
    schedulers = [scheduler for scheduler in program.schedulers if not plateau_in(scheduler)]
    while schedulers and len(curve) < _MAX_STEPS and (len(curve) < _DEFAULT_STEPS or time.monotonic() < deadline):
        rising = len(curve) < 2 or curve[-1] > curve[-2] or (not max(peaks) and len(curve) < _DEFAULT_STEPS)
        if len(curve) > (steps or _DEFAULT_STEPS) and not rising:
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
