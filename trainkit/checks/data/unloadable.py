"""Samples that cannot be read, and samples that cannot be collated with the rest."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from trainkit.checks.data.shapes import misshapen
from trainkit.data import Batch, IndexedSource, Source
from trainkit.failure.blame import other_indices
from trainkit.failure.loading import _forms
from trainkit.findings import Finding, Severity
from trainkit.findings.wording import first_line
from trainkit.preflight.scan.survey import STAGE, files, in_order, or_skip, split_name, subject


class Misfit(NamedTuple):
    rows: list[int]
    field: str
    found: str
    usual: str | None  # None if the samples agree on nothing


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
        if (misfit := _misfit(source, batch)) is None:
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
        return Finding(
            "unreadable-sample",
            self._severity,
            STAGE,
            f"Loading {what} raises {error.rstrip('.')}.",
            where=files(source, samples),
            samples=samples,
            evidence={"unreadable samples": len(samples), "other failed batches": len(self._unexplained)},
            help=f"Repair or remove them, or fix the code that loads them.{or_skip(source, samples)}",
        )


def _misfit(source: IndexedSource, batch: Batch) -> Misfit | None:
    """The field on which the samples agree best short of wholly, since a collate_fn may pad the others."""
    own = batch.indices or []
    forms = _forms(source, own + other_indices(source, batch, 8), batch.epoch, batch.number)
    verdicts = []
    for field in dict.fromkeys(name for form in forms for name in form or ()):
        found = [(form or {}).get(field, "missing") for form in forms]
        if len(set(found[: len(own)])) > 1:
            usual, count = Counter(found).most_common(1)[0]
            verdicts.append((count, usual != "missing", field, found[: len(own)], usual))
    if not verdicts:
        return None
    count, _, field, found, usual = max(verdicts, key=lambda verdict: verdict[:2])
    if count <= len(forms) / 2:
        return Misfit([], field, ", then ".join(list(dict.fromkeys(found))[:3]), None)
    rows = [row for row, form in enumerate(found) if form != usual]
    return Misfit(rows, field, found[rows[0]], usual)
