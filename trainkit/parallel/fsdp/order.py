"""Keeps the ranks calling the same blocks. FSDP's collectives have no names, so it would mix two blocks' weights."""

import zlib
from collections import defaultdict
from datetime import timedelta

import torch
import torch.distributed as dist

from trainkit.parallel.fsdp.errors import BLOCKS_DIFFER, ShardingError, blocks_differ
from trainkit.parallel.fsdp.grid import Grid

Event = tuple[str, str]  # what a rank is about to do, and the path of the block or weight, if any


class Order:
    """Remembers what has followed what. Where that has always been the same, a rank that keeps to it asks nobody."""

    def __init__(self, grid: Grid, stall_after: float | None) -> None:
        self._grid = grid
        self._patience = timedelta(seconds=stall_after / 5) if stall_after else timedelta(days=1)
        self._followers: defaultdict[tuple[str, int, Event | None], set[Event]] = defaultdict(set)
        self._place: tuple[str, int, Event | None] = "", 0, None
        self.always_asks = True

    def begin(self, kind: str) -> None:
        """A new pass."""
        self._place = kind, 0, None

    def begin_outside_a_step(self, path: str) -> None:
        """Here the other ranks may be anywhere, so they are asked each time."""
        if not self._vote(("calls", path)):
            message = f"Rank {self._grid.ranks.rank} calls the model between steps, and the other ranks do not."
            hint = "Call it on every rank, or on the first inside run.with_whole_model."
            raise ShardingError(BLOCKS_DIFFER.finding(f"{message} They hold the rest of its weights.", help=hint))
        self.begin(f"outside {path}")

    def reach(self, verb: str, path: str = "") -> None:
        """Call it before whatever communicates."""
        event, known = (verb, path), self._followers[self._place]
        if (self.always_asks or known != {event}) and not self._vote(event):
            usual = next(iter(known), ("does something else", ""))
            raise _differing({self._grid.ranks.rank: event}, usual)
        known.add(event)
        self._place = self._place[0], self._place[1] + 1, event

    def _vote(self, event: Event) -> bool:
        """False if the others do not answer, since they have seen no reason to ask."""
        mark = zlib.crc32(repr(event).encode())
        # Not integers, which stand_ins.py would take for the sizes that a user's step sends ahead of its tensors.
        marks = torch.tensor([mark, -mark], dtype=torch.float64, device="cpu")
        try:
            dist.all_reduce(marks, dist.ReduceOp.MAX, self._grid.votes, async_op=True).wait(self._patience)
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
            return False
        if marks.sum():
            events = [event] * self._grid.ranks.size
            dist.all_gather_object(events, event, self._grid.votes)
            other = next(rank for rank, each in enumerate(events) if each != events[0])
            raise _differing({0: events[0], other: events[other]})
        return True


def _differing(events: dict[int, Event], usual: Event | None = None) -> ShardingError:
    said = [f"rank {rank} {' '.join(event).strip()}" for rank, event in events.items()]
    if usual is not None:
        said.append(f"another rank {' '.join(usual).strip()}, as in earlier passes")
    where = [path for _, path in (*events.values(), *filter(None, [usual])) if path]
    return ShardingError(blocks_differ(f"At the same point of a pass, {' and '.join(said)}.", where))
