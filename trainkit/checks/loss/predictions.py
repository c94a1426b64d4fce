"""The prediction that really enters each loss function, against what that function expects."""

import math
from typing import Any

from torch import Tensor

from trainkit.analysis import cures
from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.observation import Observation
from trainkit.analysis.operations import BINARY, CASTS, CLASSIFYING, CONVOLUTIONS, DROPOUTS, MOVES, REGRESSING, RESHAPES
from trainkit.analysis.precision import ROUNDING
from trainkit.analysis.properties import CLAMPS, RECTIFIERS, normalised_scores, rectifies
from trainkit.analysis.terms import Term
from trainkit.checks.loss.common import LOSS_SYMPTOMS, each_term, term_details, within
from trainkit.findings import FAILED_STEP, Code, Finding, check
from trainkit.preflight import Lab, Note, Results

_TO_PROBABILITIES = {"sigmoid", "softmax", "hardsigmoid"}
_SQUASHES = _TO_PROBABILITIES | {"tanh"}
_LOG_PROBABILITIES = {"nll_loss", "kl_div", "ctc_loss"}


LOSS_ARGUMENTS_SWAPPED = Code(
    "loss-arguments-swapped",
    severity="warning",
    stage="verify_step",
    means="the loss gets the target first and the model's output second.",
    measured="its first argument depends on no parameter, and its second requires a gradient. The regression losses "
    "are symmetric, and are left out, as is a reverse KL divergence that gets log-probabilities first.",
    fix="pass the model's output first.",
    limits="a reverse cross-entropy swaps them on purpose.",
    symptoms=(
        *LOSS_SYMPTOMS,
        "activation-on-logits",
        "activation-twice",
        "not-log-probabilities",
        "not-probabilities",
        "targets-not-probabilities",
    ),
)

WRONG_CLASS_AXIS = Code(
    "wrong-class-axis",
    severity="warning",
    stage="verify_step",
    means="the loss takes another axis for the classes than the model does.",
    measured="cross-entropy or NLL gets a single class, or one score for each sample with float targets, or scores "
    "whose class axis was moved by a reshape. Or the probabilities from a `log_softmax` do not sum to 1, within 0.02, "
    "over the axis that the loss reads.",
    fix="give it `[batch, classes, ...]`, moving axes with `transpose` or `permute`, and set `dim` to the classes. "
    "For one output, use `binary_cross_entropy_with_logits`.",
    limits="a ranking loss may take the batch for its classes on purpose.",
    symptoms=(
        *LOSS_SYMPTOMS,
        "activation-on-logits",
        "activation-twice",
        "graph-cut",
        "label-out-of-range",
        "not-log-probabilities",
        "samples-mixed",
        "targets-not-probabilities",
    ),
)

ACTIVATION_TWICE = Code(
    "activation-twice",
    severity="warning",
    stage="verify_step",
    means="the model squashes its scores and the loss does so again, so the loss cannot fall far.",
    measured="where raw logits are due, the last operation is `softmax`, `sigmoid` or `hardsigmoid`, or `log_softmax` "
    "ahead of a sigmoid. For cross-entropy, scores that are not negative and sum to 1 count too.",
    fix="remove the activation, and pass raw logits.",
    limits="the scores may be bounded on purpose.",
    symptoms=LOSS_SYMPTOMS,
    cure=cures.skip({*_TO_PROBABILITIES, "log_softmax"}),
)

ACTIVATION_ON_LOGITS = Code(
    "activation-on-logits",
    severity="warning",
    stage="verify_step",
    means="an activation or dropout after the last layer distorts the logits.",
    measured="where raw logits are due, the last operation is a rectifier such as ReLU, GELU or a clamp at 0, `tanh`, "
    "or active dropout. Ahead of the `log_softmax` of a loss that is written by hand, only a rectifier counts.",
    fix="remove the activation or the dropout, and pass raw logits.",
    limits="some published models end in a ReLU, and still train.",
    symptoms=(*LOSS_SYMPTOMS, "dead-units"),
    cure=cures.skip({*RECTIFIERS, *CLAMPS, *DROPOUTS, "tanh"}),
)

