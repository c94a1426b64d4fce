"""Cuts that leave every parameter some gradient, because another part of the loss still reaches it."""

from __future__ import annotations

from collections.abc import Iterator

from trainkit.analysis.graph import Op
from trainkit.analysis.operations import CASTS, MOVES
from trainkit.findings import Finding
from trainkit.preflight.lab import Lab, Results

_DETACHES = {"detach", "data"}
_SPREADS = MOVES | {"expand", "broadcast_tensors"}


def check_summands(lab: Lab) -> Results:
    """A part of the loss that depends on the weights, and yet has no gradient."""
    seen = lab.first
    if not seen.loss.requires_grad or any(map(_is_straight_through, seen.upstream)):
        return
    for summand in _summands(seen.loss):
        if not summand.requires_grad and (cut := _accidental_cut(summand)):
            cause, hint = f"{cut.name} is not differentiable", "Compute it from the continuous scores."
            if cut.name == "grad":
                cause, hint = "autograd.grad keeps no graph", "Pass create_graph=True."
            elif cut.name in _DETACHES:
                cause, hint = "it is made of detached weights", "Use the parameters themselves."
            yield Finding(
                "loss-term-detached", "warning", lab.stage,
                f"A term of the loss shows in the total but trains nothing, because {cause}.",
                cut.place.where(), evidence={"operation": cut.name, "line": cut.place.source}, help=hint,
            )  # fmt: skip
            return


def check_sampling(lab: Lab) -> Results:
    """A draw from a predicted normal distribution, which later layers learn from but cannot send a gradient through."""
    seen = lab.first
    for draw in seen.ops:
        if draw.name != "normal" or not draw.inputs or draw not in seen.upstream:
            continue
        mean, later = draw.inputs[0].origin(_SPREADS), seen.descendants([draw])
        # A policy gradient learns through the draw's log-probability, which subtracts the mean from it.
        scored = any(op.name == "sub" and op.inputs[0].origin(_SPREADS) is draw for op in later)
        if scored or not (mean.fields and mean.requires_grad):
            continue
        if any(op.is_layer for op in set(later).intersection(seen.loss.ancestors(trained=True))):
            layer = mean.nearest_layer() or mean
            yield Finding(
                "graph-cut", "warning", lab.stage,
                "Sampling is not differentiable, so what is computed from the sample sends no gradient back to "
                f"{layer.place.module or 'the layers before it'}.",
                list(dict.fromkeys([*layer.place.where(), *draw.place.where()])),
                evidence={"operation": draw.name, "line": draw.place.source},
                help="Use rsample(), or mean + std * torch.randn_like(std).",
            )  # fmt: skip
            return


def _summands(loss: Op) -> Iterator[Op]:
    pending = [loss]
    while pending:
        op = pending.pop()
        scales = op.name in CASTS | {"mul", "div"} and len(op.inputs) == 1
        if op.requires_grad and not op.shape and (op.name == "add" or scales):
            pending += op.inputs
        elif not op.shape:
            yield op


def _accidental_cut(summand: Op) -> Op | None:
    """`no_grad` and a detached activation show that a constant was meant, as for a teacher or a codebook."""
    cuts = [op for op in summand.ancestors() if not op.requires_grad and any(s.requires_grad for s in op.inputs)]
    meant = any(not op.grad_enabled or (op.name in _DETACHES and summand.fields) for op in cuts)
    return None if meant else next(iter(cuts), None)


def _is_straight_through(op: Op) -> bool:
    """Whether this is `x - x.detach()` of one number, which lends its gradient to a term that has none."""
    return op.name == "sub" and not op.shape and any(source.name in _DETACHES for source in op.inputs)
