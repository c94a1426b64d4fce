"""An initialisation that can never learn: units that start alike, get the same gradient, and so stay alike."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from trainkit.checks.lab import Lab, Results
from trainkit.checks.weights import has_values, listed
from trainkit.findings import Finding

_STEPS = 6  # a zero-initialised head, gate or adapter has come apart by then


def check_symmetry(lab: Lab) -> Results:
    held = set(lab.step.optimized)
    lab.reset()
    layers = [op for op in lab.first.layers if op.name != "embedding" or len(lab.first.layers) > 1]
    weights = {
        w: None for op in layers for w in op.weights if w in held and w in lab.names and _is_uniform(w)
    }
    if not weights:
        return
    zeros = not any(weight.any() for weight in weights)
    list(itertools.islice(lab.train_on([[batch] for batch in lab.probes]), _STEPS))
    alike = [weight for weight in weights if weight.grad is not None and _is_uniform(weight)]
    # One such layer alone has a random layer after it, which pulls it apart once a gradient arrives.
    if alike and len(weights) > 1 and (lab.learns is not True or len(alike) > 1 or alike[0].grad.any()):  # type: ignore[union-attr]
        names = [lab.names[weight].rpartition(".")[0] or lab.names[weight] for weight in alike]
        yield Finding(
            "symmetric-init", "warning", lab.stage,
            f"The weights of {listed(names)} are initialised to {'zero' if zeros else 'one constant'}, so all of a "
            "layer's units compute the same thing, get the same gradient and can never come apart.",
            names, evidence={"still alike after steps": _STEPS},
            help="Initialise hidden layers at random. Only the last layer of a model or of a residual branch may start at zero.",
        )  # fmt: skip


def _is_uniform(weight: Tensor) -> bool:
    """Whether all rows are the same."""
    if weight.ndim < 2 or len(weight) < 2 or not has_values(weight):
        return False
    rows = weight.detach()
    return torch.allclose(rows[0], rows[1], atol=0) and torch.allclose(rows, rows[:1].expand_as(rows), atol=0)
