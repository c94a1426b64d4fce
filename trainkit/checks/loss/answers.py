"""The loss is least where the prediction is right. It is run again on made-up predictions, free of the model."""

import math
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.analysis.graph import where_of
from trainkit.analysis.operations import LOSSES
from trainkit.analysis.precision import ROUNDING
from trainkit.analysis.tail import Tail
from trainkit.checks.loss.common import LOSS_SYMPTOMS
from trainkit.checks.loss.predictions import NOT_PROBABILITIES
from trainkit.checks.loss.targets import TARGETS_NOT_PROBABILITIES
from trainkit.checks.loss.terms import LOSS_MAXIMISED
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, OutOfTime, Results

_MASK = 64  # values for each sample, at least
_OVERLAPS = {"mul", "sub", "add"}
_SURE = 30.0  # a score at which a sigmoid or a softmax is certain


LOSS_PREFERS_CONSTANT = Code(
    "loss-prefers-constant",
    severity="warning",
    stage="verify_step",
    means="one output for all samples gets as low a loss as the right answers do, so the model has nothing to learn.",
    measured="the loss is run again with made-up scores in place of the last layer's. Either it is the same whichever "
    "sample gets which scores, at every scale that is tried, and the targets' mean does as well as the targets. Or the "
    "targets are classes, and calling everything positive does as well as a certain and right answer. Only a loss that "
    "meets one field of the batch is judged.",
    fix="compare each prediction with its own target, take `abs` or the square before the mean, and score the wrong "
    "classes as well as the right one. Hinge losses want labels of -1 and 1.",
    limits="a loss may be meant to match only the batch's mean, or to learn from positives alone.",
    symptoms=(*LOSS_SYMPTOMS, "samples-mixed"),
)


@check("verify_step", cost=0.3)
def check_right_answer(lab: Lab) -> Results:
    if lab.phase_name or lab.first.error or any(group.get("maximize") for group in lab.program.param_groups):
        return  # an adversary's loss is there to be made worse
    try:
        trace = lab.observe(lab.probe_batches[0], tail=True)
    except OutOfTime:  # the step itself has been verified
        return
    tail = trace.tail
    if tail is None or tail.target is None or tail.makers[tail.target].learned:
        return
    if any(term.by_hand for term in trace.terms) or all(op.name in LOSSES for op in tail.joins):
        return  # PyTorch's own losses keep the law, and other checks look at what they are given
    rows = lab.sampler.size(trace.batch) if lab.sampler.has_rows(trace.batch) else 0
    with suppress(RuntimeError, ValueError):  # the tail cannot take other values, as when they pick its shapes
        if math.isclose(tail.loss_with(tail.scores, tail.scores), trace.value, rel_tol=ROUNDING):
            target = tail.target.detach().float()
            found = _mask_unscaled(tail, target, rows) or _worst_when_right(tail, target) or _has_pole(tail, target)
            if not found and not trace.terms:  # beside one of PyTorch's losses, the data may be a mask or an action
                found = _blind_to_order(tail, target, rows) or _all_positive_will_do(tail)
            yield from filter(None, [found])


def _mask_unscaled(tail: Tail, target: Tensor, rows: int) -> Finding | None:
    prediction = tail.prediction
    is_mask = target.numel() == prediction.numel() >= _MASK * max(rows, 1) and torch.equal(target, target.round())
    if not is_mask or target.min() != 0 or target.max() < 2 or any(op.name not in _OVERLAPS for op in tail.joins[:1]):
        return None
    if any(source.origin().name != "field" for source in tail.joins[0].inputs if not source.learned):
        return None  # the step may have scaled it
    ends = [tail.run_with(tail.scores, _SURE * _noise(tail.scores)).get(prediction, prediction), prediction]
    if prediction is tail.scores or not all(0 <= each.min() <= each.max() <= 1 for each in ends):
        return None
    return TARGETS_NOT_PROBABILITIES.finding(
        f"The loss compares probabilities with a mask whose values run from 0 to {target.max():.0f}, not from 0 to 1.",
        _where(tail),
        help="Scale a binary mask to 0 and 1. Give a mask of class numbers a plane for each class.",
    )


