"""Trains on a few real batches and, if that goes badly, varies one setting at a time to see what helps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trainkit.analysis.terms import bounds
from trainkit.findings import Code, Finding
from trainkit.preflight import LONGEST_WARM_UP, Fit, Goal, Lab, OutOfTime, fit

_STEPS, _SAMPLES = 100, 64  # of one trial
_FIT_PROGRESS = 0.5  # the progress (see `Goal.progress`) at which a trial counts as fitting, and stops
_MIN_PROGRESS = 0.2  # with less progress than this, other settings are tried
_LARGEST_RATE = 10


LEARNING_RATE_TOO_HIGH = Code(
    "learning-rate-too-high",
    severity="warning",
    stage="overfit sweep",
    means="the model learns at a lower rate, and not at yours.",
    measured="a trial of up to 100 steps on a few real batches fails at your rate, and fits at a tenth or a hundredth "
    "of it. Rates down to 1e-4 of yours are tried while the loss still diverges. If yours is over 10, 0.1 to 1e-4 "
    "are tried instead. It is `info` if your warm-up is longer than 30 steps.",
    fix="lower the learning rate to the one in the message, or less.",
    limits="a large rate may start slowly and do well in a long run.",
    symptoms=("exploding-gradient", "gradient-exploded", "loss-diverged", "units-died"),
    stands_alone=True,
)

LEARNING_RATE_TOO_LOW = Code(
    "learning-rate-too-low",
    severity="warning",
    stage="overfit sweep",
    means="the loss hardly moves at your rate, and the model learns at a higher one.",
    measured="in a trial of up to 100 steps on a few real batches, the loss covers under 2% of the distance to a "
    "perfect loss, and the model fits at 10 to 1e6 times the rate. That is `info`. It is a warning if it took 1,000 "
    "times or more, and your rate covers under 5e-6 of that distance a step, or under 1% in a run of 100 steps or "
    "more.",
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


def diagnose(lab: Lab, sweep_failed: bool) -> Iterator[Finding]:
    """Sets `lab.learns` to False if the user's settings get nowhere."""
    passes = lab.observations[: max(2, lab.config.accumulate, math.ceil(_SAMPLES / lab.batch_size))]
    goal, count = Goal.of(passes), lab.config.accumulate
    if goal.gap <= 1e-6 * abs(goal.initial) or _already_fits(lab):
        return
    windows = [[trace.batch for trace in passes[at : at + count]] for at in range(0, len(passes), count)]

    def trial(factor: float = 1.0, **settings: Any) -> Fit:
        result = fit(
            lab.train_on(windows, factor, **settings), goal, len(windows), _STEPS // len(windows), _FIT_PROGRESS
        )
        if result.out_of_time:
            raise OutOfTime
        return result

    lab.reset()
    size = _weight_norm(lab)
    baseline = trial()
    shrunk = _weight_norm(lab) < 0.9 * size
    if baseline.progress >= _MIN_PROGRESS:
        lab.learns = True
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
    elif sweep_failed:  # a loss that wanders can pass for one that is still falling
        yield from _try_lower_settings(lab, baseline, trial, shrunk)


def _try_lower_settings(lab: Lab, baseline: Fit, trial: Callable[..., Fit], shrunk: bool) -> list[Finding]:
    rate = lab.rates.peak
    decay = max(group.get("weight_decay") or 0 for group in lab.program.param_groups)
    if decay and shrunk and (better := trial(weight_decay=0.0)).verdict == "fits":
        return [
            WEIGHT_DECAY_TOO_HIGH.finding(
                f"The weight decay of {decay:.3g} is too large and drives the weights to zero: the model "
                "fits without it, and not with it.",
                ["weight_decay"],
                evidence=_compared(baseline, better, "without weight decay"),
                help="Lower weight_decay. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
            )
        ]
    is_absurd = rate > _LARGEST_RATE  # then any fraction of it may be too, and kill every unit without diverging
    factors = [usual / rate for usual in (1e-1, 1e-2, 1e-3, 1e-4)] if is_absurd else [1e-1, 1e-2, 1e-3, 1e-4]
    for factor in factors if rate else ():
        better = trial(factor)
        if better.verdict == "fits":
            shortened = lab.rates.warm_up > LONGEST_WARM_UP
            return [
                LEARNING_RATE_TOO_HIGH.finding(
                    f"The learning rate is too high{', unless its warm-up makes up for it' * shortened}: the model "
                    f"fits at lr {rate * factor:.3g}, not at your {rate:.3g}, where "
                    f"{'the loss diverges' if baseline.verdict == 'diverges' else 'it learns nothing'}.",
                    ["lr"],
                    severity="info" if shortened else "warning",
                    evidence=_compared(baseline, better, f"at lr {rate * factor:.3g}"),
                    help=f"Lower the learning rate to {rate * factor:.3g} or less.",
                )
            ]
        if better.verdict != "diverges" and factor < 0.1 and not is_absurd:
            break
    return []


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
                    evidence=_compared(baseline, better, f"at lr {rate * factor:.3g}"),
                    help="Raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
                )
            ]
        if better.verdict == "diverges" or rate * factor >= 1:
            break
    return []


def _already_fits(lab: Lab) -> bool:
    """Whether the model starts clearly better than chance. A pretrained model is meant to move slowly."""
    term = lab.first.main
    if term is None or (found := bounds([term])) is None:
        return False
    floor, chance = found
    return term.mean - floor < 0.8 * (chance - floor)


def _weight_norm(lab: Lab) -> float:
    return math.hypot(*(p.detach().norm().item() for p in lab.program.optimized if p.ndim > 1))


def _was_falling(result: Fit) -> bool:
    return len(result.losses) > 1 and result.losses[-1] < result.losses[0]


def _compared(baseline: Fit, better: Fit, variation: str) -> dict[str, Any]:
    return {
        "first loss": baseline.goal.initial,
        "with your settings": baseline.final,
        variation: better.final,
        "ignoring the input": baseline.goal.chance if baseline.goal.known else None,
    }
