"""How far one update moves the weights, beside their size."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainkit.data import Batch
from trainkit.preflight import Lab

_KEPT = 4096  # values of each tensor

Weights = dict[Tensor, Tensor]


def sample_weights(parameters: Iterable[Tensor]) -> Weights:
    """Evenly spaced values of each. An odd spacing keeps them out of one column."""
    dense = (p for p in parameters if p.is_floating_point() and p.layout == torch.strided)
    return {p: p.detach().flatten()[:: p.numel() // _KEPT | 1].cpu().to(torch.float64, copy=True) for p in dense}


def change_since(before: Weights) -> Weights:
    return {p: now - before[p] for p, now in sample_weights(before).items()}


def first_update(lab: Lab, batch: Batch, factor: float = 1.0, **settings: Any) -> tuple[Weights, Callable[[], Weights]]:
    """Makes one update at the peak rate. Returns the weights before it, and a function for their change since."""
    settings.setdefault("weight_decay", 0.0)
    steps = lab.train_on([[batch]], lambda: factor, **settings)
    before = sample_weights(lab.program.optimized)
    next(steps)
    return before, lambda: change_since(before)


def typical_stride(before: Weights, change: Weights) -> float:
    """The median, over the weight matrices that moved, of the change's norm over the weights'."""
    moved = [p for p in change if p.ndim > 1 and before[p].any() and change[p].any()]
    return statistics.median([(change[p].norm() / before[p].norm()).item() for p in moved] or [0.0])


def by_stride(lab: Lab) -> list[Any]:
    """The optimizers, with the one that moves its weights furthest first."""
    with suppress(Exception):
        before, change = first_update(lab, lab.first.batch)
        moved = change()
        return sorted(lab.program.optimizers, key=lambda o: -typical_stride(before, held_by(o, moved)))
    return list(lab.program.optimizers)


def held_by(optimizer: Any, weights: Weights) -> Weights:
    return {p: weights[p] for group in optimizer.param_groups for p in group["params"] if p in weights}
