"""What really enters each loss function, against what it expects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.operations import BINARY, CASTS, CLASSIFYING, CONVOLUTIONS, DROPOUTS, MOVES, REGRESSING, RESHAPES
from trainkit.analysis.terms import Term
from trainkit.data.batches import describe
from trainkit.findings import Finding
from trainkit.preflight.lab import Lab, Note, Results

_RECTIFIERS = {"relu", "leaky_relu", "gelu", "silu", "elu", "selu", "softplus", "mish", "hardswish"}
_SQUASHES = {"sigmoid", "tanh", "softmax", "hardsigmoid"}
_RANGES = {
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "relu": (0, math.inf),
    "softplus": (0, math.inf),
}
_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}
_TOLERANCE = 0.02  # wide enough for bf16


def check_losses(lab: Lab) -> Results:
    """At most one finding for each term, and one of each code."""
    seen = lab.first
    found: dict[str, Finding] = {}
    for term in seen.terms or seen.loss_calls:
        if finding := next(filter(None, (check(term, lab.stage) for check in _CHECKS)), None):
            found.setdefault(finding.code, finding)
    yield from found.values()
    if not found:
        yield from _check_sum(lab)
    if not seen.loss_calls and seen.error is None:
        yield Note("a custom loss")


def _swapped(term: Term, stage: str) -> Finding | None:
    if term.name in REGRESSING or term.predictor.learned or not term.labeller.requires_grad:
        return None
    if term.name == "kl_div" and term.prediction.max() <= 0:  # the target's logarithm: a reverse KL, on purpose
        return None
    return Finding(
        "loss-arguments-swapped", "warning", stage,
        f"{term.name} gets the target as its first argument and the model's output as its second.",
        **_about(term), help="Pass the model's output first, and the target second.",
    )  # fmt: skip


def _class_axis(term: Term, stage: str) -> Finding | None:
    if term.name not in CLASSIFYING:
        return None
    shape, layer = term.prediction.shape, term.predictor.origin(CASTS | RESHAPES)
    if len(shape) == 1 and len(term.target.shape) == 1 and not term.has_labels and term.labeller.fields:
        problem = f"gets one score for each sample, so it takes the {shape[0]} samples of the batch for classes"
    elif term.classes == 1:
        problem = "gets a single class, whose probability is always 1, so the loss is always 0"
    elif len(shape) > 1 and (layer.name == "linear" or layer.name in CONVOLUTIONS):
        axis = -1 if layer.name == "linear" else 1
        if layer.shape[axis] != shape[1] or math.prod(layer.shape[axis:][1:]) == math.prod(shape[2:]):
            return None
        problem = (
            f"reads classes from axis 1, but that is not where the last layer's {list(layer.shape)} output has them"
        )
    else:
        return None
    return Finding(
        "wrong-class-axis", "warning", stage, f"{term.name} {problem}.", **_about(term, layer),
        help="Give it scores shaped [batch, classes, ...]: move axes with transpose or permute, never with view. "
        "For one output, use binary_cross_entropy_with_logits.",
    )  # fmt: skip


def _logits(term: Term, stage: str) -> Finding | None:
    """Wherever raw scores are due: in the loss itself, or in the log_softmax or sigmoid ahead of it."""
    last, applied = term.predictor.origin(), "sigmoid" if term.name in BINARY else "softmax"
    if last.name == (
        "sigmoid" if term.name == "binary_cross_entropy" else "log_softmax"
    ) and term.name not in BINARY - {"binary_cross_entropy"}:
        last = last.inputs[0].origin()
    elif term.name not in ("cross_entropy", "binary_cross_entropy_with_logits"):
        return None
    name = (
        "softmax"
        if term.name == "cross_entropy" and _are_probabilities(term.prediction, term.class_axis)
        else last.name
    )
    if name in _SQUASHES - {"tanh"} or (name == "log_softmax" and applied == "sigmoid"):
        again = "again" if name == applied else "on top"
        return Finding(
            "activation-twice", "warning", stage,
            f"The model applies {name}, and {term.name} applies {applied} {again}, so the scores are squeezed "
            "into a narrow range and the loss cannot fall far.",
            **_about(term, last), help=f"Remove the {name}, and pass raw logits.",
        )  # fmt: skip
    if (
        name in _RECTIFIERS
        or name == "tanh"
        or (name in DROPOUTS and last.settings.get("training") and last.settings.get("p"))
    ):
        effect = (
            "zeroes logits at random"
            if name in DROPOUTS
            else "confines the logits to -1 to 1"
            if name == "tanh"
            else "clips the negative logits, and a class whose logit goes negative stops learning"
        )
        return Finding(
            "activation-on-logits", "warning", stage, f"A {name} after the last layer {effect}.",
            **_about(term, last), help=f"Remove the {name}: {term.name} needs the last layer's raw output.",
        )  # fmt: skip
    return None


def _normalisation(term: Term, stage: str) -> Finding | None:
    scores, last = term.prediction, term.predictor.origin()
    axis = term.class_axis if term.name in CLASSIFYING else -1
    if (
        term.name in CLASSIFYING | {"ctc_loss"}
        and last.name == "log_softmax"
        and not _are_probabilities(scores.exp(), axis)
    ):
        if (
            last.settings.get("dim", last.settings.get(1)) != 0
            and last.shape != tuple(scores.shape)
            and term.predictor.origin(MOVES - {"getitem"}) is not last
        ):
            return None  # a slice of the classes
        return Finding(
            "wrong-class-axis", "warning", stage,
            f"log_softmax normalises over the wrong axis: over the classes that {term.name} reads, the "
            "probabilities do not sum to 1.",
            **_about(term, last), help="Set dim to the axis of the classes.",
        )  # fmt: skip
    if (
        term.name in _LOG_PROBABILITIES
        and scores.max() > _TOLERANCE
        and (term.reduction != "none" or last.is_layer or last.name in _SQUASHES)
    ):
        given = "probabilities" if last.name in _SQUASHES else "raw scores"
        return Finding(
            "not-log-probabilities", "warning", stage,
            f"{term.name} expects log-probabilities but gets {given}, with no log_softmax.",
            **_about(term, last), help="Apply log_softmax to the raw scores, in place of any softmax.",
        )  # fmt: skip
    if term.name == "binary_cross_entropy" and not _within(scores, 0, 1):
        return Finding(
            "not-probabilities", "warning", stage,
            "binary_cross_entropy expects probabilities but gets raw scores, with no sigmoid.",
            **_about(term, last), help="Use binary_cross_entropy_with_logits.",
        )  # fmt: skip
    return None


def _targets(term: Term, stage: str) -> Finding | None:
    target, sums = term.target, None
    if term.has_labels or term.reduction == "none" or term.op.settings.get("log_target"):
        return None
    if term.name == "cross_entropy" and target.shape == term.prediction.shape:
        sums = target.sum(term.class_axis)
    elif term.name not in BINARY | {"kl_div"}:
        return None
    if _within(target, 0, 1, _TOLERANCE) and (sums is None or _within(sums, 0, 1, 0.2)):
        return None
    given = (
        "rows that sum to more than 1"
        if _within(target, 0, 1)
        else f"values from {target.min():.3g} to {target.max():.3g}"
    )
    return Finding(
        "targets-not-probabilities", "warning", stage,
        f"{term.name} expects its targets to be probabilities, but gets {given}.", **_about(term),
        help="Scale the targets to 0 to 1. For several labels a sample, use binary_cross_entropy_with_logits.",
    )  # fmt: skip


def _output_range(term: Term, stage: str) -> Finding | None:
    last, target = term.predictor.origin(), term.target.float()
    if (
        term.name == "binary_cross_entropy"
        and last.name == "softmax"
        and target.ndim > 1
        and not any(_within(target.sum(axis), 0, 1, _TOLERANCE) for axis in range(1, target.ndim))
    ):
        problem = "makes the outputs sum to 1, but a sample can have several labels"
    elif term.name in REGRESSING and last.name in _RANGES and not term.labeller.learned and term.reduction != "none":
        (low, high), margin = _RANGES[last.name], 0.25 * target.std().nan_to_num().item() + _TOLERANCE
        if ((target < low - margin) | (target > high + margin)).float().mean() < 0.1:
            return None
        span = f"{target.min():.3g} to {target.max():.3g}"
        problem = f"keeps the outputs within {low} to {high}, but the targets run from {span}"
    else:
        return None
    return Finding(
        "target-out-of-reach", "warning", stage, f"The final {last.name} {problem}.", **_about(term, last),
        help="Remove or change the final activation, or scale the targets to its range.",
    )  # fmt: skip


def _alignment(term: Term, stage: str) -> Finding | None:
    if term.name != "ctc_loss":
        return None
    if (term.target == (blank := term.op.settings.get("blank", 0))).any():
        problem = f"The targets of ctc_loss use {blank} as a label, but that is its blank"
        hint = "Give the blank an index of its own, and leave padding out of target_lengths."
    elif term.value == 0 and term.op.settings.get("zero_infinity"):
        problem = "Every input of ctc_loss is too short for its target, and zero_infinity hides that as a loss of 0"
        hint = "Give it scores shaped [time, batch, classes], with at least a time step for each label."
    else:
        return None
    return Finding("impossible-alignment", "warning", stage, f"{problem}.", **_about(term), help=hint)


_CHECKS: tuple[Callable[[Term, str], Finding | None], ...] = (
    _swapped, _class_axis, _logits, _normalisation, _targets, _output_range, _alignment,
)  # fmt: skip


def _check_sum(lab: Lab) -> Iterator[Finding]:
    """How the terms are put together."""
    terms = [term for term in lab.first.terms if term.op.requires_grad]
    weights = [term.weight for term in terms if term.weight]
    maximising = any(group.get("maximize") for group in lab.program.param_groups)
    main = lab.first.main
    alone = main is not None and math.isclose(main.value * (main.weight or 0), lab.first.value, rel_tol=1e-3)
    if (
        main
        and alone
        and main.reduction != "none"
        and weights
        and all((weight < 0) != maximising for weight in weights)
    ):
        yield Finding(
            "loss-maximised", "warning", lab.stage,
            f"{'The optimizer has maximize=True' if maximising else 'The loss is negated'}, "
            f"so training makes {main.name} worse.",
            lab.first.loss.place.where(), help="Minimise the loss as it is: it already has the minus sign.",
        )  # fmt: skip
    if weights and (cut := next((term for term in terms if term.weight is None), None)):
        yield Finding(
            "loss-term-detached", "warning", lab.stage,
            f"The {cut.name} term is detached before it joins the loss, so it shows in the total but trains nothing.",
            **_about(cut), help="Add the term itself, and detach only the copy that is logged.",
        )  # fmt: skip


def _about(term: Term, culprit: Op | None = None) -> dict[str, Any]:
    layer = (culprit or term.predictor).nearest_layer()
    places = [op.place for op in (culprit, layer, term.op) if op is not None]
    return {
        "where": list(dict.fromkeys([*(part for p in places for part in p.where()), *sorted(term.labeller.fields)])),
        "evidence": {"prediction": describe(term.prediction), "target": describe(term.target)},
    }


def _are_probabilities(values: Tensor, axis: int) -> bool:
    sums = values.sum(axis)
    return bool(values.min() >= 0) and torch.allclose(sums, torch.ones_like(sums), atol=_TOLERANCE)


def _within(values: Tensor, low: float, high: float, slack: float = 0.0) -> bool:
    return not ((values < low - slack) | (values > high + slack)).any()
