"""Finds the samples that make a batch fail, from their values or by running the step on subsets of the batch."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from trainkit.data import Batch, IndexedSource, Source, batches, length
from trainkit.failure.attempt import Attempt, Failure

_MAX_TRIALS = 100


def size_of(batch: Batch) -> int:
    """The number of samples. With batch_size=None, one index gives a whole batch, which counts as one sample."""
    return len(batch.indices) if batch.indices is not None else batches.row_count(batch.data)


def rows_where(flags: Tensor, batch: Batch) -> list[int]:
    """The rows that have a true flag. The first axis that is as long as the batch is taken as the batch axis."""
    size = size_of(batch)
    if size == 1:
        return [0]
    if size not in flags.shape:
        return []
    by_row = flags.movedim(flags.shape.index(size), 0).reshape(size, -1)
    return by_row.any(1).nonzero().flatten().tolist()


def other_indices(source: IndexedSource, batch: Batch, count: int) -> list[int]:
    taken = set(map(repr, batch.indices or ()))
    others = (i for i in range(length(source.dataset) or 0) if repr(i) not in taken and i not in source.skip)
    return list(itertools.islice(others, count))


def by_experiment(attempt: Attempt, batch: Batch, failure: Failure, source: Source | None) -> tuple[list[int], str]:
    """Returns the rows of the batch that cause the failure, and a sentence on how that is known."""
    size = size_of(batch)
    if isinstance(source, IndexedSource) and (others := other_indices(source, batch, 2 * size)):
        controls = [source.fetch(part, batch.epoch, batch.number) for part in (others[:size], others[-size:])]
        if all(failure.is_like(attempt([control])) for control in controls):
            return [], "no sample is to blame: batches of other samples fail in the same way"
        if size == 1:
            return [0], "found by experiment: other samples pass"
    # Two ways to make a batch of some rows: slice the collated batch, or fetch those samples again.
    subsetters: list[Callable[[list[int]], Batch]] = [
        lambda rows: batch._replace(data=batches.take_rows(batch.data, rows, size))
    ]
    if isinstance(source, IndexedSource):  # collating can spread one sample's fault, through padding or a dtype
        subsetters.append(
            lambda rows: source.fetch([(batch.indices or [])[row] for row in rows], batch.epoch, batch.number)
        )
    for subset in subsetters:
        search = _Search(attempt, failure, subset, size)
        if rows := search.failing_rows():
            without = "the batch passes without" if search.rest_passes else "there may be more than"
            return rows, f"found by experiment: {without} {'it' if len(rows) == 1 else 'them'}"
    return [], "no sample is to blame: leaving samples out does not make the batch pass"


class _Search:
    def __init__(self, attempt: Attempt, failure: Failure, subset: Callable[[list[int]], Batch], size: int) -> None:
        self._attempt, self._failure, self._subset, self._size = attempt, failure, subset, size
        self._failed: dict[tuple[int, ...], bool] = {}
        self.rest_passes = False  # whether the batch passed without the rows that were found

    def failing_rows(self) -> list[int]:
        # Bisect for a failing subset, remove it, and repeat. If over half the batch fails, the data is not the cause.
        rest, found = list(range(self._size)), list[int]()
        while len(self._failed) < _MAX_TRIALS and len(found) <= self._size / 2:
            if not self._fails(rest):
                self.rest_passes = True
                return sorted(found)
            found += self._smallest(rest, [])
            rest = [row for row in rest if row not in found]
            if not rest:
                return []
        # The search gave up. The rows found count only if some subset was seen to pass.
        return sorted(found) if len(found) <= self._size / 2 and not all(self._failed.values()) else []

    def _smallest(self, rows: list[int], kept: list[int]) -> list[int]:
        """The fewest of `rows` that fail when added to `kept`. Some, such as duplicates, fail only together."""
        if len(rows) == 1:
            return rows
        left, right = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        for half in (left, right):
            if self._fails(half + kept):
                return self._smallest(half, kept)
        left = self._smallest(left, right + kept)
        return left + self._smallest(right, left + kept)

    def _fails(self, rows: Sequence[int]) -> bool:
        key = tuple(sorted(rows))
        if key not in self._failed:
            outcome = self._attempt([self._subset(list(key))])
            if outcome is not None and not self._failure.is_like(outcome):  # the step may need a full batch
                outcome = self._attempt([self._subset(repeat_to_size(key, self._size))])
            self._failed[key] = self._failure.is_like(outcome)
        return self._failed[key]


def repeat_to_size(rows: Sequence[int], size: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(rows), size))
