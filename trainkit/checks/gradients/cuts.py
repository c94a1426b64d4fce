"""Finds the operation that keeps the gradient from some parameters."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.data.tensors import fingerprint
from trainkit.findings import Finding, Severity
from trainkit.findings.wording import listed
from trainkit.preflight.lab import Lab

_STEPWISE = {
    "round",
    "floor",
    "ceil",
    "trunc",
    "sign",
    "sgn",
    "heaviside",
    "floor_divide",
}  # their slope is 0
_COPIES = {"detach", "data", "tensor", "as_tensor", "new_tensor"}
_LEAVE_TORCH = {"numpy", "array", "item", "tolist", "float"}


def find_cut(seen: Observation, parameters: Collection[Tensor]) -> Op | None:
    """The last operation on the way from these parameters to the loss that passes no gradient back."""
    reached = seen.descendants(op for parameter in parameters for op in seen.uses.get(parameter, ()))
    among = set(reached)
    cuts = [
        op
        for op in reached
        if (not op.requires_grad or op.name in _STEPWISE or op.name in _COPIES or _is_softmax_of_one(op))
        and any(s.requires_grad and (s in among or s.leaf is not None) for s in op.inputs)
    ]
    if on_the_way := [op for op in cuts if op in seen.upstream]:
        return on_the_way[0] if not on_the_way[0].grad_enabled else on_the_way[-1]
    # Values that leave for NumPy or Python and come back cannot be followed.
    return next((op for op in cuts if any(d.name in _LEAVE_TORCH for d in seen.descendants([op]))), None)


def cut_finding(lab: Lab, cut: Op, parameters: Collection[Tensor], severity: Severity) -> Finding:
    names = lab.paths(parameters)
    if not cut.grad_enabled:
        cause, hint = (
            "The forward pass runs with gradients off",
            "Remove torch.no_grad() or inference_mode().",
        )
    elif _is_softmax_of_one(cut):
        cause, hint = f"{cut.name} over an axis of size 1 is constant", "Use sigmoid for a single output."
    elif cut.name in _COPIES | _LEAVE_TORCH:
        cause = f"{'.data' if cut.name == 'data' else cut.name + '()'} detaches the values from the graph"
        hint = "Stay with the tensor itself, from the model's input to the loss."
    else:
        cause = f"{cut.name} is not differentiable"
        hint = "Compute the loss on the continuous scores, or use a soft version such as softmax."
    return Finding(
        "graph-cut", severity, lab.stage, f"{cause}, so no gradient reaches {listed(names)}.",
        list(dict.fromkeys([*names, *cut.place.where()])),
        evidence={"operation": cut.name, "line": cut.place.source}, help=hint,
    )  # fmt: skip


def no_gradient_at_all(lab: Lab) -> Finding:
    trainable = [p for p in lab.program.parameters if p.requires_grad]
    used = [p for p in lab.first.uses if p.requires_grad]
    if used and (cut := find_cut(lab.first, used)):
        return cut_finding(lab, cut, used, "error")
    cause = "Every parameter is frozen" if not trainable else "The loss depends on no trainable parameter"
    return Finding(
        "nothing-to-train", "error", lab.stage, f"{cause}, so there is nothing to train.",
        lab.paths(lab.first.uses) or lab.first.loss.place.where(),
        help="Call requires_grad_(True) on the layers to train, and compute the loss from their output.",
    )  # fmt: skip


def is_teacher(lab: Lab, parameters: Collection[Tensor]) -> bool:
    """Whether these only make the loss's targets, or are a copy of other weights, as a moving average is."""
    wanted = set(parameters)

    def feed(op: Op) -> bool:
        return any(source.leaf in wanted for source in op.ancestors())

    terms = lab.first.terms
    if any(feed(term.labeller) for term in terms) and not any(feed(term.predictor) for term in terms):
        return True
    matrices = [p for p in wanted if p.ndim > 1]
    shapes = {p.shape for p in matrices}
    others = {lab.initial[p] for p in lab.names if p not in wanted and p.shape in shapes}
    return bool(matrices) and all(lab.initial.get(p, fingerprint(p)) in others for p in matrices)


def _is_softmax_of_one(op: Op) -> bool:
    axis = op.settings.get("dim", op.settings.get(1))
    return op.name in ("softmax", "log_softmax") and isinstance(axis, int) and op.shape[axis:][:1] == (1,)
