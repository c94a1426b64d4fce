"""Samples that occur more than once, and worse, with different labels."""

from collections import Counter, defaultdict

import numpy as np

from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, Finding, check
from trainkit.preflight import Results, Survey, describe_samples, sample_files

_MIN_DUPLICATES = 0.01  # of the samples, for a finding
_MIN_CONFLICTS = 0.1  # of the samples, for a finding
_MAX_CATEGORIES = 16  # a column with more distinct values than this is a measurement, not a category


DUPLICATE_SAMPLES = Code(
    "duplicate-samples",
    severity="info",
    stage="data scan",
    means="some training samples have the same input as another. It is always `info`.",
    measured="by a hash of each input, and reported from 1% of the samples. A sample that the sampler draws twice "
    "counts once. It is not tried where a field's rows may be time steps, channels or a graph's nodes.",
    fix="remove the copies, unless they come from oversampling or few inputs are possible.",
    limits="random augmentation hides duplicates.",
    about_learning=False,
)

CONFLICTING_LABELS = Code(
    "conflicting-labels",
    severity="warning",
    stage="data scan",
    means="the same inputs occur with unrelated labels.",
    measured="10% of samples or more are such copies, their labels agree hardly more than by chance, and the inputs "
    "are too varied to coincide.",
    fix="look for a wrong index, a buffer that `__getitem__` reuses, or a blank returned for bad files.",
    limits="multi-label data may have one row for each label.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "no-signal"),
)


def is_continuous(survey: Survey) -> bool:
    """Whether two samples could not have equal inputs by chance, as two short rows of categories could."""
    for name in survey.sketch.floats:
        rows = np.array(list({row.tobytes(): row for row in survey.sketch.values(name)}.values()))
        # From about 64 columns, estimate the chance that two different samples agree in all of them.
        counts = [np.unique(column, return_counts=True)[1] for column in rows.T[:: 1 + rows.shape[1] // 64]]
        chance = np.prod([np.square(count / len(rows)).sum() for count in counts])
        if max(map(len, counts)) >= min(len(rows), _MAX_CATEGORIES + 1) and chance * len(survey.ids) < 1e-3:
            return True
    return False


@check("data scan", reads="training")
def duplicates(survey: Survey) -> Results:
    groups = defaultdict(list)
    for position in survey.unique_positions if survey.digests else ():
        groups[survey.digests[position]].append(position)
    count = len(survey.unique_positions)
    copies = len({repr(index) for index in survey.ids}) if survey.ids[:1] != [None] else count
    copies -= len(set(survey.digests))
    if len(groups) < 2 or not survey.rows_are_samples or copies < max(1, _MIN_DUPLICATES * count):
        return
    repeated = [group for group in groups.values() if len(group) > 1]
    samples = survey.indices_at(position for group in repeated for position in group[1:])
    yield _conflict(survey, repeated) or DUPLICATE_SAMPLES.finding(
        f"Of {count:,} training samples, {copies:,} are exact duplicates of another's input.",
        [*survey.inputs, *sample_files(survey.source, samples)],
        samples,
        evidence={"share": copies / count, "threshold": _MIN_DUPLICATES},
        help="This is normal after oversampling, or with few possible inputs. Otherwise remove them.",
    )


def _conflict(survey: Survey, groups: list[list[int]]) -> Finding | None:
    """Copies whose labels agree little more than random pairs do. Noisy annotators agree more often than that."""
    labels = survey.labels
    if labels is None or not groups or np.isnan(labels).any():
        return None
    conflicting = [position for group in groups if len(set(labels[group])) > 1 for position in group]
    if len(conflicting) < max(8, _MIN_CONFLICTS * len(survey.unique_positions)):
        return None
    agreement = float(np.mean([_agreement(labels[group].tolist()) for group in groups]))
    chance = _agreement(labels.tolist())
    if agreement > chance + (1 - chance) / 4 or not is_continuous(survey):
        return None
    samples = survey.indices_at(conflicting)
    return CONFLICTING_LABELS.finding(
        f"The same inputs occur with different labels: {describe_samples(survey.source, samples, len(conflicting))} "
        "are duplicates whose labels disagree.",
        [*survey.inputs, *sample_files(survey.source, samples)],
        samples,
        evidence={"agreement of copies": agreement, "agreement by chance": chance},
        help="Look for a wrong index, a buffer that __getitem__ reuses, or a blank returned for bad files.",
    )


def _agreement(labels: list[float]) -> float:
    """The share of pairs that have the same label."""
    return sum(n * (n - 1) for n in Counter(labels).values()) / (len(labels) * (len(labels) - 1))
