"""How the script's run is laid out: its accumulation and its length. What is in doubt is left unknown."""

import ast
import itertools
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trainkit.analysis.places import is_users
from trainkit.attach.loops import counts_epochs, limits_of
from trainkit.attach.script import source
from trainkit.attach.script.cuts import Cut
from trainkit.attach.script.frames import Spot
from trainkit.attach.script.rounds import Round
from trainkit.data import length


class Loop(NamedTuple):
    laps: int | None  # that it is planned to make
    counts_epochs: bool
    is_limited: bool  # whether a count of steps may end it sooner


def accumulation(rounds: Sequence[Round]) -> int:
    """The commonest number of rounds from update to update. An epoch's last may have fewer, and a scaler skips some."""
    if any(each.in_closure for each in rounds[0].passes):
        return 1
    marks = [number for number, each in enumerate(rounds, 1) if any(one.stepped or one.by_hand for one in each.passes)]
    gaps = [after - before for before, after in itertools.pairwise(marks)] or marks
    piles_up = not all(each.passes[0].cleared for each in rounds)
    return max(statistics.multimode(gaps)) if gaps and piles_up else 1


def planned_epochs(spots: Sequence[Spot]) -> int | None:
    """`spots` are those of a backward."""
    for loop in _loops_around(spots):
        if loop.is_limited or loop.counts_epochs:
            return None if loop.is_limited else loop.laps
    return None


def planned_steps(cut: Cut, accumulate: int) -> tuple[int | None, int | None]:
    """In an epoch and in the run. They are rounded down, so that a schedule that just fits does not seem too short."""
    first = cut.trials[0].round.passes[0]
    loops, epochs = _loops_around(first.spots), planned_epochs(first.spots)
    inner = [loop.laps for loop in itertools.takewhile(lambda loop: not loop.counts_epochs, loops)]
    if inner == [None] and epochs and cut.loader is not None:
        inner = [length(cut.loader)]
    # With no loop over epochs, any further loop may start the training afresh, as one over seeds does.
    is_one_run = len(loops) == len(inner) and (len(inner) == 1 or inner[:-1] == [accumulate])
    is_open = first.in_closure or (not epochs and (not is_one_run or any(loop.is_limited for loop in loops)))
    if is_open or not (rounds := math.prod(laps or 0 for laps in inner)):
        return None, None
    may_skip = any(isinstance(node, ast.Continue) for node in source.nodes_in(cut.body.statements))
    steps = max(1, (rounds - may_skip) // accumulate)
    return steps if epochs and inner else None, steps * (epochs or 1)


def _loops_around(spots: Sequence[Spot]) -> list[Loop]:
    """The script's own, innermost first."""
    own = (spot for spot in spots if is_users(spot.code.co_filename))
    loops = [(loop, spot) for spot in own for loop in reversed(source.loops_at(spot.code, spot.line))]
    laps = [_laps(loop.iter, spot) if isinstance(loop, ast.For) else None for loop, spot in loops]
    return [_loop(loop, spot, count, laps) for (loop, spot), count in zip(loops, laps, strict=True)]


def _loop(loop: ast.For | ast.While, spot: Spot, laps: int | None, all_laps: list[int | None]) -> Loop:
    if isinstance(loop, ast.While):
        return Loop(None, "epoch" in ast.unparse(loop.test).lower(), is_limited=True)
    return Loop(laps, counts_epochs(loop), not all(_is_the_end(each, spot, all_laps) for each in limits_of(loop)))


def _is_the_end(limit: ast.Compare, spot: Spot, laps: list[int | None]) -> bool:
    """Whether it ends the loops just where they would end anyway, as a `max_steps` of epochs times batches does."""
    bound, innermost = limit.comparators[0], source.loops_at(spot.code, spot.line)[-1]
    if not isinstance(limit.ops[0], ast.GtE | ast.Gt | ast.Eq) or not isinstance(bound, ast.Name | ast.Attribute):
        return False
    own = ast.walk(innermost.target) if isinstance(innermost, ast.For) else ()
    is_index = any(isinstance(name, ast.Name) and name.id == ast.unparse(limit.left) for name in own)
    with suppress(Exception):
        return bool(_evaluated(bound, spot) == math.prod(each or 0 for each in (laps[:1] if is_index else laps)) > 0)
    return False


def _evaluated(node: ast.expr, spot: Spot) -> Any:
    return eval(compile(ast.Expression(node), spot.code.co_filename, "eval"), spot.globals | spot.locals)


def _laps(iterable: ast.expr, spot: Spot) -> int | None:
    with suppress(Exception):
        if isinstance(iterable, ast.Name | ast.Attribute):
            return length(_evaluated(iterable, spot))
        if isinstance(iterable, ast.Call):
            name = ast.unparse(iterable.func).rpartition(".")[2]
            if name in ("range", "trange"):
                return len(range(*(_evaluated(each, spot) for each in iterable.args)))
            if name in ("tqdm", "enumerate", "track"):
                return _laps(iterable.args[0], spot)
    return None
