"""Trains on a few real batches and, if that goes badly, varies one setting at a time to see what helps."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trainkit.checks.optimization.factors import rate_as_factor
from trainkit.checks.optimization.memorising import Run, ignores_input, is_quick, step_seconds
from trainkit.checks.optimization.overshoot import overshoots, starts_ahead, stride_limit
from trainkit.checks.optimization.too_high import (
    LEARNING_RATE_TOO_HIGH,
    compared,
    faster_when_lower,
    try_fresh_batches,
    try_lower_rates,
)
from trainkit.data import Batch
from trainkit.engine import NonFiniteError
from trainkit.findings import Code, Finding
from trainkit.preflight import LONGEST_WARM_UP, Fit, Goal, Lab, OutOfTime, Verdict, fit

_STEPS, _SAMPLES = 100, 64  # of one trial
_MIN_STEPS = 30
_CHEAP_STEP = 1 / 6000  # of the budget; such a model is tried on fresh batches even with no sign of trouble
_FIT_PROGRESS = 0.5  # the progress (see `Goal.progress`) at which a trial counts as fitting, and stops
_MIN_PROGRESS = 0.2  # with less progress than this, other settings are tried


LEARNING_RATE_TOO_LOW = Code(
    "learning-rate-too-low",
    severity="warning",
    stage="overfit sweep",
    means="the loss hardly moves at your rate, and the model learns at a higher one.",
    measured="in a trial of up to 100 steps on a few real batches, the loss covers under 2% of the distance to a "
    "perfect loss, and the model fits at 10 to 1e6 times the rate. That is `info`. It is a warning if it took 1,000 "
    "times or more, and your rate covers under 5e-6 of that distance a step, or under 1% in a run of 100 steps or "
    "more. It is also a warning if a scheduler's function gives the rate where a factor is due, so that the rate "
    "never gets above the square of the optimizer's.",
    fix="raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
    limits="a very gentle fine-tuning may be meant.",
    symptoms=("exploding-gradient",),
    stands_alone=True,
)

WEIGHT_DECAY_TOO_HIGH = Code(
    "weight-decay-too-high",
    severity="warning",
    stage="overfit sweep",
    means="weight decay drives the weights to zero.",
    measured="a trial of up to 100 steps on a few real batches fails and shrinks the weights' norm by over 10%, and "
    "the model fits without weight decay.",
    fix="lower `weight_decay`. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
    limits="strong decay may be meant to prevent memorising, which is what the trial tests.",
    symptoms=("exploding-gradient",),
    stands_alone=True,
)


def diagnose(lab: Lab, small: Run | None) -> Iterator[Finding]:
    """`small` is the sweep's deciding run. Sets `lab.learns` to False if the user's settings get nowhere."""
    if any(term.weight is None and term.op.requires_grad for term in lab.first.terms):
        return  # a term that trains nothing may rise at any rate
    is_bold = small is not None and small.stride >= stride_limit(lab) / 5
    if small and small.ignores_input:
        lab.learns = False
    elif squared := list(rate_as_factor(lab, LEARNING_RATE_TOO_LOW)):
        lab.learns = None
        yield from squared
    elif is_quick(lab) or small is None:
        yield from _try_real_batches(lab, is_bold)
    elif small.succeeded and not is_bold and 1e-2 < max(small.factors) < 1e3:
        return  # the rate is near one that works, and its steps are modest
    elif (found := overshoots(lab, small, LEARNING_RATE_TOO_HIGH)) and found.severity != "info":
        lab.learns = False
        yield found
    elif 2 * _STEPS * step_seconds(lab) < lab.budget.left:
        yield from _try_real_batches(lab, is_bold)
    elif found:
        yield found
    elif small.fit.verdict in ("stuck", "diverges"):
        lab.learns = False


def _try_real_batches(lab: Lab, is_bold: bool) -> Iterator[Finding]:
    passes = lab.observations[: max(2, lab.config.accumulate, math.ceil(_SAMPLES / lab.batch_size))]
    goal, count = Goal.of(passes), lab.config.accumulate
    if goal.gap <= 1e-6 * abs(goal.initial):
        return
    windows = [[trace.batch for trace in passes[at : at + count]] for at in range(0, len(passes), count)]
    chance = starts_ahead(lab, 0.8)

    def trial(factor: float = 1.0, **settings: Any) -> Fit:
        steps = lab.train_on(windows, factor, **settings)
        result = fit(steps, goal, len(windows), _STEPS // len(windows), math.inf, judge)
        if result.out_of_time:
            raise OutOfTime
        return result

    def judge(so_far: Fit) -> Verdict | None:
        steps, loss = len(so_far.losses) * len(windows), so_far.losses[-1]
        if goal.progress(loss) >= _FIT_PROGRESS:  # a loss that fell in leaps may be about to blow up
            return "fits" if steps >= _MIN_STEPS or _is_gradual(so_far) else None
        # A pretrained model is meant to move slowly, and need only keep what it knows once the warm-up is over.
        is_warm = steps > min(lab.rates.warm_up, LONGEST_WARM_UP) + 2 * len(windows)
        return "fits" if chance and is_warm and loss <= goal.initial else None

    lab.reset()
    size = _weight_norm(lab)
    baseline = trial()
    shrunk = _weight_norm(lab) < 0.9 * size
    if baseline.succeeded and (found := _fails_when_rounded(lab, windows)):
        yield from found
        return
    if chance and (baseline.succeeded or baseline.final < 0.9 * chance):
        return
    # A custom loss may fall far by learning a constant. What that constant scores is then the loss to beat.
    is_constant = (
        not goal.known
        and baseline.error is None
        and goal.floor < baseline.final < goal.initial
        and ignores_input(lab, [trace.batch for trace in passes], tolerance=1e-3)
    )
    if is_constant:
        goal = replace(goal, chance=baseline.final)
        if baseline.succeeded:  # it stopped early, and may have been about to go on
            baseline = trial()
        if not baseline.succeeded and ignores_input(lab, [trace.batch for trace in passes], tolerance=1e-3):
            goal = replace(goal, chance=min(baseline.losses, default=goal.chance))
            yield from _try_lower_settings(lab, baseline, trial, shrunk)
        return
    if baseline.progress >= _MIN_PROGRESS:
        lab.learns = True
        is_cheap = step_seconds(lab) < _CHEAP_STEP * lab.config.checks.budget
        found = try_fresh_batches(lab) if not chance and (is_bold or is_cheap or _leaps(baseline)) else []
        yield from found or faster_when_lower(lab, baseline, trial)
        return
    if baseline.error is not None and (baseline.verdict == "skipped" or _was_falling(baseline)):
        assert lab.scratch.batch is not None
        window = next(w for w in windows if any(b.number == lab.scratch.batch.number for b in w))
        yield replace(lab.explain_failure(window, baseline.error, lambda: None), severity="warning")
        return
    if not goal.known and baseline.error is None and min(goal.initial, *baseline.losses) <= 0:
        return  # a loss of either sign, such as a policy's, gives no scale to judge by
    fell = (goal.initial - baseline.final) / (goal.initial - goal.floor)
    if baseline.verdict != "inconclusive":
        # A custom loss that fell and then levelled off may have reached its unknown floor.
        lab.learns = None if fell > 0.1 and not goal.known else False
        yield from _try_lower_settings(lab, baseline, trial, shrunk) or _try_higher_rates(lab, baseline, trial, fell)
    elif baseline.losses != sorted(baseline.losses, reverse=True) or baseline.losses[0] > 1.1 * goal.initial:
        yield from _try_lower_settings(lab, baseline, trial, shrunk)  # it wanders, or is recovering from a leap


def _fails_when_rounded(lab: Lab, windows: list[list[Batch]]) -> list[Finding]:
    """Straight after a trial in float32. Once a model is sure, half precision may round a probability to 0 or 1."""
    for window in windows if lab.precision.is_reduced else ():
        try:
            with lab.precision.full(False):
                lab.take_step(window, lab.scratch, update=False)
        except NonFiniteError as error:
            return [replace(lab.explain_failure(window, error, lambda: None), severity="warning")]
    return []


def _try_lower_settings(lab: Lab, baseline: Fit, trial: Callable[..., Fit], shrunk: bool) -> list[Finding]:
    decay = max(group.get("weight_decay") or 0 for group in lab.program.param_groups)
    if decay and shrunk and (better := trial(weight_decay=0.0)).verdict == "fits":
        return [
            WEIGHT_DECAY_TOO_HIGH.finding(
                f"The weight decay of {decay:.3g} is too large and drives the weights to zero: the model "
                "fits without it, and not with it.",
                ["weight_decay"],
                evidence=compared(baseline, better, "without weight decay"),
                help="Lower weight_decay. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
            )
        ]
    return try_lower_rates(lab, baseline, trial)


def _try_higher_rates(lab: Lab, baseline: Fit, trial: Callable[..., Fit], fell: float) -> list[Finding]:
    rate = lab.rates.peak
    for factor in (1e1, 1e2, 1e3, 1e4, 1e5, 1e6) if rate and abs(fell) < 0.02 else ():
        better = trial(factor)
        if better.verdict == "fits":
            # Slow is no fault in a long run, nor in a short test run. `fell` was measured about 90% into the trial.
            pace, steps = fell / (0.9 * _STEPS), lab.total_steps or 0
            futile = pace < 5e-6 or (steps >= _STEPS and pace * steps < 0.01)
            lab.learns = None
            return [
                LEARNING_RATE_TOO_LOW.finding(
                    f"The learning rate is too low: the model fits at lr {rate * factor:.3g}, while at your "
                    f"{rate:.3g} the loss hardly moves.",
                    ["lr"],
                    severity="warning" if futile and factor > 100 else "info",
                    evidence=compared(baseline, better, f"at lr {rate * factor:.3g}"),
                    help="Raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
                )
            ]
        if better.verdict == "diverges" or rate * factor >= 1:
            break
    return []


def _weight_norm(lab: Lab) -> float:
    return math.hypot(*(p.detach().norm().item() for p in lab.program.optimized if p.ndim > 1))


def _is_gradual(result: Fit) -> bool:
    """Whether the loss has only fallen, and by no more than half in an epoch."""
    excess = [loss - result.goal.floor for loss in result.losses]
    return len(excess) > 2 and all(before / 2 < after < before for before, after in itertools.pairwise(excess))


def _leaps(result: Fit) -> bool:
    """Whether the loss went up by a fifth of where it began, from one epoch to the next."""
    limit = 0.2 * (result.goal.initial - result.goal.floor)
    return any(after - before > limit for before, after in itertools.pairwise(result.losses))


def _was_falling(result: Fit) -> bool:
    return len(result.losses) > 1 and result.losses[-1] < result.losses[0]