NOT_LOG_PROBABILITIES = Code(
    "not-log-probabilities",
    severity="warning",
    stage="verify_step",
    means="`nll_loss`, `kl_div` or `ctc_loss` gets raw scores or probabilities.",
    measured='its input has a value over 0.02. With `reduction="none"`, the input must come straight from a layer or '
    "a squashing function.",
    fix="apply `log_softmax` to the raw scores, in place of any `softmax`.",
    limits="`nll_loss` may be used only to pick out the target's score.",
    symptoms=LOSS_SYMPTOMS,
    cure=cures.change_arguments({"nll_loss"}, lambda scores, target: (scores.log_softmax(1), target)),
)

NOT_PROBABILITIES = Code(
    "not-probabilities",
    severity="warning",
    stage="verify_step",
    means="`binary_cross_entropy`, or an overlap such as Dice, gets raw scores.",
    measured="its input has a value outside 0 to 1. PyTorch raises on that, which makes this an error. Or the loss "
    "divides by a sum of scores and binary targets, and negative scores can take that sum through zero.",
    fix="use `binary_cross_entropy_with_logits`, or apply a sigmoid.",
    limits="the input may be a probability that rounding took past 1. Clamp it then.",
    symptoms=(*FAILED_STEP, *LOSS_SYMPTOMS),
    cure=cures.change_arguments({"binary_cross_entropy"}, lambda scores, target: (scores.sigmoid(), target)),
)


@check("verify_step")
def check_predictions(lab: Lab) -> Results:
    yield from each_term(lab, _swapped, _class_axis, _activation_on_logits, _normalisation)
    if not lab.first.loss_calls and lab.first.error is None:
        yield Note("a custom loss")
        yield from _in_custom_loss(lab.first)


def _swapped(term: Term) -> Finding | None:
    if term.name in REGRESSING or term.predictor.learned or not term.labeller.requires_grad:
        return None
    if term.name == "kl_div" and term.prediction.max() <= 0:  # the target's logarithm: a reverse KL, on purpose
        return None
    return LOSS_ARGUMENTS_SWAPPED.finding(
        f"{term.name} gets the target as its first argument and the model's output as its second.",
        help="Pass the model's output first, and the target second.",
        **term_details(term),
    )


def _class_axis(term: Term) -> Finding | None:
    if term.name not in CLASSIFYING:
        return None
    shape, layer = term.prediction.shape, term.predictor.origin(CASTS | RESHAPES)
    if len(shape) == 1 and len(term.target.shape) == 1 and not term.has_labels and term.labeller.fields:
        problem = f"gets one score for each sample, so it takes the {shape[0]} samples of the batch for classes"
    elif term.classes == 1:
        problem = "gets a single class, whose probability is always 1, so the loss is always 0"
    elif len(shape) > 1 and (layer.name == "linear" or layer.name in CONVOLUTIONS):
        axis = -1 if layer.name == "linear" else 1
        # Axis 1 has the right size. It holds the classes only if as many values follow it as follow the layer's.
        if layer.shape[axis] != shape[1] or math.prod(layer.shape[axis:][1:]) == math.prod(shape[2:]):
            return None
        problem = (
            f"reads classes from axis 1, but that is not where the last layer's {list(layer.shape)} output has them"
        )
    else:
        return None
    return WRONG_CLASS_AXIS.finding(
        f"{term.name} {problem}.",
        help="Give it scores shaped [batch, classes, ...]: move axes with transpose or permute, never with view. "
        "For one output, use binary_cross_entropy_with_logits.",
        **term_details(term, layer),
    )


