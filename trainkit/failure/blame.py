"""Finds the guilty samples of a batch: by looking at them, or by experiment on subsets."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from trainkit.data import Batch, IndexedSource, Source, batches, length
from trainkit.failure.attempt import Attempt, Failure

_MOST_TRIALS = 100


class Blame(NamedTuple):
    rows: list[int]  # in the batch
    reason: str


def size_of(batch: Batch) -> int:
    """An unbatched loader has one index for a whole batch, and then that is the sample."""
    return len(batch.indices) if batch.indices is not None else batches.row_count(batch.data)


def rows_where(flags: Tensor, batch: Batch) -> list[int]:
    """The samples that have a flagged element, along the field's first axis of the batch's size."""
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


def by_experiment(attempt: Attempt, batch: Batch, failure: Failure, source: Source | None) -> Blame:
    size = size_of(batch)
    if isinstance(source, IndexedSource) and (others := other_indices(source, batch, 2 * size)):
        controls = [source.fetch(part, batch.epoch, batch.number) for part in (others[:size], others[-size:])]
        if all(failure.is_like(attempt([control])) for control in controls):
            return Blame([], "no sample is to blame: batches of other samples fail in the same way")
        if size == 1:
            return Blame([0], "found by experiment: other samples pass")
    cuts: list[Callable[[list[int]], Batch]] = [
        lambda rows: batch._replace(data=batches.take_rows(batch.data, rows, size))
    ]
    if isinstance(source, IndexedSource):  # collating may have spread the fault, as padding or a dtype
        cuts.append(lambda rows: source.fetch([(batch.indices or [])[row] for row in rows], *batch[:2]))
    for cut in cuts:
        search = _Search(attempt, failure, cut, size)
        if rows := search.guilty():
            without = "the batch passes without" if search.cleared else "there may be more than"
            return Blame(rows, f"found by experiment: {without} {'it' if len(rows) == 1 else 'them'}")
    return Blame([], "no sample is to blame: leaving samples out does not make the batch pass")


class _Search:
    def __init__(self, attempt: Attempt, failure: Failure, cut: Callable[[list[int]], Batch], size: int) -> None:
        self._attempt, self._failure, self._cut, self._size = attempt, failure, cut, size
        self._known: dict[tuple[int, ...], bool] = {}
        self.cleared = False

    def guilty(self) -> list[int]:
        rest, found = list(range(self._size)), list[int]()
        while len(self._known) < _MOST_TRIALS and len(found) <= self._size / 2:
            if not self._fails(rest):
                self.cleared = True
                return sorted(found)
            found += self._smallest(rest, [])
            rest = [row for row in rest if row not in found]
            if not rest:
                return []
        # Cut short. The ones found count only if some other sample was seen to pass.
        return sorted(found) if len(found) <= self._size / 2 and not all(self._known.values()) else []

    def _smallest(self, rows: list[int], kept: list[int]) -> list[int]:
        """The fewest of `rows` that fail beside `kept`. Some fail only together, as duplicates may."""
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
        if key not in self._known:
            outcome = self._attempt([self._cut(list(key))])
            if outcome is not None and not self._failure.is_like(outcome):  # it needs a full batch
                outcome = self._attempt([self._cut(filled(key, self._size))])
            self._known[key] = self._failure.is_like(outcome)
        return self._known[key]


def filled(rows: Sequence[int], size: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(rows), size))
