"""fp16's loss scale."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from trainkit.parallel.sharding import is_sharded


def unscale(scaler: Any, optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> None:
    scaler.scale(torch.zeros((), device=device))  # sets it up, on a rank that has had no batch yet
    scaler._per_optimizer_states.clear()  # forget a step that was unscaled and then dropped
    for optimizer in list(map(_sharded_first, optimizers)):
        scaler.unscale_(optimizer)


def _sharded_first(optimizer: torch.optim.Optimizer) -> Any:
    """torch tells the other ranks of an overflow only if the first gradient is a sharded one."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(is_sharded, parameters)):
        return optimizer
    return SimpleNamespace(param_groups=[{"params": sorted(parameters, key=is_sharded, reverse=True)}])
