"""A classifier that has settled on the commonest class, and never predicts another."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from trainkit.analysis.imbalance import LOPSIDED, decisions
from trainkit.analysis.operations import CONVOLUTIONS
from trainkit.data import Batch
from trainkit.findings import Code, Finding
from trainkit.preflight import Lab

_MIN_RARE = 30  # targets of the other classes
_FOUND = 0.05  # the share of those that a model may hit by luck
_DENSE = 64  # targets for each sample, as in a mask
_TRIAL_STEPS = 50


PREDICTS_ONE_CLASS = Code(
    "predicts-one-class",
    severity="warning",
    stage="babysitter",
    means="the classes are imbalanced, and the model has settled on predicting the commonest for everything.",
    measured="one class has 80% of the targets or more, and the loss has no class weights. Late in the run, on up to "
    "48 training batches, under 5% of the other targets are found, and a trial of 50 more steps does not change that. "
    "With two classes or sigmoid scores it is `info`, since those are often only ranked, unless the targets are masks.",
    fix="weight the rare classes with `weight` or `pos_weight`, sample them more often, or use a Dice or focal loss.",
    limits="the probabilities may be sound, and meant for a lower threshold. A long run may find the class later.",
    symptoms=("loss-plateau",),
)


class _Count(NamedTuple):
    commonest: int
    share: float  # of the targets that have it
    rare: int  # targets of other classes
    found: int  # those of them that are predicted as any other class

    @property
    def is_one_class(self) -> bool:
        return self.share >= LOPSIDED and self.rare >= _MIN_RARE and self.found < _FOUND * self.rare


def one_class(lab: Lab, may_train: bool) -> list[Finding]:
    batches, term = lab.sampler.first(1000), lab.first.main
    lab.reset()
    if term is None or not (count := _count(lab, batches)) or not count.is_one_class:
        return []
    if may_train:
        for batch in itertools.islice(itertools.cycle(batches), _TRIAL_STEPS):
            lab.take_step([batch])
        if not (later := _count(lab, batches)) or not later.is_one_class:
            return []
    missed = count.rare - count.found
    layer = term.predictor.nearest_layer()
    is_mask = layer is not None and layer.name in CONVOLUTIONS and term.target.numel() >= _DENSE * lab.batch_size
    is_ranked = not is_mask and (not term.has_labels or term.classes == 2)
    return [
        PREDICTS_ONE_CLASS.finding(
            f"The classes are imbalanced and {term.name} has no class weights: {count.share:.1%} of the targets are "
            f"class {count.commonest}, and the model predicts it for {missed:,} of the other {count.rare:,} too.",
            sorted(term.labeller.fields),
            severity="info" if is_ranked else "warning",
            evidence={"share of the commonest class": count.share, "others found": count.found / count.rare},
            help="Weight the rare classes with weight or pos_weight, sample them more often, or use a Dice or focal "
            "loss.",
        )
    ]


def _count(lab: Lab, batches: Iterable[Batch]) -> _Count | None:
    pairs = []
    for batch in batches:
        term = lab.observe_as_is(batch).main
        if term is None or (decided := decisions(term)) is None:
            return None
        pairs.append(decided)
    predicted, labels = (torch.cat(side) for side in zip(*pairs, strict=True))
    commonest = int(labels.bincount().argmax())
    is_rare = labels != commonest
    found = int((predicted[is_rare] != commonest).sum())
    return _Count(commonest, 1 - is_rare.float().mean().item(), int(is_rare.sum()), found)