def _activation_on_logits(term: Term) -> Finding | None:
    """An activation where raw scores are due: in the loss itself, or in the log_softmax or sigmoid ahead of it."""
    last, applied = term.predictor.origin(), "sigmoid" if term.name in BINARY else "softmax"
    expected_last = "sigmoid" if term.name == "binary_cross_entropy" else "log_softmax"
    if last.name == expected_last and term.name != "binary_cross_entropy_with_logits":
        last = last.inputs[0].origin()
    elif term.name not in ("cross_entropy", "binary_cross_entropy_with_logits"):
        return None
    name = term.activation or ("relu" if rectifies(last) else last.name)
    if term.name == "cross_entropy" and _are_probabilities(term.prediction, term.class_axis):
        name = "softmax"  # however it was written
    return _judge_activation(last, name, applied, "the loss" if term.by_hand else term.name, term_details(term, last))


def _in_custom_loss(trace: Observation) -> list[Finding]:
    """The same, where log-probabilities of the last layer's scores go into a loss that is written by hand."""
    for op in reversed(trace.ops):
        if op.is_layer and op in trace.upstream:
            break
        if op in trace.upstream and op.requires_grad and (scores := normalised_scores(op)):
            last = scores.origin()
            # A policy may bound its scores on purpose, so here only what no loss could want counts.
            if (last.name == "softmax" or rectifies(last)) and last.inputs[0].origin().is_layer:
                name = "relu" if rectifies(last) else last.name
                details = {"where": where_of(last, last.nearest_layer(), op)}
                return [found for found in [_judge_activation(last, name, "softmax", "the loss", details)] if found]
    return []


def _judge_activation(last: Op, name: str, applied: str, loss: str, details: dict[str, Any]) -> Finding | None:
    if name in _TO_PROBABILITIES or (name == "log_softmax" and applied == "sigmoid"):
        again = "again" if name == applied else "on top"
        return ACTIVATION_TWICE.finding(
            f"The model applies {name}, and {loss} applies {applied} {again}, so the scores are squeezed "
            "into a narrow range and the loss cannot fall far.",
            help=f"Remove the {name}, and pass raw logits.",
            **details,
        )
    if name == "relu":
        name = last.name if rectifies(last) else "ReLU, written by hand,"
        effect = "clips the negative logits, and a class whose logit goes negative stops learning"
    elif name == "tanh":
        effect = "confines the logits to -1 to 1"
    elif name in DROPOUTS and last.settings.get("training") and last.settings.get("p"):
        effect = "zeroes logits at random"
    else:
        return None
    return ACTIVATION_ON_LOGITS.finding(
        f"A {name} after the last layer {effect}.",
        help=f"Remove it: {loss} needs the last layer's raw output.",
        **details,
    )


def _normalisation(term: Term) -> Finding | None:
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
            return None  # the loss gets a slice of the classes, which need not sum to 1
        return WRONG_CLASS_AXIS.finding(
            f"log_softmax normalises over the wrong axis: over the classes that {term.name} reads, the "
            "probabilities do not sum to 1.",
            help="Set dim to the axis of the classes.",
            **term_details(term, last),
        )
    if (
        term.name in _LOG_PROBABILITIES
        and scores.max() > ROUNDING
        and (term.reduction != "none" or last.is_layer or last.name in _SQUASHES)
    ):
        given = "probabilities" if last.name in _SQUASHES else "raw scores"
        return NOT_LOG_PROBABILITIES.finding(
            f"{term.name} expects log-probabilities but gets {given}, with no log_softmax.",
            help="Apply log_softmax to the raw scores, in place of any softmax.",
            **term_details(term, last),
        )
    if term.name == "binary_cross_entropy" and not within(scores, 0, 1):
        return NOT_PROBABILITIES.finding(
            "binary_cross_entropy expects probabilities but gets raw scores, with no sigmoid.",
            help="Use binary_cross_entropy_with_logits.",
            **term_details(term, last),
        )
    return None


def _are_probabilities(values: Tensor, axis: int) -> bool:
    return bool(values.min() >= 0) and within(values.sum(axis), 1, 1, ROUNDING)
