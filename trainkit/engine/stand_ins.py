"""Keeps the ranks in step when the user's step holds collectives, and their batches are not alike.

Ranks take their batches in rounds. In an uneven round, a rank with no batch or a short one waits while the first
rank with a full batch begins. If that one reaches a collective, the others join in: with a copy of its batch that has
no weight, or with their own samples repeated. If it reaches none, nothing is padded.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import nullcontext
from itertools import cycle, islice, zip_longest
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from trainkit.data import Batch, IndexedSource, Source, row_count, take_rows, tensors
from trainkit.findings import Code
from trainkit.parallel import collectives

if TYPE_CHECKING:
    from trainkit.engine.step import Step

STAND_IN_BATCH = Code(
    "stand-in-batch",
    severity="info",
    stage="training",
    means="the step communicates between the ranks, so a rank with no batch ran a stand-in, or one with a short batch "
    "repeated its samples. It is always `info`, and is given once.",
    measured="the ranks' batches differ in number or size, and the step then calls a collective. A stand-in is a copy "
    "of another rank's batch, with weight zero. A short batch is filled up only if the step gathers a row for each "
    "sample, since a gather needs one shape on all ranks.",
    fix="none. To avoid it, make the number of samples a multiple of the batch size times the number of ranks.",
    limits="the copies have no weight of their own, but the collective sees them: as negatives, or in statistics.",
    about_learning=False,
)


class Turn(NamedTuple):
    batch: Batch
    share: float = 1  # how much of it is real: 0 for a stand-in
    last: bool = False  # whether all ranks end on this turn, so that they may reduce their gradients during it


def turns(step: Step, batches: Sequence[Batch], source: Source, listen: bool) -> Generator[Turn, None, None]:
    """What this rank runs in place of `batches`. Every rank must call it. `listen` looks for collectives anyway."""
    strategy = step.strategy
    if strategy.ranks.is_alone:
        yield from map(Turn, batches)
        return
    reports = strategy.ranks.gather(([sample_count(batch, source) for batch in batches], strategy.gathers_samples))
    strategy.gathers_samples = any(gathers for _, gathers in reports)
    rounds = list(zip_longest(*(counts for counts, _ in reports)))
    if strategy.holds_collectives and not strategy.gathers_samples:  # then a short batch is as good as a full one
        rounds = [tuple(count and max(filter(None, counts)) for count in counts) for counts in rounds]
    listen = listen or any(len(set(counts)) > 1 for counts in rounds)
    for batch, counts in zip_longest(batches, rounds):
        if listen:
            yield from _Round(step, batch, counts, source).turns()
        else:
            yield Turn(batch, last=batch is batches[-1])


def sample_count(batch: Batch, source: Source | None) -> int:
    """The loader knows best, since a batch's first tensor may hold points or time steps."""
    if isinstance(source, IndexedSource) and source.order.batched and batch.indices:
        # With batch_size=1, a collate_fn may unwrap an item that is a whole batch.
        has_one_row = any(tensor.shape[:1] in ((), (1,)) for tensor in tensors(batch.data).values())
        if source.batch_size != 1 or has_one_row:
            return len(batch.indices)
    return max(row_count(batch.data), 1)


class _Round:
    def __init__(self, step: Step, batch: Batch | None, counts: Sequence[int | None], source: Source) -> None:
        self._step, self._strategy, self._batch, self._source = step, step.strategy, batch, source
        self._ranks, self._counts = step.strategy.ranks, counts
        self._full = max(filter(None, counts))
        self._leader = counts.index(self._full)
        self._settled = len(set(counts)) == 1
        # Copied now, since the step may change its batch in place.
        self._stand_in = batch.copy() if batch and None in counts and self._ranks.rank == self._leader else None
        self._fill = False

    def turns(self) -> Iterator[Turn]:
        batch, count = self._batch, self._counts[self._ranks.rank]
        if count != self._full:
            self._settle(needed=False)
        if batch is None:
            turn = self._stand_in and Turn(self._stand_in, 0)
        elif count and count < self._full and self._fill:
            turn = Turn(self._filled(batch, count), count / self._full)
        else:
            turn = Turn(batch)
        with collectives.listening(self._notice) if turn else nullcontext():
            yield from [turn] if turn else []
        self._settle(needed=False)

    def _notice(self, handed_over: list[Tensor]) -> None:
        # Pickled objects travel as bytes, and may be of any length.
        shapes = [tensor.shape for tensor in handed_over if tensor.ndim > 1 or tensor.dtype != torch.uint8]
        self._strategy.holds_collectives = True
        self._strategy.gathers_samples |= any(size % self._full == 0 for shape in shapes for size in shape)
        self._settle(needed=True)

    def _settle(self, needed: bool) -> None:
        """The leader tells the other ranks, once, whether it needs them."""
        if self._settled:
            return
        self._settled = True
        message = (self._stand_in, self._strategy.gathers_samples) if needed else (None, False)
        self._stand_in, self._fill = self._ranks.broadcast(message, self._leader)
        filled = self._fill and any(count and count < self._full for count in self._counts)
        if (self._stand_in or filled) and self._ranks.is_main:
            self._step.report_once(
                STAND_IN_BATCH.finding(
                    "The step communicates between the ranks, so all must run it together. A rank with no batch runs "
                    "a stand-in of weight zero"
                    + (", and one with a short batch repeats its samples." if self._fill else "."),
                    evidence={"split": self._source.split, "samples on each rank": [n or 0 for n in self._counts]},
                )
            )

    def _filled(self, batch: Batch, count: int) -> Batch:
        rows, source = list(islice(cycle(range(count)), self._full)), self._source
        if isinstance(source, IndexedSource) and batch.indices and len(batch.indices) == count:
            return source.fetch([batch.indices[row] for row in rows], batch.epoch, batch.number)
        return batch._replace(data=take_rows(batch.data, rows, count))
