"""Iterable datasets and any other iterable of batches: read in order, with no indices.

A position's mark has an entry for the stream, or for each rank's shard of it: (batches read, state). Once the stream
has ended it is (batches read, state, state before the last batch), or None for a stream without a state.
"""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from trainkit.data.one_shot import FirstPass, may_be_one_shot
from trainkit.data.reading import Read, Reader, starting_at
from trainkit.data.repeats import FirstBatch
from trainkit.data.reuse import ReuseGuard
from trainkit.data.shards import Comparison, Summary, begin_differently
from trainkit.data.source import Batch, Position, Source, Window
from trainkit.findings import SettingsError, first_line, logger
from trainkit.parallel.messages import gather_alike
from trainkit.parallel.ranks import Ranks


class _Report(NamedTuple):
    """What a rank has read for one window."""

    size: int
    more: bool
    mark: Any
    death: str | None = None  # the error that has ended its stream
    summary: Summary | None = None


class StreamSource(Source):
    """Every rank reads the whole stream and keeps its share, unless the stream shards itself."""

    def __init__(self, loader: Any, ranks: Ranks, seed: int, split: str) -> None:
        super().__init__(loader, ranks, seed, split)
        self.first_batch = FirstBatch()
        self._reader = Reader(self, self.first_batch)
        self._first_pass = FirstPass(loader) if split == "val" and may_be_one_shot(loader, self.dataset) else None
        self._reuse = ReuseGuard(loader)
        self._peeked: deque[Read] = deque()
        self._after_peeked: Iterator[Read] | None = None
        self._stands_before: int | None = None  # the next epoch, if the stream has just been read to its end
        self._has_warned = False
        self.around_peek: Callable[[], AbstractContextManager[Any]] = nullcontext
        # Gets the number of a peeked batch that is about to be handed out, and how many are left.
        self.before_peeked: Callable[[int, int], None] = lambda number, left: None

    def peek(self, count: int) -> list[Batch]:
        known = [read.batch.copy() for read in itertools.islice(self._peeked, count) if not read.is_death]
        with self.around_peek():
            return [*known, *itertools.islice(self.ahead(), count - len(known))]

    def ahead(self) -> Iterator[Batch]:
        """Copies of the next batches. The originals are kept for training, since a stream may not restart."""
        if self._after_peeked is None:
            self._after_peeked = self._read(0)
        reads, peeked = self._after_peeked, self._peeked
        while self._reuse.read(reads, peeked):
            if not peeked[-1].is_death:
                yield peeked[-1].batch.copy()

    def reread(self, epoch: int, number: int) -> Batch:
        for read in self._read(epoch, number):
            return read.batch
        raise SettingsError(f"the {self.split} stream now ends before batch {number}")

    def windows(self, start: Position, accumulate: int) -> Generator[Window, None, None]:
        with self.sparing():
            yield from self._windows(start, accumulate)

    def close(self) -> None:
        self._peeked.clear()
        self._after_peeked = self._stands_before = None
        self._reader.close()

    def _windows(self, start: Position, accumulate: int) -> Iterator[Window]:
        rank, ranks, number = self.ranks.rank, self.ranks.size, start.batch
        saved = start.mark[rank % len(start.mark)] if start.mark else (0, None)
        final_mark = saved if start.batch and _has_ended(saved) else None
        queue = _Queue(self._reader, self._reuse, self._open(start, saved), final_mark)
        was_sharded = start.batch > 0 and len(start.mark or ()) > 1
        sharded = ranks > 1 and (was_sharded or begin_differently(self.ranks, queue.first()))
        comparison, has_states = Comparison(), False
        while True:
            share = accumulate if sharded else accumulate * ranks
            group, report = queue.look(share)
            reports = [report]
            if sharded:
                is_plain = _is_stateless(report.mark)
                reports = self.ranks.gather(report) if has_states else gather_alike(self.ranks, report, is_plain)
                has_states = not all(_is_stateless(report.mark) for report in reports)
            elif ranks > 1:
                reports = gather_alike(self.ranks, report._replace(mark=None, summary=comparison.summary(group)))
            self._raise_if_dead(reports, queue)
            if ranks > 1 and not sharded and _differ(comparison, reports, group):
                sharded = True
                self._mention_equal_start(number)
                continue
            if sharded:
                mine = [batch._replace(number=batch.number * ranks + rank) for batch in group]
            else:
                mine, reports = group[rank::ranks], [report]
            if not (size := sum(report.size for report in reports)):
                return
            queue.drop(len(group))
            number += size
            marks = [report.mark for report in reports]
            if not any(report.more for report in reports):
                self._stands_before = start.epoch + 1
                yield Window(mine, size, Position(start.epoch + 1, 0, marks if any(marks) else None))
                return
            yield Window(mine, size, Position(start.epoch, number, marks))

    def _raise_if_dead(self, reports: list[_Report], queue: "_Queue") -> None:
        """The error's own step has been skipped by now. To go on would drop the rest of the epoch."""
        note = f"This error has ended the {self.split} stream, so it cannot be skipped. Catch it inside the stream."
        if (error := queue.death()) is not None:
            logger.warning(note)
            raise error
        for rank, report in enumerate(reports):
            if report.death is not None:
                raise RuntimeError(f"the {self.split} stream of rank {rank} cannot go on after {report.death}")

    def _mention_equal_start(self, count: int) -> None:
        if count and self.ranks.is_main and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The %s stream gave every rank the same %d batches, which were used once. From there on it differs "
                "between ranks, so each rank uses all that it reads.",
                self.split,
                count,
            )

    def _open(self, start: Position, mark: Any) -> Iterator[Read]:
        peeked, rest = self._peeked, self._after_peeked
        self._peeked, self._after_peeked = deque(), None
        if _has_ended(mark):
            if mark is not None and (start.batch or self._stands_before != start.epoch):
                self._reader.finish(start.epoch if start.batch else start.epoch - 1, *mark)
            return iter(()) if start.batch else self._begin(start.epoch)
        done, state = mark
        if self._reader.takes(state, done):
            return self._read(start.epoch, done, state)
        if rest is not None and start.epoch == 0:
            return starting_at(done, itertools.chain(self._drain(peeked), rest))
        return self._read(start.epoch, done)

    def _drain(self, peeked: deque[Read]) -> Iterator[Read]:
        while peeked:
            self.before_peeked(peeked[0].batch.number, len(peeked))
            yield peeked.popleft()

    def _begin(self, epoch: int) -> Iterator[Read]:
        self._stands_before = None
        return self._reader.begin(epoch)

    def _read(self, epoch: int, first: int = 0, state: Any = None) -> Iterator[Read]:
        self._stands_before = None
        reads = self._reader.read(epoch, first, state)
        return reads if self._first_pass is None else self._first_pass.or_else(reads)


