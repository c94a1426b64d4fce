"""An initialisation that can never learn: units that start alike, get the same gradient, and so stay alike."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from trainkit.data.tensors import has_values
from trainkit.findings import Finding
from trainkit.findings.wording import listed
from trainkit.preflight.lab import Lab, Results

_STEPS = 6  # a zero-initialised head, gate or adapter has come apart by then


def check_symmetry(lab: Lab) -> Results:
    held = set(lab.program.optimized)
    lab.reset()
    weights = {
        w: None for op in lab.first.layers for w in op.weights if w in held and w in lab.names and _is_uniform(w)
    }
    if not weights:
        return
    zeros = not any(weight.any() for weight in weights)
    list(itertools.islice(lab.train_on([[batch] for batch in lab.probes]), _STEPS))
    grads = {weight: weight.grad.to_dense() for weight in weights if weight.grad is not None}
    alike = [weight for weight, grad in grads.items() if _is_uniform(weight) and _is_uniform(grad)]
    # A lone layer with no gradient at all is behind a closed gate, which is not its own fault.
    if len(alike) > 1 or (alike and (lab.learns is False or grads[alike[0]].any())):
        names = [lab.names[weight].removesuffix(".weight") for weight in alike]
        yield Finding(
            "symmetric-init", "warning", lab.stage,
            f"The weights of {listed(names)} are initialised to {'zero' if zeros else 'one constant'}, so all of a "
            "layer's units compute the same thing, get the same gradient and can never come apart.",
            names, evidence={"still alike after steps": _STEPS},
            help="Initialise hidden layers at random. "
            "Only the last layer of a model or of a residual branch may start at zero.",
        )  # fmt: skip


def _is_uniform(weight: Tensor) -> bool:
    """Whether all rows are the same."""
    if weight.ndim < 2 or len(weight) < 2 or not has_values(weight):
        return False
    rows = weight.detach()
    return torch.allclose(rows[0], rows[1], atol=0) and torch.allclose(rows, rows[:1].expand_as(rows), atol=0)
