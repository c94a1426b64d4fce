"""Adds up a validation's losses and metrics, over its batches and its ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainkit.engine import targets
from trainkit.engine.targets import Count
from trainkit.engine.totals import Totals


class Measured(NamedTuple):
    """One phase on one batch."""

    prefix: str
    values: dict[str, float]  # the loss and the step's own metrics
    samples: int
    loss_count: Count
    answers: Sequence[float]  # for a classifier, the right ones and all
    output: Any
    target: Any


@dataclass
class Tally:
    """Weighs by samples and by targets, since only all the batches together show whether their counts can be used."""

    by_samples: Totals = field(default_factory=Totals)
    by_count: Totals = field(default_factory=Totals)
    counts: dict[str, set[Count]] = field(default_factory=dict)  # those that each phase has had
    unweighted: Totals = field(default_factory=Totals)  # of the batches with no targets, for when there are no others

    def add(self, measured: Measured, share: float) -> None:
        """`share` is how much of the batch is real."""
        prefix, (kind, count) = measured.prefix, measured.loss_count
        seen, samples = self.counts.setdefault(prefix, set()), measured.samples
        if not count:
            for name, value in measured.values.items():
                self.unweighted.add(prefix + name, value * samples * share, samples * share)
        else:
            seen.add(measured.loss_count)
        for name, value in measured.values.items() if count else ():
            # A metric is taken to be a mean over the loss's targets, if those are plain labels.
            weight = count if name == "loss" or kind == targets.TARGETS else samples
            self.by_samples.add(prefix + name, value * samples * share, samples * share)
            self.by_count.add(prefix + name, value * weight * share, weight * share)
        if measured.answers and "accuracy" not in measured.values:
            for totals in (self.by_samples, self.by_count):
                totals.add(f"{prefix}accuracy", measured.answers[0] * share, measured.answers[1] * share)

    @classmethod
    def merged(cls, parts: Sequence[Tally]) -> Tally:
        prefixes = dict.fromkeys(prefix for part in parts for prefix in part.counts)
        return cls(
            Totals.merged(part.by_samples for part in parts),
            Totals.merged(part.by_count for part in parts),
            {prefix: set().union(*(part.counts.get(prefix, ()) for part in parts)) for prefix in prefixes},
            Totals.merged(part.unweighted for part in parts),
        )

    def means(self) -> dict[str, float]:
        usable = tuple(prefix for prefix, counts in self.counts.items() if _are_usable(counts))
        by_count = {name: mean for name, mean in self.by_count.means().items() if name.startswith(usable)}
        return self.unweighted.means() | self.by_samples.means() | by_count


def _are_usable(counts: set[Count]) -> bool:
    kinds = {count.kind for count in counts}
    # A divisor that is the same in every batch may be the number of classes, and says nothing of a short batch.
    return len(kinds) == 1 and kinds != {targets.SUM} and (kinds != {targets.DIVISOR} or len(counts) > 1)
