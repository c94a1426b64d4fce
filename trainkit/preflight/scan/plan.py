"""Which batches the scan reads: all of them, or a sample spread over the dataset."""

import itertools
import random
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from trainkit.data import Batch, IndexedSource, Source, length


class Limits(NamedTuple):
    samples: int
    batches: int
    bytes: int


WHOLE = Limits(100_000, 10_000, 512 << 20)
SAMPLED = Limits(16_384, 2048, 256 << 20)  # a scan that cannot be complete gains little by being long
STREAM = Limits(1024, 64, 32 << 20)  # what is read from a stream stays in memory until it is trained on


def plan(source: IndexedSource) -> tuple[list[Batch], bool]:
    """The first epoch's batches, shuffled so that any part stands for the whole, and whether that is all."""
    lots, count = random.Random(0), source.batches_per_epoch() or 0
    whole = count <= WHOLE.batches and (count - 1) * (source.batch_size or 1) < WHOLE.samples
    tickets, planned = list[Batch](), 0
    for ticket in (not whole and _spread(source, lots)) or source.tickets(0):
        if planned >= WHOLE.samples or len(tickets) >= WHOLE.batches:
            whole = False
            break
        tickets.append(ticket)
        planned += len(ticket.indices or ())
    if whole and tickets:
        tickets += _undrawn(source, tickets, lots)
    lots.shuffle(tickets)
    return tickets, whole


def plain_sampler(source: IndexedSource) -> Any:
    """The sampler, if it is one of torch's that cover the whole dataset."""
    sampler = _sampler(source)
    plain = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    return sampler if plain and length(sampler) == length(source.dataset) else None


def is_reshuffled(source: Source) -> bool:
    """Whether the second epoch has other batches than the first. A stream is taken not to."""
    if not isinstance(source, IndexedSource):
        return False
    if (sampler := plain_sampler(source)) is not None:
        return getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
    first, second = ([t.indices for t in itertools.islice(source.tickets(epoch), 8)] for epoch in (0, 1))
    return first != second


def _sampler(source: IndexedSource) -> Any:
    batcher = source.order.sampler
    return batcher.sampler if source.order.batched and type(batcher) is BatchSampler else None


def _spread(source: IndexedSource, lots: random.Random) -> list[Batch] | None:
    """Batches like the sampler's, without its shuffle of the whole dataset, which takes seconds."""
    if (sampler := plain_sampler(source)) is None:
        return None
    total, size = len(sampler), source.batch_size or 1
    count = min(total // size, SAMPLED.batches, -(-SAMPLED.samples // size))
    numbers = lots.sample(range(total // size), count)
    if is_reshuffled(source):
        indices = lots.sample(range(total), count * size)
    else:
        indices = [number * size + row for number in numbers for row in range(size)]
    groups = ([i for i in indices[n * size : (n + 1) * size] if i not in source.skip] for n in range(count))
    return [Batch(0, number, group) for number, group in zip(numbers, groups, strict=True) if group]


def _undrawn(source: IndexedSource, tickets: list[Batch], lots: random.Random) -> list[Batch]:
    """Full batches of the samples that a later epoch will draw, after drop_last or drawing by weight."""
    sampler, size = _sampler(source), source.batch_size or 1
    if type(sampler) is WeightedRandomSampler and len(sampler.weights) <= WHOLE.samples:
        possible = set(sampler.weights.nonzero()[:, 0].tolist())
    elif plain_sampler(source) is not None and is_reshuffled(source):
        possible = set(range(len(sampler)))
    else:
        return []
    drawn = [index for ticket in tickets for index in ticket.indices or ()]
    left = sorted(possible - set(drawn) - source.skip)
    lots.shuffle(left)
    left += drawn[: -len(left) % size]
    starts = enumerate(range(0, len(left), size), tickets[-1].number + 1)
    return [Batch(0, number, left[start : start + size]) for number, start in starts]
