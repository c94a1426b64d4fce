"""What moves the script's learning rate: a scheduler that preflight can play, or lines of its own."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch.optim import Optimizer

from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Pass
from trainkit.engine import plateau_in


class Schedules(NamedTuple):
    schedulers: list[Any]  # those that preflight can play
    every: Literal["step", "epoch"]
    is_known: bool  # whether the optimizers' rates, with those, are the ones that the run will have


def find_schedules(optimizers: Sequence[Optimizer], recording: Recording) -> Schedules:
    """Call it with the first state restored. Where the rate cannot be foreseen, it sets the likeliest one."""
    first, groups = recording.first, [optimizer.param_groups for optimizer in optimizers]
    own = [s for s in first.schedulers if any(s.optimizer.param_groups is each for each in groups)]
    parts = {id(part) for scheduler in own for part in getattr(scheduler, "_schedulers", ())}
    outermost = [scheduler for scheduler in own if id(scheduler) not in parts and not plateau_in(scheduler)]
    cadences = {scheduler: _cadence(scheduler, recording.passes) for scheduler in outermost}
    every: Literal["step", "epoch"] = "step" if "step" in cadences.values() else "epoch"
    played = [scheduler for scheduler, cadence in cadences.items() if cadence == every]
    is_known = True
    for optimizer in optimizers:
        if not any(scheduler.optimizer.param_groups is optimizer.param_groups for scheduler in played):
            is_known &= _set_rates(optimizer, recording.progress.rates.get(optimizer, []))
    return Schedules(played, every, is_known)


def _cadence(scheduler: Any, passes: Sequence[Pass]) -> str | None:
    counted = [each for each in passes if scheduler in each.ticks]
    moves = [
        (after.ticks[scheduler] - before.ticks[scheduler], before, after.epoch > before.epoch)
        for before, after in itertools.pairwise(counted)
    ]
    groups = scheduler.optimizer.param_groups
    updates = sum(any(o.param_groups is groups for o in before.stepped) for _, before, _ in moves)
    ticks, epochs = sum(move[0] for move in moves), sum(move[2] for move in moves)
    if any(move[0] not in (0, 1) for move in moves) or not ticks:
        return None
    if ticks == updates > 1:
        return "step"
    return "epoch" if ticks == epochs < updates else None


def _set_rates(optimizer: Optimizer, seen: list[list[float]]) -> bool:
    """Returns whether they are sure to be the run's. A warm-up that is written by hand has shown only its start."""
    is_sure = True
    for number, group in enumerate(optimizer.param_groups):
        rates = [each[number] for each in seen if len(each) > number]
        if not rates or group.get("lr") is None:
            continue
        planned = float(group.get("initial_lr") or optimizer.defaults.get("lr") or 0)
        is_rising = rates[-1] > rates[0] and rates[-1] == max(rates)
        is_waiting = max(rates) < planned / 2 and ("initial_lr" in group or max(rates) < planned / 10)
        is_sure &= not (is_rising or is_waiting)
        # A rate of 1 is a placeholder that a formula multiplies.
        group["lr"] = max(*rates, planned) if (is_rising or is_waiting) and planned != 1 else max(rates)
    return is_sure
