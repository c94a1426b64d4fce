"""Keeps the ranks calling the same blocks. FSDP's collectives have no names, so it would mix two blocks' weights."""

import zlib
from collections import defaultdict
from datetime import timedelta

import torch
import torch.distributed as dist

from trainkit.parallel.fsdp import errors
from trainkit.parallel.fsdp.grid import Grid

Event = tuple[str, str]  # what a rank is about to do, and the path of the block or weight, if any
_FOR_EVER = timedelta(days=1)
_HOOKS_DONE = ("ends its callbacks", "")


class Order:
    """Remembers what has followed what. Where that has always been the same, a rank that keeps to it asks nobody."""

    def __init__(self, grid: Grid, stall_after: float | None) -> None:
        self._grid = grid
        self._patience = timedelta(seconds=stall_after / 5) if stall_after else _FOR_EVER
        self._followers: defaultdict[tuple[str, int, Event | None], set[Event]] = defaultdict(set)
        self._place: tuple[str, int, Event | None] = "", 0, None
        self._met_at = {_HOOKS_DONE}
        self.always_asks = True
        self.is_alone = False  # while this rank works by itself, and no collective is real

    def begin(self, kind: str) -> None:
        """A new pass."""
        self._place = kind, 0, None

    def outside_a_step(self, verb: str, path: str = "") -> None:
        """Here the other ranks may be anywhere, so they are asked each time."""
        event, rank = (verb, path), self._grid.ranks.rank
        if self.is_alone:
            raise errors.not_lent()
        # Where all have met before, one that is late is most likely slow.
        events = self._vote(event, _FOR_EVER if event in self._met_at else self._patience)
        if events is None or events:
            doing = {rank: each for rank, each in (events or {rank: event}).items() if each != _HOOKS_DONE}
            raise errors.on_some_ranks(_said(doing)[0])
        self._met_at.add(event)

    def end_hooks(self) -> None:
        """Tells a rank that still waits in a callback that this one will not join it."""
        self.outside_a_step(*_HOOKS_DONE)

    def reach(self, verb: str, path: str = "") -> None:
        """Call it before whatever communicates."""
        event, known = (verb, path), self._followers[self._place]
        all_ask = self.always_asks or len(known) != 1  # then one that does not answer is only slow
        if all_ask or event not in known:
            if (events := self._vote(event, _FOR_EVER if all_ask else self._patience)) is None:
                raise _differing({self._grid.ranks.rank: event}, usual=next(iter(known), ("does something else", "")))
            if events:
                raise _differing(events)
        known.add(event)
        self._place = self._place[0], self._place[1] + 1, event

    def _vote(self, event: Event, patience: timedelta) -> dict[int, Event] | None:
        """Two ranks that differ, if any do. None if the others do not answer, as they have seen no reason to ask."""
        mark = zlib.crc32(repr(event).encode())
        # Not integers, which stand_ins.py would take for the sizes that a user's step sends ahead of its tensors.
        marks = torch.tensor([mark, -mark], dtype=torch.float64, device="cpu")
        try:
            dist.all_reduce(marks, dist.ReduceOp.MAX, self._grid.votes, async_op=True).wait(patience)
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
            return None
        if marks.sum():
            events = [event] * self._grid.ranks.size
            dist.all_gather_object(events, event, self._grid.votes)
            other = next(rank for rank, each in enumerate(events) if each != events[0])
            return {0: events[0], other: events[other]}
        return {}


def _said(events: dict[int, Event]) -> list[str]:
    return [f"rank {rank} {' '.join(event).strip()}" for rank, event in events.items()]


def _differing(events: dict[int, Event], usual: Event | None = None) -> errors.ShardingError:
    said = _said(events)
    if usual is not None:
        said.append(f"another rank {' '.join(usual).strip()}, as in earlier passes")
    where = [path for _, path in (*events.values(), *filter(None, [usual])) if path]
    return errors.ShardingError(errors.blocks_differ(f"At the same point of a pass, {' and '.join(said)}.", where))
