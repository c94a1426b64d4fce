"""Tells a stream that gives every rank the same batches from one that gives each rank its own shard."""

from collections.abc import Sequence

from trainkit.data.batches import leaves, tensors
from trainkit.data.contents import checksum
from trainkit.data.source import Batch
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.values import has_values

_FULLY_COMPARED = 64  # batches in each epoch; after them, one in each window

Summary = list[tuple[int, int] | None]  # for each batch compared, checksums of its tensors and of the rest


def begin_differently(ranks: Ranks, first: Batch | None) -> bool:
    """The usual sign of shards, which needs no reading ahead."""
    own = None if first is None or first.error is not None else checksum(tensors(first.data))
    return len(set(ranks.gather(own)) - {None}) > 1


class Comparison:
    """Of what the ranks read in one epoch. Shards may begin alike, so it goes on until they differ."""

    def __init__(self) -> None:
        self._tensors_suffice = False

    def summary(self, batches: Sequence[Batch]) -> Summary:
        return [
            self._checksums(batch) if batch.error is None and (batch.number < _FULLY_COMPARED or not place) else None
            for place, batch in enumerate(batches)
        ]

    def differ(self, summaries: Sequence[Summary], batches: Sequence[Batch]) -> bool:
        """Takes each rank's summary, and this rank's batches. Every rank comes to the same answer."""
        if len(set(map(len, summaries))) > 1:
            return True
        loaded = [
            (batch, [checksums for checksums in row if checksums])
            for batch, *row in zip(batches, *summaries, strict=True)
            if None not in row
        ]
        if all(len(set(row)) == 1 for _, row in loaded):
            return False
        if any(len({of_tensors for of_tensors, _ in row}) > 1 for _, row in loaded):
            return True
        # Only the rest differs. Beside labels it is the samples. Beside inputs it is a note, such as the time.
        vary = len({row[0][0] for _, row in loaded}) == len(loaded)
        self._tensors_suffice = vary and any(_has_inputs(batch) for batch, _ in loaded)
        return not self._tensors_suffice

    def _checksums(self, batch: Batch) -> tuple[int, int]:
        found = tensors(batch.data)
        rest = {} if self._tensors_suffice else {name: leaf for name, leaf in leaves(batch.data) if name not in found}
        return checksum(found), checksum(rest)


def _has_inputs(batch: Batch) -> bool:
    """Whether a tensor has more different values than labels or a mask could have."""
    rows = (tensor for tensor in tensors(batch.data).values() if has_values(tensor) and tensor.ndim > 1)
    return any(len(tensor.real.float().unique()) > max(len(tensor), 2) for tensor in rows)
