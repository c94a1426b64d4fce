"""What the checks of a loss function's arguments share."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from trainkit.analysis.fields import describe
from trainkit.analysis.graph import Op
from trainkit.analysis.terms import Term
from trainkit.findings import Finding
from trainkit.preflight import Lab

TOLERANCE = 0.02  # wide enough for bf16


def each_term(lab: Lab, *judges: Callable[[Term], Finding | None]) -> Iterable[Finding]:
    """What the judges find in the loss functions of the first pass: one finding of each code."""
    found = [
        finding for term in lab.first.terms or lab.first.loss_calls for judge in judges if (finding := judge(term))
    ]
    return {finding.code: finding for finding in reversed(found)}.values()


def about(term: Term, culprit: Op | None = None) -> dict[str, Any]:
    """The `where` and the `evidence` of a finding about this term."""
    layer = (culprit or term.predictor).nearest_layer()
    places = [op.place for op in (culprit, layer, term.op) if op is not None]
    return {
        "where": list(dict.fromkeys([*(part for p in places for part in p.where()), *sorted(term.labeller.fields)])),
        "evidence": {"prediction": describe(term.prediction), "target": describe(term.target)},
    }


def within(values: Tensor, low: float, high: float, slack: float = 0.0) -> bool:
    return not ((values < low - slack) | (values > high + slack)).any()
