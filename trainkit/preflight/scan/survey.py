"""What the scan remembers of a split: a few numbers for each sample, and sketches of the first thousand."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from trainkit.analysis.arrays import Array, Rows, arrays
from trainkit.analysis.roles import Roles, failure_of
from trainkit.data import Batch, IndexedSource, Source, file_of
from trainkit.engine import Step
from trainkit.findings import Severity, listed
from trainkit.preflight.scan.reading import Reader, keeps_rows
from trainkit.preflight.scan.sketch import Sketch

MOST_NAMED = 1000
_WIDEST_TARGET = 32


class Survey:
    def __init__(
        self, reader: Reader, roles: Roles, step: Step | None, first: Rows, train: Survey | None, severity: Severity
    ) -> None:
        self.reader, self.source, self.roles, self.step = reader, reader.source, roles, step
        self.severity = severity  # of a sample that would make a step fail
        self.by_row = by_row = _fields_by_row(self.source, first)
        self.inputs = [name for name in roles.inputs if name in by_row]
        self.target = roles.target if roles.target and roles.target.field in by_row else None
        self.first, self.sketch = first.batch, Sketch()
        self.ids: list[Any] = []  # these lists have an entry for each sample
        self.numbers: list[int] = []  # of its batch in the epoch
        self.digests: list[int] = []  # of its inputs
        self.extents: dict[str, list[Array]] = defaultdict(list)  # each input's least and greatest value
        self._targets: list[Array] = []
        padded = [] if keeps_rows(self.source) else self.inputs
        self._padding: dict[str, int] = {name: _padding(first.fields[name]) for name in padded}
        if train is not None:  # or equal samples would get different digests
            self._padding = train._padding

    def see(self, rows: Rows) -> None:
        inputs = {name: rows.fields.get(name, np.empty(0)) for name in self.inputs}
        if not all(map(rows.has_rows, inputs.values())):
            return
        self.ids += rows.ids or [None] * rows.size
        self.numbers += [rows.batch.number] * rows.size
        contents = []
        for name, array in inputs.items():
            flat = array.reshape(rows.size, -1)
            self.extents[name].append(np.stack([flat.min(1), flat.max(1)], 1).astype(np.float64))
            # Padding depends on the rest of the batch, so it is no part of a sample.
            flat = flat - self._padding[name] if self._padding.get(name) else flat
            contents.append([hash(row.tobytes().rstrip(b"\0")) for row in flat])
        self.digests += map(hash, zip(*contents, strict=True))
        self.sketch.add(inputs)
        if self.target and self.target.field in rows.fields:
            values = self.target.of(rows.fields)
            if rows.has_rows(values) and values.size <= _WIDEST_TARGET * rows.size:
                self._targets.append(values.reshape(rows.size, -1).astype(np.float64))

    @cached_property
    def targets(self) -> Array | None:
        """Each sample's target, where that is a few numbers."""
        if len({part.shape[1] for part in self._targets}) != 1:
            return None
        targets = np.concatenate(self._targets)
        return targets if len(targets) == len(self.ids) else None

    @cached_property
    def labels(self) -> Array | None:
        """Each sample's class, where it has one. NaN stands for ignored."""
        targets = self.targets
        if targets is None or self.target is None:
            return None
        if targets.shape[1] > 1:
            one_hot = np.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all()
            return targets.argmax(1).astype(float) if one_hot else None
        if self.target.kind != "class" and not np.isin(targets, (0, 1)).all():
            return None
        return np.where(targets[:, 0] == self.target.ignored, np.nan, targets[:, 0])

    @cached_property
    def once(self) -> Array:
        """The positions in the lists above that count each sample once, however often it was drawn."""
        keys = (position if index is None else repr(index) for position, index in enumerate(self.ids))
        return np.array(sorted({key: position for position, key in enumerate(keys)}.values()), dtype=int)

    def fails(self, batch: Batch) -> str | None:
        assert self.step is not None
        return failure_of(self.step, batch, training=self.source.split == "train")

    def named(self, positions: Any) -> list[Any]:
        """The dataset indices at these positions, if the collate function leaves rows where they are."""
        found = (self.ids[position] for position in positions) if keeps_rows(self.source) else ()
        return in_order([index for index in found if index is not None])


def in_order(indices: list[Any]) -> list[Any]:
    distinct = list({repr(index): index for index in indices}.values())
    return (sorted(distinct) if all(isinstance(i, int) for i in distinct) else distinct)[:MOST_NAMED]


def subject(source: Source, samples: list[Any], count: int = 0) -> str:
    """Such as `training samples 283 and 519`."""
    split, count = split_name(source), max(count, len(samples))
    if count == len(samples) <= 4:
        return f"{split} sample{'s' * (count > 1)} {listed(map(str, samples))}"
    some = f" ({', '.join(map(str, samples[:3]))}, ...)" if samples else ""
    return f"{count:,} {split} sample{'s' * (count > 1)}{some}"


def split_name(source: Source) -> str:
    return "training" if source.split == "train" else "validation"


def files(source: Source, samples: list[Any]) -> list[str]:
    return [file for index in samples[:4] if (file := file_of(source.dataset, index))]


def or_skip(source: Source, samples: list[Any]) -> str:
    """The end of a `help`: how to train without these samples meanwhile."""
    if source.split != "train" or not 0 < len(samples) <= 10 or not all(type(i) is int for i in samples):
        return ""
    skipped = sorted({*samples, *getattr(source, "skip", ())})
    return f" To leave them out, pass skip_samples=[{','.join(map(str, skipped))}]."


def _fields_by_row(source: Source, first: Rows) -> set[str]:
    """The fields with a row for each sample. A [time, batch] field can have that length by chance."""
    names = {name for name, array in first.fields.items() if first.has_rows(array)}
    if isinstance(source, IndexedSource) and not keeps_rows(source) and first.ids and first.size > 2:
        fewer = source.fetch(first.ids[:-1]) if source.order.batched else None
        if fewer is not None and fewer.error is None:
            names &= {n for n, array in arrays(fewer.data).items() if array.shape[:1] == (first.size - 1,)}
    return names


def _padding(array: Array) -> int:
    if array.dtype.kind != "i" or array.ndim != 2:
        return 0
    values, counts = np.unique(array[:, -1], return_counts=True)
    return int(values[counts.argmax()])
