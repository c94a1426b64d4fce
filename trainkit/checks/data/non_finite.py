"""Samples with NaN or infinity in them, unless the step copes with that."""

from __future__ import annotations

import functools

import numpy as np

from trainkit.checks.data.reading import Array, Fields, Rows
from trainkit.checks.data.survey import STAGE, Survey, files, or_skip, subject
from trainkit.checks.data.suspects import Suspects
from trainkit.findings import Finding, Severity


class NonFinite:
    def __init__(self, survey: Survey, severity: Severity) -> None:
        self._survey, self._severity = survey, severity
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
        survey, found, blamed = self._survey, [], list[list[object]]()
        # The rarest first: it is the likelier cause when a batch has both kinds.
        for (name, kind), suspects in sorted(self._suspects.items(), key=lambda item: item[1].count):
            if (example := suspects.example) is None:
                continue
            values = example.fields[name]
            if survey.step is not None:
                effect = survey.fails(example.batch)
            else:
                effect = None if np.isin(values, (0, -np.inf)).all() and values.ndim > 1 else "untested"
            samples, count = suspects.named() if effect else ([], suspects.count)
            if samples and samples in blamed:
                continue
            blamed.append(samples)
            what = f"{name} has {kind} in {subject(survey.source, samples, count)}"
            if effect is None:
                message = f"{what}, which {'the step copes with' if survey.step else 'looks like a mask'}."
                hint = ""
            else:
                message = f"{what}." if survey.step is None else f"{what}, and so {_consequence(effect)}."
                hint = "Look for a missing value, a division by zero or a log of zero in loading them."
                hint += or_skip(survey.source, samples)
            found.append(
                Finding(
                    "non-finite-sample",
                    self._severity if effect else "info",
                    STAGE,
                    message,
                    where=[name, *files(survey.source, samples)],
                    samples=samples,
                    evidence={"samples": count, "scanned": survey.reader.read},
                    help=hint,
                )
            )
        return found


def _flags(name: str, kind: str, fields: Fields) -> Array:
    return np.isnan(fields[name]) if kind == "NaN" else np.isinf(fields[name])


def _consequence(effect: str) -> str:
    return effect if effect.startswith("the ") else "the step raises"