class _Queue:
    """What has been read and not yet handed out. It stays one batch ahead, to know which window is the last."""

    def __init__(self, reader: Reader, reuse: ReuseGuard, reads: Iterator[Read], final_mark: Any) -> None:
        self._reader, self._reuse, self._reads, self._final_mark = reader, reuse, reads, final_mark
        self._waiting: list[Read] = []

    def first(self) -> Batch | None:
        self.look(0)
        return self._waiting[0].batch if self._waiting else None

    def look(self, count: int) -> tuple[list[Batch], _Report]:
        while len(self._waiting) <= count and self._reuse.read(self._reads, self._waiting):
            pass
        group = [read for read in self._waiting[:count] if not read.is_death]
        more, mark = len(self._waiting) > len(group), self._final_mark
        if group:
            mark = (group[-1].batch.number + 1, group[-1].state)
            if not more:
                mark = self._final_mark = self._mark_at_end(group[-1])
        error = self.death()
        return [read.batch for read in group], _Report(len(group), more, mark, error and first_line(error))

    def _mark_at_end(self, last: Read) -> Any:
        if last.state is None:
            return None
        final = None if last.before is None else self._reader.final_state
        return last.batch.number + 1, last.state if final is None else final, last.before

    def drop(self, count: int) -> None:
        del self._waiting[:count]

    def death(self) -> Any:
        """The error that has ended the stream, once no batch is left before it."""
        return self._waiting[0].batch.error if self._waiting and self._waiting[0].is_death else None


def _differ(comparison: Comparison, reports: list[_Report], group: list[Batch]) -> bool:
    ends_differ = len({report.more for report in reports}) > 1
    return ends_differ or comparison.differ([report.summary or [] for report in reports], group)


def _is_stateless(mark: Any) -> bool:
    return mark is None or mark[1] is None


def _has_ended(mark: Any) -> bool:
    return mark is None or len(mark) == 3
