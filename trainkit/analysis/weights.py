"""What a model's weights say by themselves, with no data."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from trainkit.analysis import objects
from trainkit.data.tensors import has_values, non_finite
from trainkit.findings import Finding
from trainkit.findings.wording import listed


def check_weights(model: nn.Module, stage: str) -> Iterator[Finding]:
    """Non-finite parameters. A buffer is left alone, since a mask may be -inf on purpose."""
    spoiled = non_finite(model.named_parameters())
    if spoiled:
        yield Finding(
            "non-finite-weights", "error", stage,
            f"The weights of {listed(spoiled)} hold NaN or infinity before any step.", spoiled,
            help="Check how they are initialised or loaded. torch.empty leaves its memory uninitialised.",
        )  # fmt: skip


def devices(model: nn.Module) -> dict[str, list[str]]:
    """The names of the parameters and buffers on each device."""
    found: dict[str, list[str]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        found.setdefault(str(tensor.device), []).append(name)
    return found


def unregistered(model: nn.Module) -> dict[str, Tensor]:
    """Trainable tensors that the model holds but `model.parameters()` misses, by path: `layers[0].weight`."""
    registered = set(model.parameters())
    return {
        path.removeprefix("model."): value
        for path, value in objects.reachable({"model": model})
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf and value not in registered
        if path.startswith("model.")
    }


def unregistered_finding(paths: Collection[str], stage: str) -> Finding:
    holders = list(dict.fromkeys(path.partition("[")[0] for path in paths))
    return Finding(
        "unregistered-layer", "warning", stage,
        f"The weights in {listed(holders)} are not registered with the model, so model.parameters() misses "
        "them: they are never optimised, saved or moved with it.",
        holders, evidence={"tensors": list(paths)},
        help="Keep layers in nn.ModuleList or nn.ModuleDict, not a plain list or dict, and tensors in nn.Parameter.",
    )  # fmt: skip


def looks_trained(modules: Iterable[nn.Module]) -> bool | None:
    """Whether these layers have been trained or are as initialised, by majority. None if they do not tell."""
    votes = [vote for module in modules if (vote := _is_trained(module)) is not None]
    return 2 * sum(votes) >= len(votes) if votes else None


def _is_trained(module: nn.Module) -> bool | None:
    own = {name: p.detach() for name, p in module.named_parameters(recurse=False) if has_values(p)}
    weight, bias = (next((p for name, p in own.items() if kind in name), None) for kind in ("weight", "bias"))
    if weight is None or isinstance(module, nn.Embedding | nn.EmbeddingBag) or not weight.is_floating_point():
        return None
    low, high = (end.item() for end in weight.aminmax())
    if low == high or (bias is not None and not bias.any()):  # no update leaves a constant as it was
        return False
    if weight.ndim < 2:
        return True
    # PyTorch draws uniformly within a bound. Training blurs that edge within a few steps.
    fan_in = module.hidden_size if isinstance(module, nn.RNNBase | nn.RNNCellBase) else weight[0].numel()
    edge = max(-low, high) * math.sqrt(fan_in)
    if 1 - 10 / weight.numel() <= edge <= 1.0001:
        return False
    # Another scheme may have redrawn the weights and left the bias as it was.
    return True if bias is not None and bias.abs().max() * math.sqrt(fan_in) > 1.0001 else None
