"""The size of gradients. The step, `watch`, the Babysitter and the checks all measure it here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def stored_values(grad: Tensor) -> Tensor:
    """A dense tensor as it is; of a sparse one, the rows that it holds."""
    return grad.coalesce().values() if grad.is_sparse else grad


def norms(grads: Sequence[Tensor], exact: bool = False) -> Sequence[Tensor]:
    """The norm of each. `exact` is slower, but its squares neither overflow nor vanish."""
    values = list(map(stored_values, grads))
    if exact:
        return [torch.linalg.vector_norm(value.detach().cpu().abs(), dtype=torch.float64) for value in values]
    return torch._foreach_norm(values) if values else []


def total_norm(grads: Sequence[Tensor], exact: bool = False) -> Tensor | float:
    """The norm of all together. On an accelerator it stays there, so that nothing waits for it yet."""
    each = norms(grads, exact)
    if (device := next((norm.device for norm in each if not norm.is_cpu), None)) is None:  # a scalar may be on the CPU
        return math.hypot(*map(Tensor.item, each))
    return torch.linalg.vector_norm(torch.stack([norm.to(device, non_blocking=device.type != "mps") for norm in each]))
