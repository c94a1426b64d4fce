"""What the checks of a loss function's arguments share."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from trainkit.analysis.fields import describe
from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.terms import Term
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Finding
from trainkit.preflight import Lab

# What any mistake in the loss can lead to.
LOSS_SYMPTOMS = (
    *POOR_FIT,
    *WEAK_GRADIENT,
    "exploding-gradient",
    "first-loss-too-high",
    "step-warning",
    "weights-unchanged",
)


def each_term(lab: Lab, *tests: Callable[[Term], Finding | None]) -> Iterable[Finding]:
    """Runs the tests on each loss function of the first pass, and keeps the first finding of each code."""
    found = [finding for term in lab.first.terms or lab.first.loss_calls for test in tests if (finding := test(term))]
    return {finding.code: finding for finding in reversed(found)}.values()


def term_details(term: Term, culprit: Op | None = None) -> dict[str, Any]:
    """The `where` and the `evidence` of a finding about this term."""
    layer = (culprit or term.predictor).nearest_layer()
    return {
        "where": [*where_of(culprit, layer, term.op), *sorted(term.labeller.fields)],
        "evidence": {"prediction": describe(term.prediction), "target": describe(term.target)},
    }


def within(values: Tensor, low: float, high: float, slack: float = 0.0) -> bool:
    return not ((values < low - slack) | (values > high + slack)).any()
