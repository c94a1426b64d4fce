"""Trains on a few real batches and, if that goes badly, varies one setting at a time to see what mends it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainkit.analysis.terms import bounds
from trainkit.findings import Finding
from trainkit.preflight.budget import OutOfTime
from trainkit.preflight.fitting import Fit, Goal, fit
from trainkit.preflight.lab import LONGEST_WARM_UP, Lab

_STEPS, _SAMPLES = 100, 64
_LEARNS = 0.5  # the progress that clears the user's settings, or that a variation must make
_FAILS = 0.2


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
                Finding(
                    "weight-decay-too-high", "warning", lab.stage,
                    f"The weight decay of {decay:.3g} is too large and drives the weights to zero: the model "
                    "fits without it, and not with it.",
                    ["weight_decay"], evidence=_compared(yours, better, "without weight decay"),
                    help="Lower weight_decay. About 1e-4 is usual for SGD and Adam, and 1e-2 for AdamW.",
                )
            ]  # fmt: skip
    for factor in (1e-1, 1e-2, 1e-3, 1e-4) if rate else ():
        better = trial(factor)
        if better.verdict == "fits":
            hurried = lab.rates.warm_up > LONGEST_WARM_UP
            return [
                Finding(
                    "learning-rate-too-high", "info" if hurried else "warning", lab.stage,
                    f"The learning rate is too high{', unless its warm-up makes up for it' * hurried}: the model "
                    f"fits at lr {rate * factor:.3g}, not at your {rate:.3g}, where "
                    f"{'the loss diverges' if yours.verdict == 'diverges' else 'it learns nothing'}.",
                    ["lr"], evidence=_compared(yours, better, f"at lr {rate * factor:.3g}"),
                    help=f"Lower the learning rate to {rate * factor:.3g} or less.",
                )
            ]  # fmt: skip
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
                Finding(
                    "learning-rate-too-low", "warning" if futile and factor > 100 else "info", lab.stage,
                    f"The learning rate is too low: the model fits at lr {rate * factor:.3g}, while at your "
                    f"{rate:.3g} the loss hardly moves.",
                    ["lr"], evidence=_compared(yours, better, f"at lr {rate * factor:.3g}"),
                    help="Raise the learning rate. A scheduler's function gives a factor, not the rate itself.",
                )
            ]  # fmt: skip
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
