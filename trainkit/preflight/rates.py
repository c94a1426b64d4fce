"""The learning rates of the whole run, from a dry run of the schedulers."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainkit.engine import Schedules, Step, learning_rates, optimizer_of, plateau_in

_MAX_TICKS = 200_000
_DEFAULT_TICKS = 1000  # if the run's length is unknown; this many are also tried however long they take
_BEYOND = 1.1  # times the run's steps: how far a schedule by epochs is played, in case it was meant by steps


class Span(NamedTuple):
    """How long the run is, where that is known, and how far it has come."""

    steps_per_epoch: int | None = None
    total_steps: int | None = None
    steps_done: int = 0
    epochs_done: int = 0


@dataclass
class Course:
    """One optimizer's rates. A tick is an epoch if its schedulers step only then, and otherwise an update."""

    schedulers: list[Any]
    by_epoch: bool
    done: int  # ticks before the curve begins
    total: int | None  # ticks that the run has left
    curve: list[float]  # the highest rate of any group at each tick; it may run past the run's end
    peaks: list[float]  # of each group, within the run or a warm-up that outlasts it
    error: Exception | None = None  # what a scheduler raised after the last tick in `curve`

    @property
    def peak(self) -> float:
        return max(self.peaks)

    @property
    def warm_up(self) -> int:
        """The ticks before the rate first comes near its peak."""
        return next((number for number, rate in enumerate(self.curve) if rate >= 0.9 * self.peak), 0)


@dataclass(frozen=True)
class Rates:
    courses: list[Course]  # of each optimizer
    warm_up: int  # the longest, in updates

    @property
    def peaks(self) -> list[float]:
        """Of each of the program's parameter groups."""
        return [peak for course in self.courses for peak in course.peaks]

    @property
    def peak(self) -> float:
        return max(self.peaks)


def dry_run(step: Step, span: Span, seconds: float) -> Rates:
    """Steps the schedulers, so restore the state afterwards."""
    program, optimizers = step.program, step.program.optimizers
    courses = []
    for optimizer in optimizers:
        own = [scheduler for scheduler in program.schedulers if optimizer_of(scheduler, optimizers) is optimizer]
        schedules = Schedules(own, step.config.schedule_every)
        deadline = time.monotonic() + seconds / len(optimizers)
        courses.append(play(schedules, optimizer.param_groups, span, step.config.limits(), deadline))
    epoch = span.steps_per_epoch or _DEFAULT_TICKS
    warm_ups = [course.warm_up * (epoch if course.by_epoch else 1) for course in courses]
    return Rates(courses, max(*warm_ups, *map(own_warm_up, program.param_groups)))


def play(
    schedules: Schedules, groups: list[dict[str, Any]], span: Span, limits: tuple[float, float], deadline: float
) -> Course:
    """The rates of one optimizer's groups. `limits` are the run's, in steps and in epochs."""
    course = _begin(schedules, groups, span, limits)
    _play(course, schedules, groups, span, deadline)
    return course


def own_warm_up(group: dict[str, Any]) -> int:
    """The steps over which the optimizer itself warms up, as a schedule-free one does."""
    return steps if isinstance(steps := group.get("warmup_steps"), int) else 0


def _begin(schedules: Schedules, groups: list[dict[str, Any]], span: Span, limits: tuple[float, float]) -> Course:
    schedulers, rates = [scheduler for scheduler, _ in schedules.cadences], learning_rates(groups)
    by_epoch = bool(schedules.after_epoch) and not schedules.after_update
    done, total = span.steps_done, span.total_steps
    if by_epoch and span.steps_per_epoch and total:
        done, total = span.epochs_done, span.epochs_done + _epochs_left(span.steps_per_epoch, done, total)
    elif by_epoch:
        done, total = span.epochs_done, int(limits[1]) if limits[0] == math.inf != limits[1] else None
    peaks = rates
    # timm's plateau schedule begins with a warm-up, which no dry run can reach without a metric.
    if any(plateau_in(s) and getattr(s, "warmup_t", 0) > span.epochs_done for s in schedulers):
        peaks = [float(group["initial_lr"]) for group in groups]
    return Course(schedulers, by_epoch, done, total and max(total - done, 0), [max(rates)], peaks)


def _epochs_left(per_epoch: int, done: int, total: int) -> int:
    return math.ceil(total / per_epoch) - done // per_epoch


def _play(course: Course, schedules: Schedules, groups: list[dict[str, Any]], span: Span, deadline: float) -> None:
    curve, length = course.curve, course.total or _DEFAULT_TICKS
    furthest = _BEYOND * (span.total_steps or 0) if course.by_epoch else 0
    is_past = False
    while (schedules.after_update or schedules.after_epoch) and len(curve) < _MAX_TICKS:
        rising = len(curve) < 2 or curve[-1] > curve[-2] or (not course.peak and len(curve) < _DEFAULT_TICKS)
        is_past = is_past or (len(curve) > length and not rising)
        if (is_past and len(curve) > furthest) or (len(curve) >= _DEFAULT_TICKS and time.monotonic() > deadline):
            return
        try:
            _tick(schedules, course.done + len(curve), course.by_epoch, span)
        except Exception as error:
            course.error = error
            return
        now = learning_rates(groups)
        curve.append(max(now))
        if not is_past:
            course.peaks = list(map(max, course.peaks, now))


def _tick(schedules: Schedules, number: int, by_epoch: bool, span: Span) -> None:
    if by_epoch:
        schedules.end_epoch(number)
        return
    for call in schedules.after_update:
        call(number)
    per_epoch = span.steps_per_epoch or _DEFAULT_TICKS // 10
    if number % per_epoch == 0:
        schedules.end_epoch(span.epochs_done + number // per_epoch - span.steps_done // per_epoch)
