"""The cause of a loss, a gradient or a weight that is not finite."""

import torch
from torch import Tensor

from trainkit.analysis import cures
from trainkit.analysis.alignment import LENGTHEN_HINT, too_short
from trainkit.data import tensors
from trainkit.data.inspection import spoiled
from trainkit.failure import blame
from trainkit.failure.differences import climb
from trainkit.failure.domains import reason
from trainkit.failure.inquiry import FIX_SAMPLE_HINT, Inquiry
from trainkit.failure.origins import Origin
from trainkit.findings import FAILED_STEP, Code, Finding, counted

_UNBOUNDED_LOSS_RATIO = 100.0  # a loss this many times its first size below 0 has no lower bound
_DIVERGED_WEIGHT, _ORDINARY_WEIGHT = 1e6, 1e3


NON_FINITE_SAMPLE = Code(
    "non-finite-sample",
    severity="error",
    stage="data scan",
    means="a field holds NaN or infinity.",
    measured="every floating-point field is searched. It is an error if such a batch makes the loss or the gradient "
    "non-finite, and `info` if the step copes or the field is a mask of 0 and -inf.",
    fix="look for missing values, a division by zero or a log of zero in loading.",
    limits="without a step, NaN that the model would fill in is an error.",
    symptoms=FAILED_STEP,
    cure=cures.mend_fields(torch.nan_to_num),
)

NON_FINITE_LOSS = Code(
    "non-finite-loss",
    severity="error",
    stage="failure",
    means="the loss is NaN or infinite. The update was not made.",
    measured="before every update. The re-run traces the value back to the operation that made it, and says which "
    "edge of its domain was reached, or that a mask's infinity was involved. `watch` gives this code too, with no "
    "re-run.",
    fix="keep the named operation's input away from where it is undefined or overflows, with a clamp or an `eps`. "
    "With a mask, leave a position in each row unmasked, mask no target, and do not multiply a masked value.",
    limits="the value is real, but the mistake may lie before the operation that is named. None is named if no batch "
    "fails again alone and uncompiled.",
)

NON_FINITE_GRADIENT = Code(
    "non-finite-gradient",
    severity="error",
    stage="failure",
    means="the loss is finite, but the gradient is not, as at the square root of 0. The update was not made.",
    measured="the gradient's norm, before every update. With `precision=fp16` it is ordinary overflow, and no "
    "failure, while the loss scale is over 1. The re-run names the operation whose gradient it was. `watch` and "
    "`check_gradients` give this code too, and name the parameters.",
    fix="keep the named operation's input away from where its slope is infinite, with a clamp or an `eps`.",
    limits="with `precision=fp16`, a huge gradient may overflow even at a scale of 1.",
)

NON_FINITE_WEIGHTS = Code(
    "non-finite-weights",
    severity="error",
    stage="failure",
    means="a parameter or a buffer holds NaN or infinity, from the start or after an update.",
    measured="the re-run traces the bad value to it, or it is found before a checkpoint, which is then not written. "
    "`validate_model` gives this code too, for parameters only.",
    fix="if it is so from the start, check how it is initialised or loaded: `torch.empty` leaves its memory as it "
    "was. Otherwise look at the optimizer's `eps` and rate, at half-precision weights, and at code that writes to it.",
    limits="`validate_model` also flags a parameter that is a mask of -inf on purpose.",
    symptoms=FAILED_STEP,
)

DIVERGENCE = Code(
    "divergence",
    severity="error",
    stage="failure",
    means="training blew up over some steps, and has now reached NaN, infinity or an exception. No sample is to blame.",
    measured="within the last 2,000 steps, the gradient's norm or the loss has climbed to over ten times its highest "
    "in the 50 steps before the climb. Or a weight has reached 1e6 after at least one update. An exception counts "
    "after a climb if the batch passes with small weights. A loss under -100 times its earlier size is said to lack a "
    "lower bound.",
    fix='go back to before the climb with a lower learning rate, or set `clip_norm`. `evidence["continue"]` has the '
    "settings.",
    limits="an unrelated NaN may come just after a spike, or in a model that has a huge weight by design.",
)


def cause(inquiry: Inquiry) -> Finding:
    _, origin = inquiry.trace()
    if origin is not None and origin.op is not None:
        inquiry.op, inquiry.place = origin.op, origin.op.place
    source = None if origin is None or origin.harmless else origin.source
    if source is not None and source in (fields := tensors(inquiry.batch.data)):
        return _blame_sample(inquiry, source, fields[source])
    if source is not None and source in inquiry.step.program.model.state_dict():
        return _blame_weights(inquiry, [source])
    if diverged := divergence(inquiry, _effect(inquiry)):
        return diverged
    inquiry.search_for_samples()
    return (
        symptom(inquiry) if origin is None or origin.op is None else _blame_operation(inquiry, origin, origin.op.name)
    )


def symptom(inquiry: Inquiry) -> Finding:
    if inquiry.failure.activity in ("forward", "backward"):
        return _finding(inquiry, f"{inquiry.failure.error}.", "")
    return _blame_weights(inquiry, spoiled(inquiry.step.program.model) or ["a weight"])


