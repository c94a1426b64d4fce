"""What depth does to the signal: whether it fades, grows without bound, or is never bent."""

from __future__ import annotations

import itertools
import os

from trainkit.analysis.graph import Op
from trainkit.analysis.operations import CONVOLUTIONS, DROPOUTS, MOVES
from trainkit.findings import Finding, Severity
from trainkit.preflight.lab import Lab, Results

_SUSPECT, _CERTAIN = 1e3, 1e5  # the factor from the first layer to the last
_LINEAR = MOVES | DROPOUTS | CONVOLUTIONS | {"linear", "add", "cat", "mean", "batch_norm", "source", "field"}


def check_signal(lab: Lab) -> Results:
    """The signal is how much a layer's output differs between samples, which leaves the biases out."""
    seen = lab.first
    layers = [op for op in seen.layers[:-1] if op in seen.spreads]  # a head may start small on purpose
    spreads = [seen.spreads[op] for op in layers]
    live = list(itertools.takewhile(bool, spreads))
    if len(live) < 4:
        return
    gains = [after / before for before, after in itertools.pairwise(live)]
    factor = max(live[-2:]) / live[0] if live[-1] < live[0] else min(live[-2:]) / live[0]
    steady = sum(gain < 0.8 if factor < 1 else gain > 1.25 for gain in gains) > 0.7 * len(gains)
    size = max(factor, 1 / factor)
    if not steady or size < _SUSPECT:
        return
    severity: Severity = "warning" if lab.learns is False or (size > _CERTAIN and not lab.learns) else "info"
    evidence = {
        "first layer": live[0],
        "last layer": live[-1],
        "gain per layer": (live[-1] / live[0]) ** (1 / len(gains)),
    }
    hint = "Add normalisation or residual connections, or initialise with nn.init.kaiming_normal_."
    if factor < 1:
        yield Finding(
            "signal-vanishes", severity, lab.stage,
            f"With this initialisation the signal shrinks at each of {len(layers)} layers and vanishes, by a factor "
            f"of {size:.0e} in all, and the gradient with it: the output hardly depends on the input.",
            _stack(layers), evidence=evidence, help=hint,
        )  # fmt: skip
    else:
        yield Finding(
            "signal-explodes", severity, lab.stage,
            f"The initial weights are too large: the signal grows at each of {len(layers)} layers, by a factor of "
            f"{size:.0e} in all.",
            _stack(layers), evidence=evidence, help=hint,
        )  # fmt: skip


def check_nonlinearity(lab: Lab) -> Results:
    """Two linear layers may be a bottleneck or a low-rank product. Three are a missing activation."""
    term = lab.first.main
    if term is None:
        return
    ops = term.predictor.origin(MOVES | {"log_softmax", "sigmoid"}).ancestors()
    chain = [op for op in reversed(ops) if op.is_layer]
    stacked = len(chain) >= 3 and all(before in after.ancestors() for before, after in itertools.pairwise(chain))
    if all(op.name in _LINEAR or "avg_pool" in op.name for op in ops) and stacked:
        yield Finding(
            "no-activation", "warning", lab.stage,
            f"There is no activation between the model's {len(chain)} layers, so together they are one linear map.",
            _stack(chain), help="Put a ReLU or GELU between them, and use its result: x = F.relu(x).",
        )  # fmt: skip


def _stack(layers: list[Op]) -> list[str]:
    """The module that holds these layers, and the first and last of them."""
    paths = [op.place.module or "" for op in layers]
    common = os.path.commonprefix([path.split(".") for path in paths])  # noqa: RUF071, these are lists
    return [path for path in dict.fromkeys([".".join(common), paths[0], paths[-1]]) if path]
