"""Keeps the ranks calling the same blocks. FSDP's collectives have no names, so it would mix two blocks' weights."""

import zlib
from collections import defaultdict
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainkit.parallel.fsdp import errors
from trainkit.parallel.fsdp.grid import Grid

Event = tuple[str, str]  # what a rank is about to do, and the path of the block or weight, if any
_FOR_EVER = timedelta(days=1)
_HOOKS_DONE = ("ends its callbacks", "")


class _Vote(NamedTuple):
    event: Event
    may_lead: bool
    writes: int


class Order:
    """Remembers what has followed what. Where that has always been the same, a rank that keeps to it asks nobody."""

    def __init__(self, grid: Grid, stall_after: float | None) -> None:
        self._grid = grid
        self._patience = timedelta(seconds=stall_after / 5) if stall_after else _FOR_EVER
        self._followers: defaultdict[tuple[str, int, Event | None], set[Event]] = defaultdict(set)
        self._place: tuple[str, int, Event | None] = "", 0, None
        self._answered: set[Event] = set()
        self.writes = 0  # by callbacks, to sharded weights and their gradients
        self.always_asks, self.is_in_pass = True, False
        self.is_alone = False  # while this rank works by itself, and no collective is real

    @property
    def is_between_passes(self) -> bool:
        """False during a backward pass too, since checkpointing calls blocks again there."""
        return not self.is_in_pass and torch._C._current_graph_task_id() < 0

    def begin(self, kind: str) -> None:
        """A new pass."""
        self._place = kind, 0, None

    def outside_a_step(self, verb: str, path: str = "", may_lead: bool = False) -> bool:
        """Here the other ranks may be anywhere, so they are asked each time. Returns whether they will follow it."""
        event, rank = (verb, path), self._grid.ranks.rank
        if self.is_alone:
            raise errors.not_lent()
        # Where all have answered before, one that is late is most likely slow.
        votes = self._vote(event, _FOR_EVER if event in self._answered else self._patience, may_lead)
        if votes is None or (votes and _leader(votes) != rank):
            raise errors.on_some_ranks(_said({rank: event})[0])
        self._answered.add(event)
        return bool(votes)

    def end_hooks(self) -> int | None:
        """Returns once all ranks have left their callbacks, or with one that needs this rank to follow it."""
        while votes := self._vote(_HOOKS_DONE, _FOR_EVER):
            if (leader := _leader(votes)) is not None:  # or else that rank raises
                return leader
        return None

    def reach(self, verb: str, path: str = "") -> None:
        """Call it before whatever communicates."""
        event, known = (verb, path), self._followers[self._place]
        all_ask = self.always_asks or len(known) != 1  # then one that does not answer is only slow
        if all_ask or event not in known:
            if (votes := self._vote(event, _FOR_EVER if all_ask else self._patience)) is None:
                raise _differing({self._grid.ranks.rank: event}, usual=next(iter(known), ("does something else", "")))
            if votes:
                other = next(rank for rank, vote in enumerate(votes) if vote.event != votes[0].event)
                raise _differing({0: votes[0].event, other: votes[other].event})
        known.add(event)
        self._place = self._place[0], self._place[1] + 1, event

    def _vote(self, event: Event, patience: timedelta, may_lead: bool = False) -> list[_Vote] | None:
        """Each rank's, if they differ. None if the others do not answer, since they have seen no reason to ask."""
        mark = zlib.crc32(repr(event).encode())
        # Not integers, which stand_ins.py would take for the sizes that a user's step sends ahead of its tensors.
        marks = torch.tensor([mark, -mark], dtype=torch.float64, device="cpu")
        try:
            dist.all_reduce(marks, dist.ReduceOp.MAX, self._grid.votes, async_op=True).wait(patience)
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
            return None
        if not marks.sum():
            return []
        votes = [_Vote(event, may_lead, self.writes)] * self._grid.ranks.size
        dist.all_gather_object(votes, votes[0], self._grid.votes)
        return votes


def _leader(votes: list[_Vote]) -> int | None:
    """The one rank that is still in a callback. Its view of the weights is torn if the others have changed theirs."""
    first, *others = (rank for rank, vote in enumerate(votes) if vote.event != _HOOKS_DONE)
    return first if votes[first].may_lead and not others and len({vote.writes for vote in votes}) == 1 else None


def _said(events: dict[int, Event]) -> list[str]:
    return [f"rank {rank} {' '.join(event).strip()}" for rank, event in events.items()]


def _differing(events: dict[int, Event], usual: Event | None = None) -> errors.ShardingError:
    said = _said(events)
    if usual is not None:
        said.append(f"another rank {' '.join(usual).strip()}, as in earlier passes")
    where = [path for _, path in (*events.values(), *filter(None, [usual])) if path]
    return errors.ShardingError(errors.blocks_differ(f"At the same point of a pass, {' and '.join(said)}.", where))
