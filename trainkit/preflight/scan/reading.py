"""Reads a split's batches as arrays, until they or a budget run out."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from torch.utils.data import default_collate

from trainkit.analysis.arrays import Rows, rows_of, sample_ids
from trainkit.data import Batch, IndexedSource, Source, length
from trainkit.preflight.scan.plan import SAMPLED, STREAM, WHOLE, Limits, plan

_MOST_ERRORS = 100


def keeps_rows(source: Source) -> bool:
    """Whether row n is sure to be the nth sample. A collate function may sort, mix or transpose."""
    return getattr(source.loader, "collate_fn", None) is default_collate


class Reader:
    """Yields each batch that loads. `salvage` gets the others, and may return the part that does."""

    def __init__(self, source: Source, seconds: float, salvage: Callable[[Batch], Batch | None]) -> None:
        self.source, self._salvage = source, salvage
        self._deadline = time.monotonic() + seconds
        self.total = length(source.dataset) if isinstance(source, IndexedSource) else None
        self.read = 0  # rows, counting a sample as often as it was drawn
        self.limit: str | None = None  # what ended the scan early: "size", "time" or "errors"
        self._tried: set[str] = set()

    @property
    def scanned(self) -> int:
        """Distinct samples, those that failed to load included."""
        return len(self._tried) or self.read

    def __iter__(self) -> Iterator[Rows]:
        (limits, loaded), errors, spent = self._open(), 0, 0
        with closing(loaded):
            for count, batch in enumerate(loaded):
                if count >= limits.batches or self.read >= limits.samples or spent >= limits.bytes:
                    self.limit = "size"
                    return
                if errors >= _MOST_ERRORS or (count and time.monotonic() > self._deadline):
                    self.limit = "errors" if errors >= _MOST_ERRORS else "time"
                    return
                errors += batch.error is not None
                self._tried.update(map(repr, sample_ids(batch) or ()))
                if (whole := batch if batch.error is None else self._salvage(batch)) is not None:
                    rows = rows_of(whole)
                    self.read += rows.size
                    spent += sum(array.nbytes for array in rows.fields.values())
                    yield rows

    def _open(self) -> tuple[Limits, Generator[Batch, None, None]]:
        source = self.source
        if isinstance(source, IndexedSource):
            tickets, whole = plan(source)
            self.limit = None if whole else "size"
            return WHOLE if whole else SAMPLED, _loaded(source, tickets)
        if isinstance(source.loader, list | tuple):
            return WHOLE, (Batch(0, number, None, data) for number, data in enumerate(source.loader))
        return STREAM, _peeked(source)


def _loaded(source: IndexedSource, tickets: list[Batch]) -> Generator[Batch, None, None]:
    source.set_epoch(0)
    try:
        yield from source.load(tickets)
    finally:
        source.close()


def _peeked(source: Source) -> Generator[Batch, None, None]:
    done = 0
    while fresh := source.peek(done + max(1, done // 4))[done:]:
        done += len(fresh)
        yield from fresh
