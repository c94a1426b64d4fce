"""Optimizers that run the step again themselves, through a closure: LBFGS, and sharpness-aware ones."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainkit.config import Config
from trainkit.data import Batch, is_finite
from trainkit.engine.errors import NonFiniteError
from trainkit.findings import SettingsError

if TYPE_CHECKING:
    from trainkit.engine.step import Step


def refuse_unsupported(optimizer: Optimizer, beside: int, config: Config, ranks: int) -> None:
    """`beside` is how many other optimizers step on the same loss."""
    obstacles = {
        "on several ranks": ranks > 1,
        "in a list": beside > 0,
        "with precision=fp16": config.precision == "fp16",
    }
    for obstacle in filter(obstacles.get, obstacles):
        name = type(optimizer).__name__
        raise SettingsError(
            f"the optimizer {name} runs the step itself through a closure, so it cannot be used {obstacle}"
        )


def update(step: Step, optimizer: Optimizer, loss: float, batches: Sequence[Batch]) -> None:
    """The step has computed `loss` and its gradients on `batches`. If anything fails, weights and state go back."""
    refuse_unsupported(optimizer, len(step.phase.optimizers) - 1, step.config, step.strategy.ranks.size)
    # LBFGS begins by asking for what the step has just computed.
    known = [loss] if isinstance(optimizer, torch.optim.LBFGS) else []

    def again() -> float:
        _, means, norm = step.backward(batches, len(batches), ends_epoch=False)
        step.clip(norm)
        return means[f"{step.phase.prefix}loss"]

    @torch.enable_grad()
    def closure() -> Tensor:
        value = known.pop() if known else again()
        step.activity = "update"
        return torch.tensor(value, dtype=torch.float64)

    weights = {p: p.detach().clone() for group in optimizer.param_groups for p in group["params"]}
    state = {key: _copied(entry) for key, entry in optimizer.state.items()}
    try:
        optimizer.step(closure)  # type: ignore[arg-type]
        if not all(is_finite(parameter) or not is_finite(before) for parameter, before in weights.items()):
            raise NonFiniteError(f"the update of {type(optimizer).__name__} is not finite")
    except Exception:
        step.activity = "update"
        for parameter, before in weights.items():
            parameter.detach().copy_(before)
        optimizer.state.clear()
        optimizer.state.update(state)
        raise


def _copied(entry: Any) -> Any:
    """The tensors in a list are a history, which grows but is not written to."""
    if not isinstance(entry, dict):
        return entry
    return {key: value.clone() if isinstance(value, Tensor) else copy.copy(value) for key, value in entry.items()}
