"""Ranks whose weights have drifted apart."""

import math
from collections.abc import Sequence

from trainkit.babysitter.records import Weight
from trainkit.findings import Code, Finding, listed

Fingerprint = dict[str, tuple[float, float]]  # by parameter: its norm, and the sum of its sampled magnitudes

_TOLERANCE = 1e-4  # DDP keeps the weights equal bit for bit, but different machines may round differently


RANKS_DRIFTED = Code(
    "ranks-drifted",
    severity="warning",
    stage="babysitter",
    means="the ranks no longer hold the same weights.",
    measured="every 10 to 100 steps, each parameter's norm and sum of sampled magnitudes are compared with rank 0's. "
    "They differ by over 1e-4 of the norm.",
    fix="change weights, gradients and learning rates alike on every rank. Look for `if run.is_main`, or an edit that "
    "depends on the rank's own batch.",
    limits="each rank may keep a parameter of its own on purpose.",
    about_learning=False,
)


def fingerprint(weights: Sequence[Weight]) -> Fingerprint:
    return {weight.name: (weight.norm, weight.abs_sum) for weight in weights}


def drift(fingerprints: Sequence[Fingerprint], agreed_at: int) -> Finding | None:
    """Compares each rank with rank 0. They were last compared after step `agreed_at`."""
    ours = fingerprints[0]
    drifted = [
        (rank, name, gap)
        for rank, theirs in enumerate(fingerprints)
        for name in ours
        if name in theirs and (gap := _relative_difference(ours[name], theirs[name])) > _TOLERANCE
    ]
    if not drifted:
        return None
    ranks, names, gaps = zip(*drifted, strict=True)
    return RANKS_DRIFTED.finding(
        f"The ranks' weights have drifted apart since step {agreed_at + 1} at the earliest: "
        f"{listed(dict.fromkeys(names))} on rank {listed(map(str, sorted(set(ranks))))} "
        "no longer match rank 0's.",
        names,
        step=agreed_at + 1,
        evidence={"relative_difference": max(gaps), "threshold": _TOLERANCE},
        help="Every rank must change weights, gradients and learning rates alike: look for `if run.is_main`, "
        "or an edit that depends on the rank's own batch.",
    )


def _relative_difference(ours: tuple[float, float], theirs: tuple[float, float]) -> float:
    return math.dist(ours, theirs) / (max(ours[0], theirs[0]) or 1)
