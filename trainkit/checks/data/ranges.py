"""Labels that the loss does not accept, and token ids that the embedding does not have."""

from __future__ import annotations

from collections import Counter

import numpy as np

from trainkit.analysis.arrays import Array, Fields, Rows
from trainkit.analysis.roles import Use
from trainkit.failure.exceptions import INDEX_OUT_OF_RANGE, LABEL_OUT_OF_RANGE
from trainkit.findings import Finding, Severity, check, listed
from trainkit.preflight import Survey, Suspects, files, or_skip, subject

_RARE = 0.1  # with no class count to go by, a commoner negative label is taken to be meant
_ROUNDING = 1e-4


@check("data scan", reads="batches")
def watch_ranges(survey: Survey) -> list[Range]:
    return [Range(survey, use) for use in survey.roles.uses if use.kind != "value"]


class Range:
    def __init__(self, survey: Survey, use: Use) -> None:
        self._survey, self._use = survey, use
        self._suspects = Suspects(survey.source, use.field, self._outside)
        self._values: Counter[float] = Counter()

    def see(self, rows: Rows) -> None:
        before = self._suspects.count
        self._suspects.see(rows)
        if self._suspects.count > before and len(self._values) < 100:
            self._values.update(np.unique(self._use.of(rows.fields)[self._outside(rows.fields)]).tolist())

    def findings(self) -> list[Finding]:
        survey, use = self._survey, self._use
        if (severity := self._severity()) is None:
            return []
        samples, count = self._suspects.named()
        values = listed(f"{value:g}" for value in sorted(self._values))
        valid = "0 to 1" if use.kind == "binary" else f"0 to {use.size - 1}" if use.size else "0 upwards"
        noun = "index" if use.kind == "token" else "label"
        message = (
            f"{use.field} has the {noun} {values} in {subject(survey.source, samples, count)}, "
            f"outside the valid range of {valid}."
        )
        where = [use.field, *files(survey.source, samples)]
        evidence = {"values": sorted(self._values)[:10], "valid": valid, "affected": count}
        hint = self._advice() + (or_skip(survey.source, samples) if count == len(samples) else "")
        code = INDEX_OUT_OF_RANGE if use.kind == "token" else LABEL_OUT_OF_RANGE
        return [code.finding(message, where, samples, severity=severity, evidence=evidence, help=hint)]

    def _outside(self, fields: Fields) -> Array:
        use, values = self._use, self._use.of(fields)
        if use.kind == "binary":
            return (values < -_ROUNDING) | (values > 1 + _ROUNDING)
        outside = (values < 0) | (values >= use.size) if use.size else values < 0
        return outside if use.ignored is None else outside & (values != use.ignored)

    def _severity(self) -> Severity | None:
        survey, use, example = self._survey, self._use, self._suspects.example
        if example is None:
            return None
        if use.kind == "binary":  # with logits it raises nothing, and has no minimum
            return "error"
        if use.size is None:
            rare = len(self._values) == 1 and self._suspects.count < _RARE * survey.reader.read
            return "warning" if rare and survey.labels is not None else None
        # The number of classes may change from batch to batch, as it does for a pointer network.
        return "error" if survey.step is None or survey.fails(example.batch) else None

    def _advice(self) -> str:
        use = self._use
        if use.kind == "token":
            return "Make the embedding as large as the vocabulary, added tokens included."
        if use.kind == "binary":
            return "Binary cross-entropy needs targets from 0 to 1: recode -1 as 0, and 255 as 1."
        if set(self._values) == {use.size}:
            return "If labels count from 1, subtract 1. Otherwise give the model an output for every class."
        return "Correct the labels. If the value means 'no label', pass it to the loss as ignore_index."
