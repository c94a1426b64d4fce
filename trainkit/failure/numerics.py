"""The cause of a loss, a gradient or a weight that is not finite."""

from __future__ import annotations

from torch import Tensor

from trainkit.data.batches import tensors
from trainkit.data.tensors import non_finite
from trainkit.failure import blame
from trainkit.failure.differences import climb
from trainkit.failure.inquiry import MEND_SAMPLE, Inquiry
from trainkit.failure.origins import Origin
from trainkit.findings import Finding

_BOTTOMLESS = 100.0  # times the first loss, below 0
_RUNAWAY_WEIGHT = 1e6


def cause(inquiry: Inquiry) -> Finding:
    _, origin = inquiry.trace()
    if origin is not None and origin.op is not None:
        inquiry.op, inquiry.place = origin.op, origin.op.place
    source = None if origin is None or origin.harmless else origin.source
    if source is not None and source in (fields := tensors(inquiry.batch.data)):
        return _sample(inquiry, source, fields[source])
    if source is not None and source in inquiry.step.program.model.state_dict():
        return _weights(inquiry, [source])
    if diverged := divergence(inquiry, _effect(inquiry)):
        return diverged
    inquiry.experiment()
    return symptom(inquiry) if origin is None or origin.op is None else _operation(inquiry, origin)


def symptom(inquiry: Inquiry) -> Finding:
    if inquiry.failure.activity in ("forward", "backward"):
        return _finding(inquiry, f"{inquiry.failure.error}.", "")
    return _weights(inquiry, non_finite(inquiry.step.program.model.state_dict().items()) or ["a weight"])


def _sample(inquiry: Inquiry, name: str, field: Tensor) -> Finding:
    inquiry.fields, inquiry.rows = [name], blame.rows_where(~field.to_dense().isfinite(), inquiry.batch)
    if not inquiry.rows:
        inquiry.experiment()
    value = "NaN" if field.isnan().any() else "infinity"
    message = f"{inquiry.guilty_have} {value} in {name}, so {_effect(inquiry)}."
    return inquiry.finding(code="non-finite-sample", message=message, hint=MEND_SAMPLE)


def _operation(inquiry: Inquiry, origin: Origin) -> Finding:
    assert origin.op is not None
    name = origin.op.name
    subject = f"the gradient of {name}, in backward," if origin.in_backward else f"the result of {name}"
    hint = f"Keep the input of {name} from where it is undefined or overflows, with a clamp or an eps."
    if origin.mask is not None:
        inquiry.evidence["mask"] = f"an infinity from {', '.join(origin.mask.where()) or 'a mask'}"
        hint = "Leave a position in each row unmasked, mask no target, and do not multiply a masked value."
    elif origin.source is not None:
        subject, hint = f"a tensor that {name} takes from outside the step", ""
    samples = f" for {inquiry.guilty}" if inquiry.rows else ""
    return _finding(inquiry, f"{subject} is not finite{samples}, so {_effect(inquiry)}.", hint)


def divergence(inquiry: Inquiry, effect: str) -> Finding | None:
    weights = (p.detach().abs().nan_to_num(0, 0).max() for p in inquiry.step.program.optimized if p.numel())
    rise, largest = climb(inquiry.past), max(map(float, weights), default=0)
    if rise is None and (largest < _RUNAWAY_WEIGHT or not inquiry.past.rows):
        return None
    inquiry.evidence |= {"blame": "no sample is to blame", "largest weight": largest}
    first, last = (inquiry.past.rows[end].get("loss") or 0.0 for end in (0, -1))
    if last < -_BOTTOMLESS * max(abs(first), 1):
        message = f"training diverged: the loss fell without bound, to {last:.3g}, and now {effect}."
        hint = "Look for a term of the loss that has the wrong sign, or no lower bound."
        return inquiry.finding(code="divergence", message=message, hint=hint)
    return inquiry.finding(
        code="divergence",
        message=f"training diverged: {rise or f'the weights grew to {largest:.3g}'}, and now {effect}.",
        hint="Go back to before the climb with a lower learning rate, or set clip_norm.",
    )


def _weights(inquiry: Inquiry, names: list[str]) -> Finding:
    inquiry.fields = names[:3]
    if diverged := divergence(inquiry, f"{names[0]} is not finite"):
        return diverged
    if inquiry.past.rows or inquiry.failure.activity == "update":
        group = inquiry.step.program.optimizer.param_groups[0]
        inquiry.evidence["optimizer"] = {k: group[k] for k in ("lr", "eps", "weight_decay") if k in group}
        message = f"{names[0]} turned non-finite in an update whose loss and gradients were finite."
        hint = "Look at the optimizer's eps and rate, at half-precision weights, and at code that writes to it."
    else:
        message, hint = (
            f"{names[0]} is not finite before any update.",
            "Look at how it is initialised or loaded.",
        )
    return inquiry.finding(code="non-finite-weights", message=message, hint=hint)


def _effect(inquiry: Inquiry) -> str:
    return str(inquiry.failure.error).rpartition(", but ")[2]


def _finding(inquiry: Inquiry, message: str, hint: str) -> Finding:
    if inquiry.failure.activity == "forward":
        return inquiry.finding(code="non-finite-loss", message=message, hint=hint)
    return inquiry.finding(code="non-finite-gradient", message=message, hint=hint)