def _worst_when_right(tail: Tail, target: Tensor) -> Finding | None:
    prediction = tail.prediction
    # For a pair, the label 1 may mean "alike" and the prediction a distance.
    is_pair_label = len(target.unique()) < 3 and (target.squeeze().ndim < 2 or _compares_labels(tail))
    if prediction.squeeze().shape != target.squeeze().shape or is_pair_label or not target.std() > 0:
        return None
    target = target.reshape(prediction.shape)
    start, noise = prediction.detach().float(), _noise(target)
    wrong = [start, (start + target) / 2, target.flip(0).roll(1, -1), torch.full_like(target, target.mean().item())]
    if is_share := all(0 <= values.min() <= values.max() <= 1 for values in (start, target)):
        wrong += [torch.ones_like(target), noise.sigmoid()]
    else:
        wrong += [target + scale * target.std() * noise for scale in (-1, 1)]
    right, losses = tail.loss_with(prediction, target), [tail.loss_with(prediction, values) for values in wrong]
    slack = 1e-4 * abs(max(losses) - min(losses))
    # A loss that merely grows with the prediction, as a cost does, is higher still beyond the target.
    if not all(loss < right - slack for loss in losses) or (
        not is_share and tail.loss_with(prediction, 2 * target) > right + 10 * slack
    ):
        return None
    return LOSS_MAXIMISED.finding(
        f"The loss has the wrong sign: it is highest, at {right:.3g}, where the prediction equals the target, so "
        "training turns the outputs away from their targets.",
        _where(tail),
        evidence={"for the right answer": right, "for wrong ones, at most": max(losses)},
        help="It measures agreement. Minimise its negative, or 1 minus it.",
    )


def _compares_labels(tail: Tail) -> bool:
    """Whether the target says which samples share a label."""
    made_by = tail.makers[tail.target].ancestors() if tail.target is not None else []
    return any(sum(bool(source.fields) for source in op.inputs) > 1 for op in made_by)


def _has_pole(tail: Tail, target: Tensor) -> Finding | None:
    """An overlap such as Dice divides by the sum of predictions and targets, which raw scores can bring to 0."""
    if target.min() < 0 or len(target.unique()) > 2:
        return None
    low, high = (tail.run_with(tail.scores, torch.full_like(tail.scores, score)) for score in (-1e3, 1e3))
    for call in tail.calls:
        divisor = call.arguments[0][1] if call.op.name == "div" and len(call.op.inputs) == 2 else None
        if divisor not in low or not tail.target_fields <= tail.makers[divisor].fields:
            continue
        if ((low[divisor] < 0) & (high[divisor] > 0)).any():
            return NOT_PROBABILITIES.finding(
                "The loss expects probabilities but gets raw scores, with no sigmoid or softmax: negative scores "
                "take its denominator through zero, where the loss falls without limit.",
                [*call.op.place.where(), *_where(tail)],
                evidence={"line": call.op.place.source},
                help="Apply sigmoid or softmax to the scores before this loss.",
            )
    return None


def _blind_to_order(tail: Tail, target: Tensor, rows: int) -> Finding | None:
    scores = tail.scores
    if scores.numel() != target.numel() or rows < 2 or len(scores) != rows or (target == target[:1]).all():
        return None
    target = target.reshape(scores.shape)
    for values in (target, _noise(target), _SURE * _noise(target)):
        loss = tail.loss_with(scores, values)
        moved = (tail.loss_with(scores, other) for other in (values.roll(1, 0), values.flip(0), values.roll(2, 0)))
        if not all(math.isclose(loss, other, rel_tol=1e-5, abs_tol=1e-6 * target.std().item()) for other in moved):
            return None
    right, constant = (tail.loss_with(scores, values) for values in (target, target.mean(0).expand_as(target)))
    if constant > right + 1e-5 * (abs(right) + target.std().item()):  # it matches distributions, and needs no pairs
        return None
    return LOSS_PREFERS_CONSTANT.finding(
        "The loss is the same whichever sample gets which prediction, so it never compares a prediction with its own "
        "target, and a constant output does as well as the right ones.",
        _where(tail),
        evidence={"for the targets themselves": right, "for their mean": constant},
        help="Give prediction and target the same shape, so that they do not broadcast, and take abs or the square "
        "of each error before the mean.",
    )


def _all_positive_will_do(tail: Tail) -> Finding | None:
    scores, labels = tail.scores, tail.target
    assert labels is not None
    if not labels.is_floating_point() and labels.numel() * scores.shape[-1] == scores.numel() > labels.numel():
        labels = F.one_hot(labels.long(), scores.shape[-1])
    if labels.squeeze().shape != scores.squeeze().shape or labels.float().unique().tolist() != [0, 1]:
        return None
    signs = 2 * labels.float().reshape(scores.shape) - 1
    right, positive, negative = (tail.loss_with(scores, _SURE * each) for each in (signs, signs.abs(), -signs.abs()))
    if not (right < negative and positive <= right + 1e-5 * (negative - right)):
        return None
    return LOSS_PREFERS_CONSTANT.finding(
        "The loss only rewards a high score where the target is 1, and nothing lowers the other scores, so calling "
        "everything positive does as well as the right answers.",
        _where(tail),
        evidence={"for the right answers": right, "for all positive": positive, "for all negative": negative},
        help="For one class a sample, apply log_softmax first. For binary targets, add the term for the zeros; a hinge "
        "loss wants labels of -1 and 1.",
    )


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _where(tail: Tail) -> list[str]:
    return [*where_of(tail.joins[0]), *sorted(tail.target_fields)]
