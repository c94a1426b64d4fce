"""How the script's run is laid out: its accumulation, its length, and what moves its learning rate."""

import ast
import itertools
import math
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from torch.optim import Optimizer

from trainkit.analysis.places import is_users
from trainkit.attach.script import source
from trainkit.attach.script.frames import Spot
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Pass, Round
from trainkit.data import length
from trainkit.engine import plateau_in

_EPOCH, _EPOCHS = re.compile(r"\w*epoch\w*|e|ep", re.I), re.compile(r"range\([^*]*epochs\b[^*]*\)", re.I)


class Loop(NamedTuple):
    laps: int | None  # that it is planned to make; None also if a count of steps may end it sooner
    counts_epochs: bool


class Schedules(NamedTuple):
    schedulers: list[Any]  # those that preflight can play
    every: Literal["step", "epoch"]
    is_known: bool  # whether the optimizers' rates, with those, are the ones that the run will have


def accumulation(rounds: Sequence[Round]) -> int:
    """The commonest number of rounds from update to update. An epoch's last may have fewer, and a scaler skips some."""
    if any(each.in_closure for each in rounds[0].passes):
        return 1
    marks = [number for number, each in enumerate(rounds, 1) if any(one.stepped or one.by_hand for one in each.passes)]
    gaps = [after - before for before, after in itertools.pairwise(marks)] or marks
    piles_up = not all(each.passes[0].cleared for each in rounds)
    return max(statistics.multimode(gaps)) if gaps and piles_up else 1


def loops_around(spots: Sequence[Spot]) -> list[Loop]:
    """The script's loops that a backward is in, innermost first."""
    own = (spot for spot in spots if is_users(spot.code.co_filename))
    return [_loop(loop, spot) for spot in own for loop in reversed(source.loops_at(spot.code, spot.line))]


def planned_epochs(loops: Sequence[Loop]) -> int | None:
    return next((loop.laps for loop in loops if loop.counts_epochs), None)


def planned_rounds(loops: Sequence[Loop], batches: int | None, accumulate: int) -> tuple[int | None, int | None]:
    """In an epoch and in the run, where they are known. `batches` are the loader's, if the loop goes through one."""
    epochs = planned_epochs(loops)
    inner = [loop.laps for loop in itertools.takewhile(lambda loop: not loop.counts_epochs, loops)]
    known = math.prod(laps or 0 for laps in inner) or None
    if epochs is not None:
        per_epoch = batches if batches and len(inner) == 1 and known in (None, batches) else known
        return (per_epoch, per_epoch * epochs) if inner and per_epoch else (None, None if inner else epochs)
    # Any further loop may start the training afresh, as one over seeds does.
    is_whole = len(loops) == 1 or (len(loops) == 2 and loops[0].laps == accumulate > 1)
    return batches, known if is_whole and not any(loop.counts_epochs for loop in loops) else None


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


def _loop(loop: ast.For | ast.While, spot: Spot) -> Loop:
    if isinstance(loop, ast.While):
        return Loop(None, "epoch" in ast.unparse(loop.test).lower())
    counts_epochs = bool(_EPOCH.fullmatch(ast.unparse(loop.target)) or _EPOCHS.search(ast.unparse(loop.iter)))
    return Loop(None if _has_limit(loop) else _laps(loop.iter, spot), counts_epochs)


def _laps(iterable: ast.expr, spot: Spot) -> int | None:
    def evaluated(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), spot.code.co_filename, "eval"), spot.globals | spot.locals)

    with suppress(Exception):
        if isinstance(iterable, ast.Name | ast.Attribute):
            return length(evaluated(iterable))
        if isinstance(iterable, ast.Call):
            name = ast.unparse(iterable.func).rpartition(".")[2]
            if name in ("range", "trange"):
                return len(range(*map(evaluated, iterable.args)))
            if name in ("tqdm", "enumerate", "track"):
                return _laps(iterable.args[0], spot)
    return None


def _has_limit(loop: ast.stmt) -> bool:
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and any(isinstance(part, ast.Break | ast.Return) for part in node.body):
            compares = any(isinstance(part, ast.Compare) for part in ast.walk(node.test))
            if compares and re.search(r"step|iter|batch|update|token|\b(i|it|idx)\b", ast.unparse(node.test), re.I):
                return True
    return False
