"""Data that comes sorted by class, so that batches do not mix the classes."""

from __future__ import annotations

import numpy as np

from trainkit.analysis.arrays import Array
from trainkit.findings import Finding
from trainkit.preflight.scan.plan import is_reshuffled
from trainkit.preflight.scan.survey import STAGE, Survey

_WINDOW = 16  # smaller batches are taken together
_MIXED = 0.5
_CHANGES = 16  # of class, in shuffled data. With fewer, a rare class could come together by chance.


def sorted_classes(survey: Survey) -> list[Finding]:
    if survey.labels is None or survey.target is None:
        return []
    labels = survey.labels[np.argsort(survey.numbers, kind="stable")]
    labels = labels[~np.isnan(labels)]
    size = int(np.unique(survey.numbers, return_counts=True)[1].max())
    window = size * -(-_WINDOW // size)
    mixed = np.random.default_rng(0).permutation(labels)
    if len(labels) <= window or np.count_nonzero(np.diff(mixed)) < _CHANGES:
        return []
    found, shuffled = _classes(labels, window), _classes(mixed, window)
    if (found - 1).sum() > _MIXED * (shuffled - 1).sum():
        return []
    reshuffled = is_reshuffled(survey.source)
    # Metric learning draws a few classes for each batch on purpose, but no classifier wants just one.
    meant = reshuffled and not (survey.target.certain and found.mean() < 1.5)
    cause = "the sampler keeps classes together" if reshuffled else "the loader does not shuffle"
    return [
        Finding(
            "sorted-by-class",
            "info" if meant else "warning",
            STAGE,
            f"The training data is ordered by class and {cause}, so {window} samples in a row hold "
            f"{found.mean():.1f} classes on average, where shuffled ones would hold {shuffled.mean():.1f}.",
            where=["train_loader", survey.target.field],
            evidence={
                "classes": float(found.mean()),
                "if shuffled": float(shuffled.mean()),
                "threshold": _MIXED,
            },
            help="Pass shuffle=True to the DataLoader. For a stream, shuffle its files and its buffer.",
        )
    ]


def _classes(labels: Array, window: int) -> Array:
    return np.array([len(set(labels[start : start + window].tolist())) for start in range(0, len(labels), window)])
