"""Inputs that tell nothing about the targets.

Quick probes fail on hard tasks too, parity for one, so their failure alone is only worth knowing. It becomes
a warning when the inputs plainly fall into the classes' groups, and the labels still do not follow them.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np

from trainkit.analysis.arrays import Array
from trainkit.checks.data.augmentation import is_random
from trainkit.checks.data.duplicates import is_continuous
from trainkit.data import IndexedSource
from trainkit.findings import Code, check, listed
from trainkit.preflight import Results, Survey, can_refetch

_MIN_SAMPLES, _MIN_PER_CLASS = 128, 16
_PERMUTATIONS = 48  # shuffles of the targets, which show what a probe scores by chance
# In deviations above the mean score of permuted targets. The scores have a chi-squared tail, so the best
# of a dozen probes passes 4 by chance as often as one time in ten, and 6 about one time in fifty.
_WEAK_SIGNAL, _CLEAR_SIGNAL = 4.0, 6.0
_NEIGHBOURS = 8
_CODE_WIDTH = 8  # with more classes than this, each gets a random vector in place of a one-hot one
# The spread within groups, against that of one Gaussian cloud. Points spread evenly along a line or a ring
# give 0.69 in two or three groups; a cloud with more dimensions gives more.
_TIGHT_FEW, _TIGHT_MANY = 0.65, 0.75
_SIZES_MATCH = 0.15  # the share of samples by which the groups' sizes may differ from the classes'
_SYMBOLS = 8  # a discrete input with fewer active values than this is a handful of symbols


NO_SIGNAL = Code(
    "no-signal",
    severity="warning",
    stage="data scan",
    means="the inputs tell little or nothing about the targets. The two may have been listed or shuffled separately.",
    measured="linear, quadratic and nearest-neighbour probes on up to 1,024 samples (values, spectra and token "
    "counts) score no better than on permuted targets. That alone is `info`, since parity defeats them too. It is a "
    "warning if the inputs also fall into tight groups of the classes' number and sizes, or if a probe does learn "
    "validation's labels from inputs that are alike.",
    fix="look at a few samples beside their labels, and keep each pair together when sorting and shuffling.",
    limits="the groups may be beside the point of a hard task. Mismatched labels on inputs with no clear groups get "
    "only `info`, until training stays at chance. Mismatched regression targets always do, since a weak signal looks "
    "the same.",
    symptoms=("loss-plateau", "validation-mismatch"),
)


@check("data scan", reads="training")
def no_signal(survey: Survey) -> Results:
    rng, size = np.random.default_rng(0), survey.sketch.size
    labels = None if survey.labels is None else survey.labels[:size]
    targets = survey.targets if labels is None else labels[:, None]
    if targets is None or survey.target is None or survey.inputs != survey.roles.inputs:
        return
    if NO_SIGNAL.name in survey.reported:
        return
    kept = np.isfinite(targets[:size]).all(1)
    if kept.sum() < _MIN_SAMPLES or (labels is None and survey.target.kind == "class"):
        return
    targets, counts = targets[:size][kept], None
    if labels is not None:
        _, classes, counts = np.unique(labels[kept], return_inverse=True, return_counts=True)
        if len(counts) < 2 or np.sort(counts)[-2] < _MIN_PER_CLASS:
            return
        codes = np.eye(len(counts)) if len(counts) <= _CODE_WIDTH else rng.normal(size=(len(counts), _CODE_WIDTH))
        targets = codes[classes]
    targets = _standardised(targets)
    views = [x for view in survey.sketch.views().values() if (x := _standardised(view[kept])).size]
    if not views or not targets.size:
        return
    best = -np.inf
    shuffles = np.stack([targets, *(rng.permutation(targets) for _ in range(_PERMUTATIONS))], 1)
    for similarity in _similarities(views):
        if (best := max(best, _score(similarity, shuffles))) > _CLEAR_SIGNAL:
            return
    evidence = {"best probe's score": best, "threshold": _CLEAR_SIGNAL, "probed": len(targets)}
    evidence |= {} if counts is None else {"classes": len(counts)}
    inputs, field = listed(survey.inputs), survey.target.field
    # A weak signal in loose groups is what a hard task looks like in few samples, so it takes tight ones.
    tightness, limit = 1.0, _TIGHT_FEW if counts is None or len(counts) <= 3 or best > _WEAK_SIGNAL else _TIGHT_MANY
    if counts is not None and not _few_symbols(survey):
        tightness = min(_tightness(view, counts, rng) for view in views)
    if grouped := tightness < limit:
        evidence |= {"spread within groups": tightness, "spread threshold": limit}
        message = (
            f"The labels in {field} do not belong to their inputs: {inputs} falls into clear groups of the "
            "classes' sizes, yet carries no more signal about the labels than about shuffled ones."
        )
    elif best > _WEAK_SIGNAL:
        return
    else:
        message = f"Quick probes find no signal about {field} in {inputs}, as on a hard task."
    hint = "Look at a few samples beside their labels. Were the two listed, sorted or shuffled separately?"
    if not grouped and can_refetch(survey, 4) and is_random(cast(IndexedSource, survey.source)):
        message += " The samples are augmented at random, which may be so strong that it removes the signal."
        hint += " Then try without the augmentation."
    yield NO_SIGNAL.finding(
        message,
        [*survey.inputs, field],
        severity="warning" if grouped else "info",
        evidence=evidence,
        help=hint,
    )


def _few_symbols(survey: Survey) -> bool:
    """Inputs made of a few symbols, as in modular arithmetic, fall into groups whatever the task."""
    values = survey.sketch.views()["values"]
    return np.median((values != np.median(values, 0)).sum(1)) < _SYMBOLS and not is_continuous(survey)


def _standardised(x: Array) -> Array:
    x = x[:, np.ptp(x, axis=0) > 0].astype(np.float64)
    return ((x - x.mean(0)) / x.std(0)).clip(-6, 6).astype(np.float32)


def _similarities(views: list[Array]) -> Iterator[Array]:
    """How alike each two samples are, by ever more costly measures."""
    for x in views:
        products = x @ x.T
        yield products
        distances = np.diag(products)[None] - 2 * products
        np.fill_diagonal(distances, np.inf)
        neighbours = np.zeros_like(products)
        np.put_along_axis(neighbours, distances.argpartition(_NEIGHBOURS)[:, :_NEIGHBOURS], 1, axis=1)
        yield neighbours
    for x in views:
        variances, axes = np.linalg.eigh(x.T @ x / len(x))
        whitened = x @ axes / np.sqrt(variances.clip(0) + 0.01)  # whitened, so low-variance directions count too
        yield (products := whitened @ whitened.T)
        yield np.square(products)  # products of two features


def _score(similarity: Array, shuffles: Array) -> float:
    """Whether alike samples have alike targets, in deviations from what shuffled targets score."""
    centred = similarity - similarity.mean(0) - similarity.mean(1, keepdims=True) + similarity.mean()
    np.fill_diagonal(centred, 0)
    mixed = (centred @ shuffles.reshape(len(shuffles), -1)).reshape(shuffles.shape)
    real, *others = (mixed * shuffles).sum((0, 2), dtype=np.float64)
    return float((real - np.mean(others)) / (np.std(others) + 1e-12))


def _tightness(x: Array, counts: Array, rng: np.random.Generator) -> float:
    """How tightly the samples cluster into a group for each class. It is 1 if the sizes do not match the classes'."""
    if len(counts) > len(x) // _MIN_PER_CLASS or x.shape[1] < 2:
        return 1.0
    points = x @ np.linalg.eigh(x.T @ x)[1][:, 1 - len(counts) :]
    spread, sizes = _k_means(points, len(counts), rng)
    if np.abs(np.sort(sizes) - np.sort(counts)).sum() / 2 > _SIZES_MATCH * len(x):
        return 1.0
    return spread / _k_means(rng.normal(size=points.shape) * points.std(0), len(counts), rng)[0]


def _k_means(points: Array, k: int, rng: np.random.Generator) -> tuple[float, Array]:
    """The mean squared distance to the nearest of `k` centres, and how many points each has."""
    results = []
    for _ in range(8):  # restarts, each seeded as in k-means++
        centres = points[rng.integers(len(points), size=1)]
        while len(centres) < k:
            far = _distances(points, centres).min(1).astype(np.float64) + 1e-12
            centres = np.vstack([centres, points[rng.choice(len(points), p=far / far.sum())]])
        for _ in range(12):
            distances = _distances(points, centres)
            members = np.eye(k)[distances.argmin(1)]
            centres = members.T @ points / members.sum(0).clip(1)[:, None]
        results.append((float(distances.min(1).mean()), members.sum(0)))
    return min(results, key=lambda result: result[0])


def _distances(points: Array, centres: Array) -> Array:
    return (np.square(points).sum(1)[:, None] - 2 * points @ centres.T + np.square(centres).sum(1)).clip(0)
