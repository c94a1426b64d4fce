"""Keeps the ranks in step when the user's step holds collectives, and their batches are not alike.

Ranks take their batches in rounds. In an uneven round, a rank with no batch or a short one waits while the first
rank with a full batch begins. If that one reaches a collective, the others join in: with a copy of its batch that has
no weight, or with their own samples repeated. If it reaches none, nothing is padded.

A short batch is filled up from the start only if the step is known to gather its rows. Otherwise the ranks compare
sizes before each collective, and begin the round again if they differ.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from itertools import cycle, islice, zip_longest
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch

from trainkit.data import Batch, IndexedSource, Source, take_rows
from trainkit.engine.counting import sample_count
from trainkit.findings import Code
from trainkit.parallel import collectives
from trainkit.parallel.messages import gather_alike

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
    "sample, or a collective's size turns out to differ between the ranks.",
    fix="none. To avoid it, make the number of samples a multiple of the batch size times the number of ranks.",
    limits="the copies have no weight of their own, but the collective sees them: as negatives, or in statistics. A "
    "gathered matrix whose length is a multiple of the batch size is taken to hold samples.",
    about_learning=False,
)


_MOST_SIZES = 8  # dimensions in a shape that a step sends ahead of its tensor


class Again(BaseException):
    """All ranks leave the forward pass, and go on to their next turn. No `except Exception` in the step may stop it."""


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
    reports = gather_alike(strategy.ranks, ([sample_count(b, source) for b in batches], strategy.gathers_samples))
    strategy.gathers_samples = any(gathers for _, gathers in reports)
    rounds = list(zip_longest(*(counts for counts, _ in reports)))
    listen = listen or any(len(set(counts)) > 1 for counts in rounds)
    for batch, counts in zip_longest(batches, rounds):
        if listen:
            yield from _Round(step, batch, counts, source).turns()
        else:
            yield Turn(batch, last=batch is batches[-1])


class _Round:
    def __init__(self, step: Step, batch: Batch | None, counts: Sequence[int | None], source: Source) -> None:
        self._step, self._strategy, self._batch, self._source = step, step.strategy, batch, source
        self._ranks, self._counts = step.strategy.ranks, counts
        self._full = max(filter(None, counts))
        self._leader = counts.index(self._full)
        self._settled = len(set(counts)) == 1
        # Copied now, since the step may change its batch in place.
        self._stand_in = batch.copy() if batch and None in counts and self._ranks.rank == self._leader else None
        self._has_short = any(count and count < self._full for count in counts)
        self._fill = self._compares = self._again = self._has_sent_sizes = False

    def turns(self) -> Iterator[Turn]:
        count = self._counts[self._ranks.rank]
        if count != self._full:
            self._settle(needed=False)
        if batch := self._batch or self._stand_in:
            spare = batch.copy() if self._has_short else batch
            with collectives.listening(self._notice):
                yield self._turn(batch, count)
            if self._again:
                yield self._turn(spare, count)
        self._settle(needed=False)

    def _turn(self, batch: Batch, count: int | None) -> Turn:
        if count and count < self._full and self._fill:
            return Turn(self._filled(batch, count), count / self._full)
        return Turn(batch, 1 if count else 0)

    def _notice(self, collective: collectives.Collective) -> None:
        self._strategy.holds_collectives = True
        self._strategy.gathers_samples |= collective.gathers and self._sends_rows(collective)
        self._has_sent_sizes |= any(not t.is_floating_point() and t.numel() <= _MOST_SIZES for t in collective.sent)
        self._settle(needed=True)
        if self._compares and collective.size is not None and self._ranks.differ(lambda: collective.size):
            self._begin_again()

    def _sends_rows(self, collective: collectives.Collective) -> bool:
        if collective.size is None:  # nothing will be compared, so any sign of rows must do
            # Pickled objects travel as bytes, and may be of any length.
            shapes = [tensor.shape for tensor in collective.sent if tensor.ndim > 1 or tensor.dtype != torch.uint8]
            return any(size % self._full == 0 for shape in shapes for size in shape)
        # A vector may be a mean, and a step that has sent its sizes may pad for itself.
        return not self._has_sent_sizes and any(t.ndim > 1 and len(t) % self._full == 0 for t in collective.sent)

    def _begin_again(self) -> NoReturn:
        if self._step.activity != "forward":  # some gradients have been added by now
            raise RuntimeError(
                f"a collective in the backward pass needs batches of one size, but the ranks have {list(self._counts)} "
                "samples; set drop_last=True"
            )
        self._strategy.gathers_samples = self._fill = self._again = True
        self._compares = False
        self._report()
        raise Again

    def _settle(self, needed: bool) -> None:
        """The leader tells the other ranks, once, whether it needs them."""
        if self._settled:
            return
        self._settled = True
        message = (needed, self._stand_in, self._strategy.gathers_samples) if needed else (False, None, False)
        needed, self._stand_in, self._fill = self._ranks.broadcast(message, self._leader)
        self._compares = needed and self._has_short and not self._fill
        if self._stand_in or (self._fill and self._has_short):
            self._report()

    def _report(self) -> None:
        if self._ranks.is_main:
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
