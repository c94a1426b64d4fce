"""Finds the operation that keeps the gradient from some parameters."""

from collections.abc import Collection

from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.analysis.operations import MOVES
from trainkit.data import fingerprint
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, Finding, Severity, check, listed
from trainkit.preflight import Lab, Results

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
_SPREADS = MOVES | {"expand", "broadcast_tensors"}

_COPIES = {"detach", "data", "tensor", "as_tensor", "new_tensor"}
_LEAVE_TORCH = {"numpy", "array", "item", "tolist", "float"}


NOTHING_TO_TRAIN = Code(
    "nothing-to-train",
    severity="error",
    stage="verify_step",
    means="every parameter is frozen, or the loss depends on no trainable one.",
    measured="the loss does not require a gradient, and no operation was found that cuts the graph.",
    fix="call `requires_grad_(True)` on the layers to train, and compute the loss from their output.",
    limits="no: `backward` cannot run on that loss.",
)

GRAPH_CUT = Code(
    "graph-cut",
    severity="warning",
    stage="check_flow",
    means="an operation keeps the gradient from some parameters. `where` has its line.",
    measured="their gradient is missing or zero, and on their way to the loss lies `no_grad`, `detach`, `.data`, a "
    "trip through NumPy or Python, an operation with no slope such as `argmax` or `round`, or a softmax over one "
    "value. It is an error if the loss or the whole optimizer has no gradient. A teacher is left out, and trained "
    "weights behind `no_grad` or `detach` get only `info`. A normal `sample()` that feeds later layers is a cut too, "
    "even if another term reaches the parameters, unless its log-probability is used.",
    fix="stay with the tensor itself from input to loss, and compute the loss on continuous scores.",
    limits="`no_grad` may freeze a backbone whose weights do not show that they were trained. Call "
    "`requires_grad_(False)` on it too.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "step-warning", "weights-unchanged"),
    needs_cure=True,
)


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
    return GRAPH_CUT.finding(
        f"{cause}, so no gradient reaches {listed(names)}.",
        [*names, *cut.place.where()],
        severity=severity,
        evidence={"operation": cut.name, "line": cut.place.source},
        help=hint,
    )


def no_gradient_at_all(lab: Lab) -> Finding:
    trainable = [p for p in lab.program.parameters if p.requires_grad]
    used = [p for p in lab.first.uses if p.requires_grad]
    if used and (cut := find_cut(lab.first, used)):
        return cut_finding(lab, cut, used, "error")
    cause = "Every parameter is frozen" if not trainable else "The loss depends on no trainable parameter"
    return NOTHING_TO_TRAIN.finding(
        f"{cause}, so there is nothing to train.",
        lab.paths(lab.first.uses) or lab.first.loss.place.where(),
        help="Call requires_grad_(True) on the layers to train, and compute the loss from their output.",
    )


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


@check("check_flow")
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
            yield GRAPH_CUT.finding(
                "Sampling is not differentiable, so what is computed from the sample sends no gradient back to "
                f"{layer.place.module or 'the layers before it'}.",
                [*layer.place.where(), *draw.place.where()],
                evidence={"operation": draw.name, "line": draw.place.source},
                help="Use rsample(), or mean + std * torch.randn_like(std).",
            )
            return
