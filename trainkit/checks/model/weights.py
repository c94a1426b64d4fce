"""Checks of a model's weights that need no data. The toolbox runs these on a bare model."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from trainkit.analysis import cures, objects
from trainkit.data import non_finite
from trainkit.failure.numerics import NON_FINITE_WEIGHTS
from trainkit.findings import POOR_FIT, Code, Finding, grouped, listed

UNREGISTERED_LAYER = Code(
    "unregistered-layer",
    severity="warning",
    stage="verify_step",
    means="the model holds weights that `model.parameters()` misses, so they are not optimised, saved or moved.",
    measured="the model's attributes are searched for trainable tensors. Preflight reports those that get a gradient "
    "and are not in the optimizer, except a teacher model's. `validate_model` reports all.",
    fix="keep layers in `nn.ModuleList` or `nn.ModuleDict`, and tensors in `nn.Parameter`.",
    limits="a list may hide, on purpose, a module that is trained elsewhere.",
    symptoms=(*POOR_FIT, "inexact-resume"),
    cure=cures.optimize,
)

ALL_FROZEN = Code(
    "all-frozen",
    severity="warning",
    stage="toolbox",
    means="no parameter of the model can learn. From `summary`.",
    measured="the model has parameters, and each has `requires_grad=False`.",
    fix="call `requires_grad_()` on the layers that should learn, usually after the loop that froze the rest.",
    limits="the model may be only for inference, or be a teacher or a fixed feature extractor.",
)

MIXED_DEVICES = Code(
    "mixed-devices",
    severity="warning",
    stage="toolbox",
    means="the model's tensors are on more than one device. From `summary` and `validate_model`.",
    measured="the device of each parameter and buffer. Scalar buffers on the CPU work with any device and are left "
    "out. `where` lists the modules outside the device that holds the most tensors.",
    fix="call `model.to(device)` after the last layer has been added or replaced.",
    limits="`forward` may move its activations between the devices itself. A model dispatched with Accelerate's "
    "`device_map` gets only `info`.",
)


def check_trainable(model: nn.Module) -> Iterator[Finding]:
    parameters = list(model.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        yield ALL_FROZEN.finding(
            "Every parameter has requires_grad=False, so training would change nothing.",
            help="Call requires_grad_() on the layers that should learn.",
        )


def check_devices(model: nn.Module) -> Iterator[Finding]:
    scalars = {name for name, buffer in model.named_buffers() if buffer.is_cpu and buffer.size() == ()}
    by_device = {device: [n for n in names if n not in scalars] for device, names in devices(model).items()}
    by_device = {device: names for device, names in by_device.items() if names}  # a CPU scalar works anywhere
    if len(by_device) < 2:
        return
    everything = [name for names in by_device.values() for name in names]
    parts = {device: grouped(set(names), everything) for device, names in by_device.items()}
    usual = max(by_device, key=lambda device: len(by_device[device]))
    dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())  # Accelerate moves its inputs
    places = "; ".join(f"{listed(sorted(names))} on {device}" for device, names in parts.items())
    yield MIXED_DEVICES.finding(
        f"The model is split over devices: {places}.",
        sorted(name for device, names in parts.items() if device != usual for name in names),
        severity="info" if dispatched else "warning",
        evidence={"tensors": {device: len(names) for device, names in by_device.items()}},
        help="Call model.to(device) after the last layer has been added or replaced.",
    )


def check_weights(model: nn.Module) -> Iterator[Finding]:
    """Non-finite parameters. A buffer is left alone, since a mask may be -inf on purpose."""
    if broken := non_finite(model.named_parameters()):
        yield NON_FINITE_WEIGHTS.finding(
            f"The weights of {listed(broken)} hold NaN or infinity before any step.",
            broken,
            help="Check how they are initialised or loaded. torch.empty leaves its memory uninitialised.",
        )


def devices(model: nn.Module) -> dict[str, list[str]]:
    """The names of the parameters and buffers on each device."""
    found: dict[str, list[str]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        found.setdefault(str(tensor.device), []).append(name)
    return found


def unregistered(model: nn.Module) -> dict[str, Tensor]:
    """Trainable tensors that the model holds but has not registered, by path: `layers[0].weight`."""
    registered = {*model.parameters(), *model.buffers()}
    return {
        path.removeprefix("model."): value
        for path, value in objects.reachable({"model": model})
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf and value not in registered
        if path.startswith("model.")
    }


def unregistered_finding(paths: Collection[str]) -> Finding:
    holders = list(dict.fromkeys(path.partition("[")[0] for path in paths))
    return UNREGISTERED_LAYER.finding(
        f"The weights in {listed(holders)} are not registered with the model, so model.parameters() misses "
        "them: they are never optimised, saved or moved with it.",
        holders,
        evidence={"tensors": list(paths)},
        help="Keep layers in nn.ModuleList or nn.ModuleDict, not a plain list or dict, and tensors in nn.Parameter.",
    )
