"""Weights that `model.to(device)` misses. On the CPU they only fail to learn, but on a GPU they stop the first pass."""

from dataclasses import replace

from torch import Tensor, nn

from trainkit.analysis import objects
from trainkit.analysis.graph import Op
from trainkit.analysis.sandbox import step_objects
from trainkit.checks.model.plain_tensors import fresh_tensors, plain_tensor_finding
from trainkit.checks.model.weights import unregistered, unregistered_finding
from trainkit.checks.optimization.optimizer import built_in_forward
from trainkit.findings import Finding, first_line
from trainkit.preflight import Lab


def left_on_the_cpu(lab: Lab) -> Finding | None:
    """The cause that the CPU would have found, if the first pass fails for mixing such weights with the device's."""
    error, op = lab.first.error, lab.first.current
    if lab.step.device.type == "cpu" or error is None or op is None or not _is_about_devices(error):
        return None
    if (cause := _cause(lab, op)) is None:
        return None
    message = f"{cause.message} The forward pass on {lab.step.device} fails, since that is left on the CPU."
    return replace(cause, severity="error", message=message, evidence=cause.evidence | {"error": first_line(error)})


def _is_about_devices(error: Exception) -> bool:
    # A convolution speaks of types, such as torch.cuda.FloatTensor.
    return any(sign in str(error) for sign in ("device", "should be the same"))


def _cause(lab: Lab, op: Op) -> Finding | None:
    given = {source.origin() for source in op.inputs}
    weights = {weight for weight in op.weights if weight.is_cpu}
    hidden = {path: weight for path, weight in unregistered(lab.model).items() if weight.is_cpu}
    if not weights.isdisjoint(hidden.values()):
        return unregistered_finding(hidden)
    plain = {name: tensor for name, tensor in fresh_tensors(lab.model).items() if tensor.is_cpu}
    if used := {name: op for name, tensor in plain.items() if lab.first.maker(tensor) in given}:
        return plain_tensor_finding(plain, used)
    held = {value for _, value in objects.reachable(step_objects(lab.step)) if isinstance(value, Tensor)}
    made = [weight for weight in weights - held if isinstance(weight, nn.Parameter) and weight.requires_grad]
    used_again = {weight for trace in lab.passes[1:] if trace.current for weight in trace.current.weights}
    return built_in_forward(op.place) if len(lab.passes) > 1 and made and used_again.isdisjoint(made) else None
