"""Tracks down the samples that fail a test or cannot be loaded, and names them in messages."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainkit.analysis.arrays import Array, Rows, arrays
from trainkit.data import Batch, IndexedSource, Source, file_of
from trainkit.failure.loading import MISSHAPEN_SAMPLE, UNREADABLE_SAMPLE, Misfit, find_misfit
from trainkit.findings import Finding, Severity, first_line, listed
from trainkit.preflight.scan.reading import keeps_row_order

_MAX_NAMED = 1000  # samples listed in one finding
_MAX_REFETCHED = 512  # samples fetched one by one, where the collate function may have reordered rows


class Suspects:
    """Collects the samples that `test` flags. It gets `field` of each batch, and flags elements or rows."""

    def __init__(self, source: Source, field: str, test: Callable[[Array], Array]) -> None:
        self._source, self._field, self._test = source, field, test
        self.count = 0
        self.example: Rows | None = None
        self._flagged: list[tuple[Batch, list[Any]]] = []

    def see(self, rows: Rows) -> None:
        if self._field not in rows.fields or not (flags := self._test(rows.fields[self._field])).any():
            return
        self.example = self.example or rows
        flagged = np.flatnonzero(flags.reshape(rows.size, -1).any(1)).tolist() if rows.has_rows(flags) else []
        if self.count < _MAX_NAMED:
            indices = [rows.ids[row] for row in flagged] if rows.ids else []
            self._flagged.append((rows.batch._replace(data=None), indices))
        self.count += len(flagged) or 1

    def indices_and_count(self) -> tuple[list[Any], int]:
        """The dataset indices that could be found, and the number of flagged samples in all."""
        source, found, refetched = self._source, list[Any](), 0
        if not isinstance(source, IndexedSource):
            return [], self.count
        for ticket, indices in self._flagged:
            assert ticket.indices is not None
            if len(ticket.indices) == 1:
                found += indices or ticket.indices
            elif keeps_row_order(source):
                found += indices
            elif (refetched := refetched + len(ticket.indices)) <= _MAX_REFETCHED:
                found += [i for i in ticket.indices if self._fails_alone(source, ticket, i)] or indices
        samples = unique_indices(found)
        complete = samples and refetched <= _MAX_REFETCHED and self.count < _MAX_NAMED
        return samples, len(samples) if complete else self.count

    def _fails_alone(self, source: IndexedSource, ticket: Batch, index: Any) -> bool:
        fields = arrays(source.fetch([index], ticket.epoch, ticket.number).data)
        return self._field in fields and bool(self._test(fields[self._field]).any())


class Unloadable:
    """Collects the samples that cannot be read, and those that cannot be collated with the rest."""

    def __init__(self, source: Source, severity: Severity) -> None:
        self._source, self._severity = source, severity
        self._unreadable: list[tuple[Any, str]] = []
        self._misshapen: list[Any] = []
        self._misfit: Misfit | None = None
        self._unexplained: list[tuple[int, str]] = []

    def salvage(self, batch: Batch) -> Batch | None:
        """Finds out which samples spoil the batch, and returns it without them."""
        source, indices = self._source, batch.indices or []
        if not isinstance(source, IndexedSource):
            self._unexplained.append((batch.number, first_line(batch.error)))
            return None
        errors = [source.fetch([index], batch.epoch, batch.number).error for index in indices]
        bad = [(index, first_line(error)) for index, error in zip(indices, errors, strict=True) if error]
        # Some errors come only now and then, and some datasets work only inside a worker.
        if batch.failed_index is not None and len(bad) in (0, len(indices)):
            self._unreadable += [(batch.failed_index, first_line(batch.error))]
            return None
        self._unreadable += bad
        rest = [index for index, error in zip(indices, errors, strict=True) if not error]
        if not rest:
            return None
        if bad:
            batch = source.fetch(rest, batch.epoch, batch.number)
            if batch.error is None:
                return batch
        if (misfit := find_misfit(source, batch)) is None:
            self._unexplained.append((batch.number, first_line(batch.error)))
            return None
        self._misfit = self._misfit if self._misfit and self._misfit.usual is None else misfit
        self._misshapen += [rest[row] for row in misfit.rows]
        rest = [index for row, index in enumerate(rest) if row not in misfit.rows]
        repaired = source.fetch(rest, batch.epoch, batch.number) if misfit.rows and rest else batch
        return repaired if repaired.error is None else None

    def findings(self) -> Iterator[Finding]:
        source = self._source
        if self._unreadable or self._unexplained:
            if samples := unique_indices([index for index, _ in self._unreadable]):
                error = next(error for index, error in self._unreadable if index == samples[0])
                what = describe_samples(source, samples)
            else:
                number, error = min(self._unexplained)
                what = f"batch {number + 1} of the {split_name(source)} data"
            yield UNREADABLE_SAMPLE.finding(
                f"Loading {what} raises {error.rstrip('.')}.",
                sample_files(source, samples),
                samples,
                severity=self._severity,
                evidence={"unreadable samples": len(samples), "other failed batches": len(self._unexplained)},
                help=f"Repair or remove them, or fix the code that loads them.{skip_hint(source, samples)}",
            )
        if (misfit := self._misfit) is not None:
            samples = unique_indices(self._misshapen) if misfit.usual else []
            yield misshapen_finding(source, self._severity, misfit.field, samples, misfit.found, misfit.usual)


def misshapen_finding(
    source: Source, severity: Severity, field: str, samples: list[Any], found: str, usual: str | None
) -> Finding:
    if usual is None:
        message = f"The {split_name(source)} samples cannot be collated, because {field} varies: {found}."
        hint = "Resize or crop them in the dataset, or pad them in a collate_fn."
    else:
        message = f"In {describe_samples(source, samples)}, {field} is {found}; in the others it is {usual}."
        hint = f"Convert them to the same shape and dtype as the others.{skip_hint(source, samples)}"
    return MISSHAPEN_SAMPLE.finding(
        message,
        [field, *sample_files(source, samples)],
        samples,
        severity=severity,
        evidence={"found": found, "usual": usual},
        help=hint,
    )


def unique_indices(indices: list[Any]) -> list[Any]:
    distinct = list({repr(index): index for index in indices}.values())
    return (sorted(distinct) if all(isinstance(i, int) for i in distinct) else distinct)[:_MAX_NAMED]


def describe_samples(source: Source, samples: list[Any], count: int = 0) -> str:
    """Such as `training samples 283 and 519`."""
    split, count = split_name(source), max(count, len(samples))
    if count == len(samples) <= 4:
        return f"{split} sample{'s' * (count > 1)} {listed(map(str, samples))}"
    some = f" ({', '.join(map(str, samples[:3]))}, ...)" if samples else ""
    return f"{count:,} {split} sample{'s' * (count > 1)}{some}"


def split_name(source: Source) -> str:
    return "training" if source.split == "train" else "validation"


def sample_files(source: Source, samples: list[Any]) -> list[str]:
    return [file for index in samples[:4] if (file := file_of(source.dataset, index))]


def skip_hint(source: Source, samples: list[Any]) -> str:
    """The end of a `help`: how to train without these samples meanwhile."""
    if source.split != "train" or not 0 < len(samples) <= 10 or not all(type(i) is int for i in samples):
        return ""
    skipped = sorted({*samples, *getattr(source, "skip", ())})
    return f" To leave them out, pass skip_samples=[{','.join(map(str, skipped))}]."
