"""An initialisation that can never learn: units that start alike, get the same gradient, and so stay alike."""

import itertools

import torch
from torch import Tensor

from trainkit.analysis import cures
from trainkit.data import has_values
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, check, listed
from trainkit.preflight import Lab, Results

_STEPS = 6  # a zero-initialised head, gate or adapter has come apart by then


SYMMETRIC_INIT = Code(
    "symmetric-init",
    severity="warning",
    stage="model",
    means="a layer's units start alike, get the same gradient and can never come apart.",
    measured="all rows of the weight are equal, and after six steps they and their gradients still are. A lone layer "
    "with a zero gradient counts only if the model does not learn.",
    fix="initialise hidden layers at random. Only the last layer of a model or of a residual branch may start at zero.",
    limits="zero-initialised layers behind a gate that opens later look the same.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "dead-units", "weights-unchanged"),
    cure=cures.reinitialise,
)


@check("model", cost=0.25)
def check_symmetry(lab: Lab) -> Results:
    optimized = set(lab.program.optimized)
    lab.reset()
    used = dict.fromkeys(weight for op in lab.first.layers for weight in op.weights)
    weights = [weight for weight in used if weight in optimized and weight in lab.names and _is_uniform(weight)]
    if not weights:
        return
    zeros = not any(weight.any() for weight in weights)
    list(itertools.islice(lab.train_on([[batch] for batch in lab.probe_batches]), _STEPS))
    grads = {weight: weight.grad.to_dense() for weight in weights if weight.grad is not None}
    alike = [weight for weight, grad in grads.items() if _is_uniform(weight) and _is_uniform(grad)]
    # A lone layer with no gradient at all is behind a closed gate, which is not its own fault.
    if len(alike) > 1 or (alike and (lab.learns is False or grads[alike[0]].any())):
        names = [lab.names[weight].removesuffix(".weight") for weight in alike]
        yield SYMMETRIC_INIT.finding(
            f"The weights of {listed(names)} are initialised to {'zero' if zeros else 'one constant'}, so all of a "
            "layer's units compute the same thing, get the same gradient and can never come apart.",
            names,
            evidence={"still alike after steps": _STEPS},
            help="Initialise hidden layers at random. "
            "Only the last layer of a model or of a residual branch may start at zero.",
        )


def _is_uniform(weight: Tensor) -> bool:
    """Whether all rows are the same."""
    if weight.ndim < 2 or len(weight) < 2 or not has_values(weight):
        return False
    # Comparing the first two rows is cheap, and nearly always settles it.
    return torch.allclose(weight[0], weight[1], atol=0) and torch.allclose(weight, weight[:1], atol=0)
