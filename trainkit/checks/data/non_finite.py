"""Samples with NaN or infinity in them, unless the step copes with that."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.analysis.arrays import Array, Fields, Rows
from trainkit.data import Batch, has_values, map_leaves
from trainkit.failure.numerics import NON_FINITE_SAMPLE
from trainkit.findings import Finding, Severity, check
from trainkit.preflight import Survey, Suspects, files, or_skip, subject


@check("data scan", reads="batches")
def watch_values(survey: Survey) -> list[NonFinite]:
    return [NonFinite(survey)]


class NonFinite:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._suspects: dict[tuple[str, str], Suspects] = {}

    def see(self, rows: Rows) -> None:
        for name, array in rows.fields.items():
            if array.dtype.kind != "f" or np.isfinite(array).all():
                continue
            # Apart, so that a mask's -inf does not hide a NaN in the same field.
            for kind in ("NaN", "infinity"):
                if (name, kind) not in self._suspects:
                    test = functools.partial(_flags, name, kind)
                    self._suspects[name, kind] = Suspects(self._survey.source, name, test)
                self._suspects[name, kind].see(rows)

    def findings(self) -> list[Finding]:
        found: list[Finding] = []
        for (name, kind), suspects in self._suspects.items():
            if suspects.example is not None:
                finding = self._finding(name, kind, suspects, suspects.example)
                if not finding.samples or all(finding.samples != other.samples for other in found):
                    found.append(finding)
        return found

    def _finding(self, name: str, kind: str, suspects: Suspects, example: Rows) -> Finding:
        source = self._survey.source
        severity, effect = self._verdict(example.fields[name], example.batch)
        samples, count = ([], suspects.count) if severity == "info" else suspects.named()
        hint = "Look for a missing value, a division by zero or a log of zero in loading them."
        return NON_FINITE_SAMPLE.finding(
            f"{name} has {kind} in {subject(source, samples, count)}{effect}.",
            [name, *files(source, samples)],
            samples,
            severity=severity,
            evidence={"affected": count, "scanned": self._survey.reader.scanned},
            help="" if severity == "info" else hint + or_skip(source, samples),
        )

    def _verdict(self, values: Array, batch: Batch) -> tuple[Severity, str]:
        survey = self._survey
        if survey.step is not None and (failure := survey.fails(batch)) is None:
            return "info", ", which the step copes with"
        if values.ndim > 1 and np.isin(values, (0, -np.inf)).all() and (values == 0).any():
            return "info", ", which looks like a mask"
        if survey.step is None:
            return survey.severity, ""
        if survey.fails(batch._replace(data=map_leaves(_mended, batch.data))) == failure:
            return "warning", ""  # the step fails anyway, so the experiment shows nothing
        return survey.severity, f", and so {failure if str(failure).startswith('the ') else 'the step raises'}"


def _flags(name: str, kind: str, fields: Fields) -> Array:
    return np.isnan(fields[name]) if kind == "NaN" else np.isinf(fields[name])


def _mended(leaf: Any) -> Any:
    return leaf.nan_to_num(0.5, 0.5, 0.5) if isinstance(leaf, Tensor) and has_values(leaf) else leaf
