"""A dataset that changes its own samples by reading them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.analysis.arrays import Array, Fields
from trainkit.analysis.holders import RandomState
from trainkit.analysis.holdings import holdings
from trainkit.analysis.objects import own_generators
from trainkit.analysis.sandbox import sandbox
from trainkit.findings import Code, check, listed
from trainkit.preflight import Results, Survey, can_refetch, refetch, split_name

_SAMPLES, _READS = 4, 16  # so many reads of so many samples clear a sound dataset, as a rule
_ROUNDS = 8  # an unseeded coin passes for a change in one round of four
_ROUNDING = 1e-3  # of a field's range; scaling to a maximum of 1 a second time changes less


DATASET_CHANGED_IN_PLACE = Code(
    "dataset-changed-in-place",
    severity="warning",
    stage="data scan",
    means="reading a sample changes what the dataset stores, so the data drifts from epoch to epoch.",
    measured="a few samples are fetched repeatedly with the same seeds. They change each time that they themselves "
    "are read, and not when others are. It is `info` with workers that are made anew for each epoch, since the "
    "change ends with them.",
    fix="copy the stored tensor, array or list before changing it: `x = self.data[i].clone()`.",
    limits="a dataset may keep a state for each sample on purpose. A change that is the same however often it is made "
    "is missed, and streams are not tried.",
    symptoms=("inexact-resume", "unscaled-input", "validation-augmented", "validation-scale-differs"),
)


@check("data scan", reads="training")
def changed_by_reading(survey: Survey) -> Results:
    if len(survey.unique_positions) < 2 * _SAMPLES or not can_refetch(survey, _SAMPLES * _READS):
        return
    indices = [survey.ids[position] for position in survey.unique_positions[: 2 * _SAMPLES]]
    ours, others = indices[:_SAMPLES], indices[_SAMPLES:]
    roots = {"dataset": survey.source.dataset, "collate_fn": survey.source.loader.collate_fn}
    generators = [RandomState(generator) for generator in own_generators(roots).values()]

    def read(after: Sequence[Any] = (), seeds: Sequence[int] = (1, 2)) -> Fields:
        """Always with the same seeds. The reads before it have new ones, since an erasure made twice does no more."""
        for seed in seeds if after else ():
            refetch(survey, list(after), seed)
        for generator in generators:
            generator.restore()
        return refetch(survey, ours, 0)

    if not _changed(read(), read(after=ours, seeds=(3, 4))):
        return
    with sandbox(roots) as snapshot:
        first = read()
        for _ in range(_ROUNDS):
            snapshot.restore(thorough=True)
            # A count of all calls, or a generator that is out of reach, moves whichever sample is read.
            if _changed(first, read(after=others)):
                return
            if not (changed := _changed(first, read(after=ours))):
                return
        if _counts_reads(roots, read):
            return
    loader = survey.source.loader
    is_lost = loader.num_workers > 0 and not loader.persistent_workers
    yield DATASET_CHANGED_IN_PLACE.finding(
        f"The {split_name(survey.source)} dataset changes its stored samples in place when it reads them: with the "
        f"same seeds, {listed(changed)} comes out different after each read"
        + (", though the workers start each epoch with fresh copies." if is_lost else "."),
        ["dataset", *changed],
        severity="info" if is_lost else "warning",
        evidence={"samples tried": _SAMPLES},
        help="Copy what is stored before changing it. Indexing makes no copy, and -=, div_ and append write to it.",
    )


@check("data scan", reads="splits")
def validation_changed_by_reading(train: Survey, val: Survey) -> Results:
    findings = list(changed_by_reading(val))
    if findings and not any(changed_by_reading(train)):  # or else it is one bug, which is reported for training
        yield from findings


def _changed(before: Fields, after: Fields) -> list[str]:
    return [name for name in before if name in after and _differ(before[name], after[name])]


def _differ(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f" or not one.size:
        return not np.array_equal(one, other)
    tolerance = _ROUNDING * np.abs(np.nan_to_num(one, posinf=0, neginf=0)).max()
    return not np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)


def _counts_reads(roots: Mapping[str, Any], read: Callable[[], Any]) -> bool:
    """Whether the dataset counts each sample's reads, as one does that shows another crop or caption each time."""
    before = _totals(roots)
    read()
    return any(total - before.get(path, total) == _SAMPLES for path, total in _totals(roots).items())


def _totals(roots: Mapping[str, Any]) -> dict[str, float]:
    """The sum of each flat collection of numbers that the roots hold."""
    totals = {}
    for path, value, _ in holdings(roots):
        if isinstance(value, Tensor | np.ndarray):
            value = value.tolist() if value.ndim == 1 and "int" in str(value.dtype) else ()
        value = list(value.values()) if isinstance(value, dict) else value
        if isinstance(value, list) and value and all(type(item) is int for item in value):
            totals[path] = sum(value)
    return totals
