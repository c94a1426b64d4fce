"""The gradient of each parameter after a backward pass, as a few statistics and a status."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trainkit.engine import to_floats
from trainkit.parallel.norms import stored_values, total_norm

VANISHING, EXPLODING = 1e-7, 100.0  # for a gradient's largest magnitude

Status = Literal["ok", "frozen", "none", "zero", "vanishing", "exploding", "non-finite"]


@dataclass(frozen=True)
class Gradient:
    """`mean`, `min` and `max` are of magnitudes; in a sparse gradient, of the rows that it holds."""

    name: str
    status: Status
    mean: float = 0.0
    min: float = 0.0
    max: float = 0.0
    norm: float = 0.0


def measure_gradients(parameters: Iterable[tuple[str, Tensor]]) -> list[Gradient]:
    """Takes `model.named_parameters()`."""
    return [_measure(name, parameter) for name, parameter in parameters]


def _measure(name: str, parameter: Tensor) -> Gradient:
    if parameter.grad is None:
        return Gradient(name, "none" if parameter.requires_grad else "frozen")
    magnitudes = stored_values(parameter.grad).detach().abs().float()
    if not magnitudes.numel():
        return Gradient(name, "zero")
    least, most = to_floats(magnitudes.aminmax())
    scale = max(most, torch.finfo().tiny)
    magnitudes /= scale  # so that the squares neither overflow nor vanish
    mean, norm = to_floats([magnitudes.mean(), total_norm([magnitudes])])
    return Gradient(name, _status(most), mean * scale, least, most, norm * scale)


def _status(largest: float) -> Status:
    if not math.isfinite(largest):
        return "non-finite"
    if largest < VANISHING:
        return "vanishing" if largest else "zero"
    return "exploding" if largest > EXPLODING else "ok"
