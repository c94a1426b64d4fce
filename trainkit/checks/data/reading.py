"""Reads a split's batches within a budget: all of them, or a sample spread over the dataset."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from trainkit import batches
from trainkit.checks.weights import has_values
from trainkit.data import Batch, IndexedSource, Source
from trainkit.data.source import length

Array = np.ndarray[Any, Any]
Fields = dict[str, Array]


class Budget(NamedTuple):
    samples: int
    batches: int
    bytes: int


WHOLE = Budget(100_000, 10_000, 512 << 20)
SAMPLED = Budget(16_384, 2048, 256 << 20)  # a scan that cannot be complete gains little by being long
STREAM = Budget(1024, 64, 32 << 20)  # what is read from a stream stays in memory until it is trained on


class Rows(NamedTuple):
    """A batch's numeric fields, as arrays on the host."""

    batch: Batch
    fields: Fields
    size: int
    ids: list[Any] | None  # the dataset index of each row

    def has_rows(self, array: Array) -> bool:
        return array.ndim > 0 and len(array) == self.size and array.size > 0


def arrays(data: Any) -> Fields:
    found = {}
    for name, leaf in batches.leaves(data):
        if isinstance(leaf, Tensor) and has_values(leaf):
            leaf = leaf.detach().cpu().resolve_conj()
            if leaf.is_complex():
                leaf = torch.view_as_real(leaf)
            found[name] = (leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf).numpy()
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size:
            found[name] = leaf
    return found


def rows_of(batch: Batch) -> Rows:
    fields, ids = arrays(batch.data), batch.indices
    if ids is not None and len(ids) == 1 and isinstance(ids[0], list):  # the dataset takes a list of indices
        ids = ids[0]
    sizes = [len(array) for array in fields.values() if array.ndim]
    if ids is not None and (len(ids) in sizes or not sizes):
        return Rows(batch, fields, len(ids), ids)
    return Rows(batch, fields, sizes[0] if sizes else 1, None)


def keeps_rows(source: Source) -> bool:
    """Whether row n of a batch is sure to be its nth sample. A collate function may sort, mix or transpose."""
    return getattr(source.loader, "collate_fn", None) is default_collate


class Reader:
    """Yields each batch that loads. `salvage` gets the others, and may return the part that does."""

    def __init__(self, source: Source, seconds: float, salvage: Callable[[Batch], Batch | None]) -> None:
        self.source, self._salvage = source, salvage
        self._deadline = time.monotonic() + seconds
        self.total = length(source.dataset) if isinstance(source, IndexedSource) else None
        self.read = 0
        self.limit: str | None = None  # what ended the scan early: "size", "time" or "errors"

    def __iter__(self) -> Iterator[Rows]:
        source, errors, spent = self.source, 0, 0
        if isinstance(source, IndexedSource):
            tickets = self._tickets(source)
            budget, loaded = SAMPLED if self.limit else WHOLE, _loaded(source, tickets)
        elif isinstance(source.loader, list | tuple):
            budget, loaded = WHOLE, (Batch(0, n, None, data) for n, data in enumerate(source.loader))
        else:
            budget, loaded = STREAM, _peeked(source)
        try:
            for count, batch in enumerate(loaded):
                if count >= budget.batches or self.read >= budget.samples or spent >= budget.bytes:
                    self.limit = "size"
                    return
                if errors >= 100 or (count and time.monotonic() > self._deadline):
                    self.limit = "errors" if errors >= 100 else "time"
                    return
                errors += batch.error is not None
                whole = batch if batch.error is None else self._salvage(batch)
                rows = None if whole is None else rows_of(whole)
                if rows is None or (rows.ids is None or whole is not batch) and batch.indices is not None:
                    self.read += len(batch.indices or ())
                else:
                    self.read += rows.size
                if rows is not None:
                    spent += sum(array.nbytes for array in rows.fields.values())
                    yield rows
        finally:
            loaded.close()

    def _tickets(self, source: IndexedSource) -> list[Batch]:
        """Batches of the first epoch, shuffled so that any part of them stands for the whole."""
        lots, tickets, planned = random.Random(0), [], 0
        count = source.batches_per_epoch()
        if count is None or count > WHOLE.batches or count * (source.batch_size or 1) > WHOLE.samples * 1.1:
            self.limit = "size"
        budget = SAMPLED if self.limit else WHOLE
        for ticket in (self.limit and _spread(source, lots)) or source.tickets(0):
            if planned >= budget.samples or len(tickets) >= budget.batches:
                self.limit = "size"
                break
            tickets.append(ticket)
            planned += len(ticket.indices or ())
        else:
            tickets += _dropped(source, tickets) if self.limit is None else []
        lots.shuffle(tickets)
        return tickets


def plain_sampler(source: IndexedSource) -> Any:
    """The sampler, if it is one of torch's that cover the whole dataset."""
    batcher = source.order.sampler
    sampler = batcher.sampler if type(batcher) is BatchSampler else None
    plain = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    return sampler if plain and length(sampler) == length(source.dataset) else None


def _spread(source: IndexedSource, lots: random.Random) -> list[Batch] | None:
    """Batches like the sampler's, without its shuffle of the whole dataset, which takes seconds."""
    if (sampler := plain_sampler(source)) is None:
        return None
    total, size = len(sampler), source.batch_size or 1
    count = min(total // size, SAMPLED.batches, -(-SAMPLED.samples // size))
    numbers = lots.sample(range(total // size), count)
    if _shuffles(sampler):
        indices = lots.sample(range(total), count * size)
    else:
        indices = [number * size + row for number in numbers for row in range(size)]
    groups = ([i for i in indices[n * size : (n + 1) * size] if i not in source.skip] for n in range(count))
    return [Batch(0, number, group) for number, group in zip(numbers, groups, strict=True) if group]


def _dropped(source: IndexedSource, tickets: list[Batch]) -> list[Batch]:
    """With drop_last, the samples that this epoch leaves out and the next will not, in a full batch."""
    if not tickets or not isinstance(sampler := plain_sampler(source), RandomSampler) or sampler.replacement:
        return []
    drawn = {index for ticket in tickets for index in ticket.indices or ()} | source.skip
    left = [index for index in range(len(sampler)) if index not in drawn]
    return [Batch(0, len(tickets), left + (tickets[0].indices or [])[len(left) :])] if left else []


def _loaded(source: IndexedSource, tickets: list[Batch]) -> Generator[Batch, None, None]:
    source._set_epoch(0, source.dataset)
    try:
        yield from source.load(tickets)
    finally:
        source.close()


def _peeked(source: Source) -> Generator[Batch, None, None]:
    done = 0
    while fresh := source.peek(done + max(1, done // 4))[done:]:
        done += len(fresh)
        yield from fresh


def is_reshuffled(source: Source) -> bool:
    """Whether the second epoch has other batches than the first. A stream is taken not to."""
    if not isinstance(source, IndexedSource):
        return False
    if (sampler := plain_sampler(source)) is not None:
        return _shuffles(sampler)
    first, second = ([t.indices for t in itertools.islice(source.tickets(epoch), 8)] for epoch in (0, 1))
    return first != second


def _shuffles(sampler: Any) -> bool:
    return getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
