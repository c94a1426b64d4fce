"""Trains on a few real batches and, if that goes badly, varies one setting at a time to see what mends it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainkit.analysis.terms import bounds
from trainkit.findings import Code, Finding
from trainkit.preflight import LONGEST_WARM_UP, Fit, Goal, Lab, OutOfTime, fit

_STEPS, _SAMPLES = 100, 64
_LEARNS = 0.5  # the progress that clears the user's settings, or that a variation must make
_FAILS = 0.2


LEARNING_RATE_TOO_HIGH = Code(
    "learning-rate-too-high",
    severity="warning",
    stage="overfit sweep",
    means="the model learns at a lower rate, and not at yours.",
    measured="the trial fails, and fits at a tenth or a hundredth of the rate, or down to 1e-4 of it while it still "
    "diverges. It is `info` if your warm-up is longer than 30 steps.",
    fix="lower the learning rate to the one in the message, or less.",
    limits="a large rate may start slowly and do well in a long run.",
    symptoms=("exploding-gradient", "gradient-exploded", "loss-diverged", "units-died"),
    needs_cure=True,
)

LEARNING_RATE_TOO_LOW = Code(
    "learning-rate-too-low",
    severity="warning",
    stage="overfit sweep",
    means="the loss hardly moves at your rate, and the model learns at a higher one.",
    measured="the trial's loss moves by under 2% of its distance to the floor, and it fits at 10 to 1e6 times the "
    "rate. That is `info`. It is a warning if it took 1,000 times or more, and your pace is under 5e-6 of that "
    "distance a step, or under 1% in a run of 100 steps or more.",
    fix="raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
    limits="a very gentle fine-tuning may be meant.",
    symptoms=("exploding-gradient",),
    needs_cure=True,
)

WEIGHT_DECAY_TOO_HIGH = Code(
    "weight-decay-too-high",
    severity="warning",
    stage="overfit sweep",
    means="weight decay drives the weights to zero.",
    measured="the trial fails and shrinks the weights' norm by over 10%, and it fits without weight decay.",
    fix="lower `weight_decay`. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
    limits="strong decay may be meant to stop just the memorising that the trial asks for.",
    symptoms=("exploding-gradient",),
    needs_cure=True,
)


def diagnose(lab: Lab, sweep_broke: bool) -> Iterator[Finding]:
    """Sets `lab.learns` to False if the user's settings get nowhere."""
    passes = lab.observations[: max(2, lab.config.accumulate, math.ceil(_SAMPLES / lab.batch_size))]
    goal, count = Goal.of(passes), lab.config.accumulate
    if goal.gap <= 1e-6 * abs(goal.initial) or _already_fits(lab, goal):
        return
    windows = [[seen.batch for seen in passes[at : at + count]] for at in range(0, len(passes), count)]

    def trial(factor: float = 1.0, **settings: Any) -> Fit:
        result = fit(lab.train_on(windows, factor, **settings), goal, len(windows), _STEPS // len(windows), _LEARNS)
        if result.out_of_time:
            raise OutOfTime
        return result

    lab.reset()
    size = _weight_norm(lab)
    yours = trial()
    shrunk = _weight_norm(lab) < 0.9 * size
    if yours.progress >= _FAILS:
        lab.learns = True
        return
    if yours.error is not None and (yours.verdict == "skipped" or _was_falling(yours)):
        assert lab.scratch.batch is not None
        window = next(w for w in windows if any(b.number == lab.scratch.batch.number for b in w))
        yield replace(lab.failure(window, yours.error, lambda: None), severity="warning")
        return
    if not goal.known and yours.error is None and min(goal.initial, *yours.losses) <= 0:
        return  # a loss of either sign, such as a policy's, gives no scale to judge by
    fell = (goal.initial - yours.final) / (goal.initial - goal.floor)
    if yours.verdict != "inconclusive":
        lab.learns = lab.learns and None if fell > 0.1 and not goal.known else False
        yield from _too_much(lab, yours, trial, shrunk) or _too_little(lab, yours, trial, fell)
    elif sweep_broke:  # a loss that wanders can pass for one that is still falling
        yield from _too_much(lab, yours, trial, shrunk)


def _too_much(lab: Lab, yours: Fit, trial: Any, shrunk: bool) -> list[Finding]:
    rate = lab.rates.peak
    decay = max(group.get("weight_decay") or 0 for group in lab.program.param_groups)
    if decay and shrunk and (better := trial(weight_decay=0.0)).verdict == "fits":
        return [
            WEIGHT_DECAY_TOO_HIGH.finding(
                f"The weight decay of {decay:.3g} is too large and drives the weights to zero: the model "
                "fits without it, and not with it.",
                ["weight_decay"],
                evidence=_compared(yours, better, "without weight decay"),
                help="Lower weight_decay. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
            )
        ]
    for factor in (1e-1, 1e-2, 1e-3, 1e-4) if rate else ():
        better = trial(factor)
        if better.verdict == "fits":
            hurried = lab.rates.warm_up > LONGEST_WARM_UP
            return [
                LEARNING_RATE_TOO_HIGH.finding(
                    f"The learning rate is too high{', unless its warm-up makes up for it' * hurried}: the model "
                    f"fits at lr {rate * factor:.3g}, not at your {rate:.3g}, where "
                    f"{'the loss diverges' if yours.verdict == 'diverges' else 'it learns nothing'}.",
                    ["lr"],
                    severity="info" if hurried else "warning",
                    evidence=_compared(yours, better, f"at lr {rate * factor:.3g}"),
                    help=f"Lower the learning rate to {rate * factor:.3g} or less.",
                )
            ]
        if better.verdict != "diverges" and factor < 0.1:
            break
    return []


def _too_little(lab: Lab, yours: Fit, trial: Any, fell: float) -> list[Finding]:
    rate = lab.rates.peak
    for factor in (1e1, 1e2, 1e3, 1e4, 1e5, 1e6) if rate and abs(fell) < 0.02 else ():
        better = trial(factor)
        if better.verdict == "fits":
            # Slow is no fault in a long run, nor in a short trial run.
            pace, steps = fell / (0.9 * _STEPS), lab.total_steps or 0
            futile = pace < 5e-6 or (steps >= _STEPS and pace * steps < 0.01)
            lab.learns = None
            return [
                LEARNING_RATE_TOO_LOW.finding(
                    f"The learning rate is too low: the model fits at lr {rate * factor:.3g}, while at your "
                    f"{rate:.3g} the loss hardly moves.",
                    ["lr"],
                    severity="warning" if futile and factor > 100 else "info",
                    evidence=_compared(yours, better, f"at lr {rate * factor:.3g}"),
                    help="Raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
                )
            ]
        if better.verdict == "diverges" or rate * factor >= 1:
            break
    return []


def _already_fits(lab: Lab, goal: Goal) -> bool:
    """A pretrained model is meant to move slowly."""
    term = lab.first.main
    found = bounds([term]) if term else None
    return term is not None and found is not None and term.mean - found[0] < 0.8 * (found[1] - found[0])


def _weight_norm(lab: Lab) -> float:
    return math.hypot(*(p.detach().norm().item() for p in lab.program.optimized if p.ndim > 1))


def _was_falling(result: Fit) -> bool:
    return len(result.losses) > 1 and result.losses[-1] < result.losses[0]


def _compared(yours: Fit, better: Fit, variation: str) -> dict[str, Any]:
    return {
        "first loss": yours.goal.initial,
        "with your settings": yours.final,
        variation: better.final,
        "ignoring the input": yours.goal.chance if yours.goal.known else None,
    }
