"""Samples that cannot be read, and samples that cannot be collated with the rest."""

from typing import Any

from trainkit.data import Batch, IndexedSource, Source
from trainkit.failure.loading import MISSHAPEN_SAMPLE, UNREADABLE_SAMPLE, Misfit, find_misfit
from trainkit.findings import Finding, Severity, first_line
from trainkit.preflight.scan.survey import files, in_order, or_skip, split_name, subject


class Unloadable:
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
        if not rest or (bad and (batch := source.fetch(rest, batch.epoch, batch.number)).error is None):
            return batch if rest else None
        if (misfit := find_misfit(source, batch)) is None:
            self._unexplained.append((batch.number, first_line(batch.error)))
            return None
        self._misfit = self._misfit if self._misfit and self._misfit.usual is None else misfit
        self._misshapen += [rest[row] for row in misfit.rows]
        rest = [index for row, index in enumerate(rest) if row not in misfit.rows]
        mended = source.fetch(rest, batch.epoch, batch.number) if misfit.rows and rest else batch
        return mended if mended.error is None else None

    def findings(self) -> list[Finding]:
        source, found = self._source, []
        if self._unreadable or self._unexplained:
            found.append(self._unreadable_finding())
        if (misfit := self._misfit) is not None:
            samples = in_order(self._misshapen) if misfit.usual else []
            found.append(misshapen(source, self._severity, misfit.field, samples, misfit.found, misfit.usual))
        return found

    def _unreadable_finding(self) -> Finding:
        source, samples = self._source, in_order([index for index, _ in self._unreadable])
        if samples:
            error = next(error for index, error in self._unreadable if index == samples[0])
            what = subject(source, samples)
        else:
            number, error = min(self._unexplained)
            what = f"batch {number + 1} of the {split_name(source)} data"
        return UNREADABLE_SAMPLE.finding(
            f"Loading {what} raises {error.rstrip('.')}.",
            files(source, samples),
            samples,
            severity=self._severity,
            evidence={"unreadable samples": len(samples), "other failed batches": len(self._unexplained)},
            help=f"Repair or remove them, or fix the code that loads them.{or_skip(source, samples)}",
        )


def misshapen(
    source: Source, severity: Severity, field: str, samples: list[Any], found: str, usual: str | None
) -> Finding:
    if usual is None:
        message = f"The {split_name(source)} samples cannot be collated, because {field} varies: {found}."
        hint = "Resize or crop them in the dataset, or pad them in a collate_fn."
    else:
        message = f"In {subject(source, samples)}, {field} is {found}; in the others it is {usual}."
        hint = f"Convert them to the same shape and dtype as the others.{or_skip(source, samples)}"
    where, evidence = [field, *files(source, samples)], {"found": found, "usual": usual}
    return MISSHAPEN_SAMPLE.finding(message, where, samples, severity=severity, evidence=evidence, help=hint)