def _blame_sample(inquiry: Inquiry, name: str, field: Tensor) -> Finding:
    inquiry.fields, inquiry.rows = [name], blame.rows_where(~field.to_dense().isfinite(), inquiry.batch)
    if not inquiry.rows:
        inquiry.search_for_samples()
    value = "NaN" if field.isnan().any() else "infinity"
    message = f"{inquiry.samples_have} {value} in {name}, so {_effect(inquiry)}."
    return inquiry.finding(NON_FINITE_SAMPLE, message, FIX_SAMPLE_HINT)


def _blame_operation(inquiry: Inquiry, origin: Origin, name: str) -> Finding:
    if name == "ctc_loss" and origin.op and len(origin.op.args) >= 4 and (short := too_short(origin.op.args)):
        message = (
            f"CTC has no alignment for {inquiry.sample_names}: an input is too short for its target, with "
            f"{counted(short[0].steps, 'time step')} where {short[0].needed} are needed, so {_effect(inquiry)}."
        )
        return _finding(inquiry, message, LENGTHEN_HINT)
    subject = f"the gradient of {name}, in backward," if origin.in_backward else f"the result of {name}"
    hint = f"Keep the input of {name} from where it is undefined or overflows, with a clamp or an eps."
    if origin.mask is not None:
        inquiry.evidence["mask"] = f"an infinity from {', '.join(origin.mask.where()) or 'a mask'}"
        hint = "Leave a position in each row unmasked, mask no target, and do not multiply a masked value."
    elif origin.source is not None:
        subject, hint = f"a tensor that {name} takes from outside the step", ""
    samples = f" for {inquiry.sample_names}" if inquiry.rows else ""
    message = f"{subject} is not finite{samples}, so {_effect(inquiry)}"
    if origin.op and origin.mask is None and origin.source is None and (why := reason(origin.op, origin.in_backward)):
        message, hint = f"{message}: {why.cause}", why.help
    return _finding(inquiry, f"{message}.", hint)


def divergence(inquiry: Inquiry, effect: str) -> Finding | None:
    weights = (p.detach().abs().nan_to_num(0, 0).max() for p in inquiry.step.program.optimized if p.numel())
    rise, largest = climb(inquiry.past), max(map(float, weights), default=0)
    if rise is None and (largest < _DIVERGED_WEIGHT or not inquiry.past.rows):
        return None
    inquiry.evidence |= {"blame": "no sample is to blame", "largest weight": largest}
    key = f"{inquiry.step.phase.prefix}loss"
    losses = [row[key] or 0.0 for row in inquiry.past.rows if key in row] or [0.0]
    first, last = losses[0], losses[-1]
    if last < -_UNBOUNDED_LOSS_RATIO * max(abs(first), 1):
        message = f"training diverged: the loss fell without bound, to {last:.3g}, and now {effect}."
        hint = "Look for a term of the loss that has the wrong sign, or no lower bound."
        return inquiry.finding(DIVERGENCE, message, hint)
    message = f"training diverged: {rise or f'the weights grew to {largest:.3g}'}, and now {effect}"
    hint = "Go back to before the climb with a lower learning rate, or set clip_norm."
    # Huge weights make any operation overflow, but one that is applied to the loss itself had a part in the climb.
    op = inquiry.op if inquiry.op and (largest < _ORDINARY_WEIGHT or inquiry.op.input_shapes == [()]) else None
    if op and (why := reason(op, inquiry.failure.activity != "forward")):
        message, hint = f"{message}: {why.cause}", f"{why.help} {hint}"
    return inquiry.finding(DIVERGENCE, f"{message}.", hint)


def _blame_weights(inquiry: Inquiry, names: list[str]) -> Finding:
    inquiry.fields = names[:3]
    if diverged := divergence(inquiry, f"{names[0]} is not finite"):
        return diverged
    if inquiry.past.rows or inquiry.failure.activity == "update":
        group = inquiry.step.phase.optimizers[0].param_groups[0]
        inquiry.evidence["optimizer"] = {k: group[k] for k in ("lr", "eps", "weight_decay") if k in group}
        message = f"{names[0]} turned non-finite in an update whose loss and gradients were finite."
        hint = "Look at the optimizer's eps and rate, at half-precision weights, and at code that writes to it."
    else:
        message = f"{names[0]} is not finite before any update."
        hint = "Look at how it is initialised or loaded."
    return inquiry.finding(NON_FINITE_WEIGHTS, message, hint)


def _effect(inquiry: Inquiry) -> str:
    # Of "the loss is 0.3, but the gradient's norm is nan", only the second half.
    return str(inquiry.failure.error).rpartition(", but ")[2]


def _finding(inquiry: Inquiry, message: str, hint: str) -> Finding:
    code = NON_FINITE_LOSS if inquiry.failure.activity == "forward" else NON_FINITE_GRADIENT
    return inquiry.finding(code, message, hint)
