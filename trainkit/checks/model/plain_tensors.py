"""Tensors that were initialised like weights, but are plain attributes, which nothing trains or saves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor, nn

from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.objects import attributes
from trainkit.analysis.observation import Observation
from trainkit.data import fingerprint, has_values
from trainkit.findings import POOR_FIT, Code, Finding, check, listed
from trainkit.preflight import Lab, Results

_MIN_RANDOM = 16  # values; fewer may be a table that was typed in
_WAVES = {"sin", "cos"}


TENSOR_NOT_A_PARAMETER = Code(
    "tensor-not-a-parameter",
    severity="warning",
    stage="model",
    means="a tensor that looks like a fresh weight is a plain attribute, so it is never trained, and never saved.",
    measured="it is no parameter and no buffer, takes no gradient, reaches the loss and is unchanged by two steps. Its "
    "values are independent random numbers, or it is a vector of zeros that the model adds or multiplies by. Random "
    "frequencies, which go straight into a sine, get `info`.",
    fix="wrap it in `nn.Parameter`. If it is meant to stay fixed, use `register_buffer`, so that it is saved.",
    limits="a fixed random projection may be made again from its seed, and a callback may fill in the zeros.",
    symptoms=POOR_FIT,
)


@check("model", cost=0.1)
def check_plain_tensors(lab: Lab) -> Results:
    lab.reset()
    held = fresh_tensors(lab.model)
    before = {name: fingerprint(tensor) for name, tensor in held.items()}
    if not held:
        return
    with lab.budget.spend(f"forward{lab.prefix}", lab.batch_size):
        lab.lead_up([lab.first.batch])
        trace = Observation(lab.step, lab.first.batch).run()
    for batch in lab.probe_batches[:2]:
        lab.take_step([batch])
    now, found = dict(_plain_tensors(lab.model)), dict[str, Op]()
    for name, tensor in held.items():
        if now.get(name) is tensor and fingerprint(tensor) == before[name] and (use := _use(trace, tensor)):
            found[name] = use
    if found:
        is_meant = all(_makes_waves(trace, use) for use in found.values())
        yield replace(plain_tensor_finding(held, found), severity="info" if is_meant else "warning")


def fresh_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The plain attributes that look as an initialiser left them."""
    return {name: tensor for name, tensor in _plain_tensors(model) if _is_random(tensor) or _is_blank(tensor)}


def plain_tensor_finding(tensors: Mapping[str, Tensor], uses: Mapping[str, Op]) -> Finding:
    kind = "random" if any(tensors[name].any() for name in uses) else "zero"
    return TENSOR_NOT_A_PARAMETER.finding(
        f"The {kind} values in {listed(uses)} are a plain tensor and not an nn.Parameter, so model.parameters() "
        "misses them: they are never trained, and state_dict() lacks them.",
        [*uses, *where_of(*uses.values())[:2]],
        help="Wrap it in nn.Parameter. If it is meant to stay fixed, use register_buffer, so that it is saved.",
    )


def _plain_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        for name, value in attributes(module).items():
            if type(value) is Tensor and has_values(value) and value.is_floating_point() and not value.requires_grad:
                yield f"{path}.{name}".removeprefix("."), value


def _is_blank(tensor: Tensor) -> bool:
    """A first hidden state is zero too, but has a row for each sample."""
    return tensor.ndim == 1 and len(tensor) > 1 and not tensor.any()


def _is_random(tensor: Tensor) -> bool:
    """Whether the values are spread as an initialiser leaves them, and no row or column follows its neighbour."""
    values = tensor.squeeze().float()
    if values.numel() < _MIN_RANDOM or len(values.unique()) < 0.9 * min(values.numel(), 100_000):
        return False
    is_centred = values.mean().abs() < 4 * values.std() / math.sqrt(values.numel())
    is_unit_uniform = values.min() >= 0 and values.max() <= 1 and abs(values.std() - 12**-0.5) < 0.05
    values = (values - values.mean()) / values.std()
    limit = 4 / math.sqrt(values.numel())
    is_white = all((values * values.roll(1, axis)).mean().abs() < limit for axis in range(values.ndim))
    return bool((is_centred or is_unit_uniform) and is_white and values.pow(4).mean() < 3 + 6 * limit)


def _use(trace: Observation, tensor: Tensor) -> Op | None:
    """Where it meets the data, on the way to the loss."""
    own = {trace.maker(tensor)}
    for op in (op for op in trace.ops if op in trace.upstream and not own.isdisjoint(op.inputs)):
        if op.fields:
            return op if tensor.any() or op.name in ("mul", "add") else None
        own.add(op)
    return None


def _makes_waves(trace: Observation, use: Op) -> bool:
    following = [op for op in trace.descendants([use]) if op.shapes][:5]
    return any(op.name in _WAVES for op in following)
