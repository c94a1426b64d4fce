"""fp16's loss scale."""

from collections.abc import Sequence
from typing import Any

import torch


def unscale(scaler: Any, optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> None:
    scaler.scale(torch.zeros((), device=device))  # sets it up, on a rank that has had no batch yet
    scaler._per_optimizer_states.clear()  # forget a step that was unscaled and then dropped
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
