"""Targets that the loss function cannot take, or that the model cannot reach."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from trainkit.analysis.alignment import LENGTHEN_HINT, Shortfall, too_short
from trainkit.analysis.graph import Op
from trainkit.analysis.operations import BINARY, REGRESSING
from trainkit.analysis.precision import ROUNDING
from trainkit.analysis.recorder import Recorder
from trainkit.analysis.terms import Term
from trainkit.checks.loss.common import LOSS_SYMPTOMS, each_term, term_details, within
from trainkit.checks.sequences.probing import probe
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, OutOfTime, Results

_MANY_SHORT = 0.1  # of the samples
_RANGES: dict[str, tuple[float, float]] = (
    dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (0, 1))
    | dict.fromkeys(("tanh", "softsign", "normalize", "recurrent layer"), (-1, 1))
    | dict.fromkeys(("relu", "softplus", "exp", "abs"), (0, math.inf))
    | {"log_softmax": (-math.inf, 0), "relu6": (0, 6), "elu": (-1, math.inf)}
)


IMPOSSIBLE_ALIGNMENT = Code(
    "impossible-alignment",
    severity="warning",
    stage="verify_step",
    means="`ctc_loss` cannot align its inputs with its targets.",
    measured="a target has the blank's index within its length, or `zero_infinity` has made the first loss 0. Or it "
    "hides inputs that are too short in the sampled batches: a warning from 10% of the samples, and otherwise `info`.",
    fix="give the blank an index of its own, and each input at least a time step for each label.",
    limits="the first batch may be the only one whose inputs are all too short.",
    symptoms=LOSS_SYMPTOMS,
)

TARGETS_NOT_PROBABILITIES = Code(
    "targets-not-probabilities",
    severity="warning",
    stage="verify_step",
    means="a loss that takes soft targets gets other values, such as 0 and 255.",
    measured="a target of binary cross-entropy, `kl_div` or soft cross-entropy is over 0.02 outside 0 to 1, or a row "
    'of cross-entropy\'s sums to over 1.2. Losses with `reduction="none"` or `log_target` are left out. '
    "A loss of your own counts if it meets probabilities with a mask of whole numbers over 1.",
    fix="scale the targets to 0 to 1. For several labels a sample, use `binary_cross_entropy_with_logits`.",
    limits="the targets may be counts or carry weights on purpose.",
    symptoms=LOSS_SYMPTOMS,
)

TARGET_OUT_OF_REACH = Code(
    "target-out-of-reach",
    severity="warning",
    stage="verify_step",
    means="the final activation cannot produce the targets.",
    measured="in a regression, 10% of the targets or more lie outside the range of a final activation or "
    "recurrent layer, by over a quarter of their deviation plus 0.02. Or `softmax` feeds "
    "`binary_cross_entropy` while a sample has several labels.",
    fix="remove or change the activation, or scale the targets to its range.",
    limits="noisy targets may stray outside a range that the true values keep.",
    symptoms=LOSS_SYMPTOMS,
)


@check("verify_step")
def check_targets(lab: Lab) -> Results:
    found = list(each_term(lab, _targets, _output_range, _alignment))
    yield from found
    if all(finding.code != IMPOSSIBLE_ALIGNMENT.name for finding in found):
        yield from _hidden_by_zero_infinity(lab)


def _targets(term: Term) -> Finding | None:
    target, sums = term.target, None
    if term.has_labels or term.reduction == "none" or term.op.settings.get("log_target"):
        return None
    if term.name == "cross_entropy" and target.shape == term.prediction.shape:
        sums = target.sum(term.class_axis)
    elif term.name not in BINARY | {"kl_div"}:
        return None
    if within(target, 0, 1, ROUNDING) and (sums is None or within(sums, 0, 1, 0.2)):
        return None
    given = (
        "rows that sum to more than 1"
        if within(target, 0, 1)
        else f"values from {target.min():.3g} to {target.max():.3g}"
    )
    return TARGETS_NOT_PROBABILITIES.finding(
        f"{term.name} expects its targets to be probabilities, but gets {given}.",
        help="Scale the targets to 0 to 1. For several labels a sample, use binary_cross_entropy_with_logits.",
        **term_details(term),
    )


def _output_range(term: Term) -> Finding | None:
    last, target = term.predictor.origin(), term.target.float()
    while last.name in ("cat", "stack") and len({source.origin().name for source in last.inputs}) == 1:
        last = last.inputs[0].origin()
    name = "recurrent layer" if _is_gated(last) else term.activation or last.name
    if (
        term.name == "binary_cross_entropy"
        and last.name == "softmax"
        and target.ndim > 1
        and not any(within(target.sum(axis), 0, 1, ROUNDING) for axis in range(1, target.ndim))
    ):
        problem = "makes the outputs sum to 1, but a sample can have several labels"
    elif term.name in REGRESSING and name in _RANGES and not term.labeller.learned and term.reduction != "none":
        low, high = _RANGES[name]
        margin = 0.25 * target.std().nan_to_num().item() + ROUNDING  # room for noise in the targets
        if ((target < low - margin) | (target > high + margin)).float().mean() < 0.1:
            return None
        span = f"{target.min():.3g} to {target.max():.3g}"
        problem = f"keeps the outputs within {low} to {high}, but the targets run from {span}"
    else:
        return None
    return TARGET_OUT_OF_REACH.finding(
        f"The final {name} {problem}.",
        help="Remove or change the final activation, or scale the targets to its range.",
        **term_details(term, last),
    )


def _is_gated(op: Op) -> bool:
    """Whether it ends in a tanh. An LSTM with a projection has narrower outputs than its gates."""
    gates = {"lstm": 4, "lstm_cell": 4, "gru": 3, "gru_cell": 3, "rnn_tanh": 1, "rnn_tanh_cell": 1}.get(op.name)
    return gates is not None and bool(op.weights) and gates * op.shape[-1] >= len(op.weights[0])


def _alignment(term: Term) -> Finding | None:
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
    return IMPOSSIBLE_ALIGNMENT.finding(f"{problem}.", help=hint, **term_details(term))


class _Lengths(Recorder):
    def __init__(self, model: nn.Module, fields: Mapping[str, Tensor]) -> None:
        super().__init__(model, fields)
        self.short: list[Shortfall] = []
        self.rows = 0

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name == "ctc_loss":
            self.short += too_short(args)
            self.rows += args[0].shape[1] if args[0].ndim > 2 else 1


def _hidden_by_zero_infinity(lab: Lab) -> Results:
    """Without `zero_infinity` such a sample makes the step fail, and the failure names it."""
    term = next((t for t in lab.first.terms if t.name == "ctc_loss" and t.op.settings.get("zero_infinity")), None)
    if term is None:
        return
    short, rows = list[Shortfall](), 0
    with suppress(OutOfTime):
        for trace in lab.observations:
            lengths, _ = probe(lab, trace.batch, _Lengths)
            short, rows = short + lengths.short, rows + lengths.rows
    if short:
        yield IMPOSSIBLE_ALIGNMENT.finding(
            f"In {len(short)} of {rows} sampled rows the input of ctc_loss is too short for its target, such as "
            f"{short[0].steps} time steps where {short[0].needed} are needed. zero_infinity gives them a loss of 0, so "
            "they teach nothing.",
            severity="warning" if len(short) >= max(_MANY_SHORT * rows, 4) else "info",
            help=LENGTHEN_HINT,
            **term_details(term),
        )
