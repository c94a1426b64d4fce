"""Guesses from its weights whether a layer has been trained."""

import math
from collections.abc import Iterable

from torch import nn

from trainkit.data import has_values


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
    if low == high or (bias is not None and not bias.any()):  # training would have changed a constant or a zero bias
        return False
    if weight.ndim < 2:
        return True
    # PyTorch initialises uniformly within 1 / sqrt(fan_in), so the largest of n weights is within about 10 / n of that
    # bound. A few updates push it over. 1.0001 allows for rounding.
    fan_in = module.hidden_size if isinstance(module, nn.RNNBase | nn.RNNCellBase) else weight[0].numel()
    edge = max(-low, high) * math.sqrt(fan_in)
    if 1 - 10 / weight.numel() <= edge <= 1.0001:
        return False
    # Another scheme may have redrawn the weights and left the bias as it was.
    return True if bias is not None and bias.abs().max() * math.sqrt(fan_in) > 1.0001 else None
