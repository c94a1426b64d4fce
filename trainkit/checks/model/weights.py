"""What only a bare model can get wrong: a trainer moves it to one device, and its step shows it frozen."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from trainkit.analysis.weights import devices
from trainkit.findings import Finding
from trainkit.findings.wording import grouped, listed


def check_trainable(model: nn.Module) -> Iterator[Finding]:
    parameters = list(model.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        yield Finding(
            "all-frozen",
            "warning",
            "toolbox",
            "Every parameter has requires_grad=False, so training would change nothing.",
            help="Call requires_grad_() on the layers that should learn.",
        )


def check_devices(model: nn.Module) -> Iterator[Finding]:
    scalars = {name for name, buffer in model.named_buffers() if buffer.is_cpu and buffer.size() == ()}
    homes = {device: [n for n in names if n not in scalars] for device, names in devices(model).items()}
    homes = {device: names for device, names in homes.items() if names}  # a CPU scalar works anywhere
    if len(homes) < 2:
        return
    everything = [name for names in homes.values() for name in names]
    parts = {device: grouped(set(names), everything) for device, names in homes.items()}
    usual = max(homes, key=lambda device: len(homes[device]))
    dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())  # Accelerate moves its inputs
    places = "; ".join(f"{listed(sorted(names))} on {device}" for device, names in parts.items())
    yield Finding(
        "mixed-devices",
        "info" if dispatched else "warning",
        "toolbox",
        f"The model is split over devices: {places}.",
        where=sorted(name for device, names in parts.items() if device != usual for name in names),
        evidence={"tensors": {device: len(names) for device, names in homes.items()}},
        help="Call model.to(device) after the last layer has been added or replaced.",
    )
