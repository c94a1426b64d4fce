"""Problems of deep stacks: a signal that fades or explodes from layer to layer, and missing activations."""

import itertools
import os
from typing import Any

from trainkit.analysis import cures
from trainkit.analysis.graph import Op
from trainkit.analysis.operations import CONVOLUTIONS, DROPOUTS, MOVES
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, check
from trainkit.preflight import Lab, Results

_SUSPECT_FACTOR, _CERTAIN_FACTOR = 1e3, 1e5  # the factor from the first layer to the last
_LINEAR = MOVES | DROPOUTS | CONVOLUTIONS | {"linear", "add", "cat", "mean", "batch_norm", "source", "field"}


SIGNAL_VANISHES = Code(
    "signal-vanishes",
    severity="warning",
    stage="model",
    means="the differences between samples shrink from layer to layer, so the output hardly depends on the input.",
    measured="over four or more layers before the head they shrink 1,000-fold, and by over 20% at more than 70% of "
    "the layers. It is a warning if the model does not learn, or past 1e5 unless it is known to learn. Otherwise it "
    "is `info`.",
    fix="add normalisation or residual connections, or initialise with `nn.init.kaiming_normal_`.",
    limits="layers are compared in the order in which they run, though they may lie on different branches.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "dead-units", "weights-unchanged"),
    cure=cures.reinitialise_all,
)

SIGNAL_EXPLODES = Code(
    "signal-explodes",
    severity="warning",
    stage="model",
    means="the initial weights are too large, so the signal grows from layer to layer.",
    measured="over four or more layers before the head, the differences between samples grow 1,000-fold, and by over "
    "25% at more than 70% of the layers. It is a warning if the model does not learn, or past 1e5 unless it is known "
    "to learn. Otherwise it is `info`.",
    fix="add normalisation or residual connections, or initialise with `nn.init.kaiming_normal_`.",
    limits="a final normalisation may make the growth harmless.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "exploding-gradient", "first-loss-too-high", "saturated-units"),
    cure=cures.reinitialise_all,
)

NO_ACTIVATION = Code(
    "no-activation",
    severity="warning",
    stage="model",
    means="the model's layers together are one linear map.",
    measured="three or more layers in a chain lead to the loss, with only linear operations, dropout and BatchNorm "
    "between them. Two layers are `info`, unless the model does not learn and they are no bottleneck.",
    fix="put a ReLU or GELU between them, and use its result: `x = F.relu(x)`.",
    limits="a deep linear model may be meant.",
    symptoms=("cannot-overfit", "loss-plateau"),
)


@check("model")
def check_signal(lab: Lab) -> Results:
    """The signal is how much a layer's output differs between samples, which leaves the biases out."""
    trace = lab.first
    layers = [op for op in trace.layers[:-1] if op in trace.spreads]  # a head may start small on purpose
    layers = [op for op in layers if not lab.is_foreign(op)]
    spreads = list(itertools.takewhile(bool, (trace.spreads[op] for op in layers)))  # up to the first that is 0
    if len(spreads) < 4:
        return
    gains = [after / before for before, after in itertools.pairwise(spreads)]
    # Take the milder of the last two layers, so that one odd layer does not decide.
    factor = max(spreads[-2:]) / spreads[0] if spreads[-1] < spreads[0] else min(spreads[-2:]) / spreads[0]
    steady = sum(gain < 0.8 if factor < 1 else gain > 1.25 for gain in gains) > 0.7 * len(gains)
    size = max(factor, 1 / factor)
    if not steady or size < _SUSPECT_FACTOR:
        return
    details: dict[str, Any] = {
        "where": _where(layers),
        "severity": "warning" if lab.learns is False or (size > _CERTAIN_FACTOR and not lab.learns) else "info",
        "evidence": {
            "first layer": spreads[0],
            "last layer": spreads[-1],
            "gain per layer": (spreads[-1] / spreads[0]) ** (1 / len(gains)),
        },
        "help": "Add normalisation or residual connections, or initialise with nn.init.kaiming_normal_.",
    }
    if factor < 1:
        yield SIGNAL_VANISHES.finding(
            f"With this initialisation the signal shrinks at each of {len(layers)} layers and vanishes, by a factor "
            f"of {size:.0e} in all, and the gradient with it: the output hardly depends on the input.",
            **details,
        )
    else:
        yield SIGNAL_EXPLODES.finding(
            f"The initial weights are too large: the signal grows at each of {len(layers)} layers, by a factor of "
            f"{size:.0e} in all.",
            **details,
        )


@check("model")
def check_nonlinearity(lab: Lab) -> Results:
    """Two linear layers may be a bottleneck or a low-rank product. Three are a missing activation."""
    term = lab.first.main
    if term is None:
        return
    ops = term.predictor.origin(MOVES | {"log_softmax", "sigmoid"}).ancestors()
    chain = [op for op in reversed(ops) if op.is_layer]
    stacked = len(chain) >= 2 and all(before in after.ancestors() for before, after in itertools.pairwise(chain))
    if all(op.name in _LINEAR or "avg_pool" in op.name for op in ops) and stacked:
        yield NO_ACTIVATION.finding(
            f"There is no activation between the model's {len(chain)} layers, so together they are one linear map.",
            _where(chain),
            severity="warning" if len(chain) > 2 or (lab.learns is False and not _is_low_rank(*chain)) else "info",
            help="Put a ReLU or GELU between them, and use its result: x = F.relu(x).",
        )


def _is_low_rank(first: Op, second: Op) -> bool:
    """A product that is narrowest in the middle, as word2vec's is, says something even with no activation."""
    return first.shape[-1] < min(second.shape[-1], max(first.weights[0].shape))


def _where(layers: list[Op]) -> list[str]:
    """The module that holds these layers, and the first and last of them."""
    paths = [op.place.module or "" for op in layers]
    common = os.path.commonprefix([path.split(".") for path in paths])  # noqa: RUF071, these are lists
    return [path for path in (".".join(common), paths[0], paths[-1]) if path]
