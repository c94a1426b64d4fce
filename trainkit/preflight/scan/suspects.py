"""Collects the samples that fail a test, and names them by dataset index."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainkit.analysis.arrays import Array, Fields, Rows, arrays
from trainkit.data import Batch, IndexedSource, Source
from trainkit.preflight.scan.reading import keeps_rows
from trainkit.preflight.scan.survey import MOST_NAMED, in_order

_MOST_REFETCHED = 512


class Suspects:
    """`test` flags the elements, or the rows, of a batch that has `field`."""

    def __init__(self, source: Source, field: str, test: Callable[[Fields], Array]) -> None:
        self._source, self._field, self._test = source, field, test
        self.count = 0
        self.example: Rows | None = None
        self._flagged: list[tuple[Batch, list[Any]]] = []

    def see(self, rows: Rows) -> None:
        if self._field not in rows.fields or not (flags := self._test(rows.fields)).any():
            return
        self.example = self.example or rows
        guilty = np.flatnonzero(flags.reshape(rows.size, -1).any(1)).tolist() if rows.has_rows(flags) else []
        if self.count < MOST_NAMED:
            indices = [rows.ids[row] for row in guilty] if rows.ids else []
            self._flagged.append((rows.batch._replace(data=None), indices))
        self.count += len(guilty) or 1

    def named(self) -> tuple[list[Any], int]:
        """The samples that can be named, and how many there are in all."""
        source, found, spent = self._source, list[Any](), 0
        if not isinstance(source, IndexedSource):
            return [], self.count
        for ticket, indices in self._flagged:
            assert ticket.indices is not None
            if len(ticket.indices) == 1:
                found += indices or ticket.indices
            elif keeps_rows(source):
                found += indices
            elif (spent := spent + len(ticket.indices)) <= _MOST_REFETCHED:
                found += [i for i in ticket.indices if self._fails_alone(source, ticket, i)] or indices
        samples = in_order(found)
        complete = samples and spent <= _MOST_REFETCHED and self.count < MOST_NAMED
        return samples, len(samples) if complete else self.count

    def _fails_alone(self, source: IndexedSource, ticket: Batch, index: Any) -> bool:
        fields = arrays(source.fetch([index], ticket.epoch, ticket.number).data)
        return self._field in fields and bool(self._test(fields).any())
