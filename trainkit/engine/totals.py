"""Weighted means of losses and metrics, over batches and over ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainkit.engine.targets import GIVEN

if TYPE_CHECKING:
    from trainkit.data import Batch
    from trainkit.engine import Outcome, Phase, Step
    from trainkit.parallel.strategy import Measurement


class Totals(dict[str, tuple[float, float]]):
    """For each name, a weighted sum and the sum of its weights."""

    def add(self, name: str, total: float, weight: float) -> None:
        old_total, old_weight = self.get(name, (0.0, 0.0))
        self[name] = old_total + total, old_weight + weight

    @classmethod
    def merged(cls, parts: Iterable[Totals]) -> Totals:
        whole = cls()
        for part in parts:
            for name, (total, weight) in part.items():
                whole.add(name, total, weight)
        return whole

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: total / weight for name, (total, weight) in self.items() if weight}


class Weights:
    """Weighs the batches of one phase of a step, and collects their losses and metrics. Here each counts once."""

    is_agreed = True  # whether the ranks' weights are in one unit, so that they may average their gradients

    def __init__(self, step: Step, phase: Phase) -> None:
        self._step, self._phase = step, phase
        self.measured: list[Measurement] = []

    def phase_for(self, batch: Batch) -> Phase:
        return self._phase

    def weigh(self, outcome: Outcome, share: float) -> Any:
        """`share` is how much of the batch is real."""
        weight = 1 if share else 0
        if self._step.by_count:  # a lone batch needs no count
            outcome.metrics.pop(GIVEN, None)
        self.measured += [(name, value, weight) for name, value in (("loss", outcome.loss), *outcome.metrics.items())]
        return weight

    def reject(self) -> None:
        """A NaN loss makes every rank drop the step."""
        self.measured.append(("loss", float("nan"), 1))

    def shares(self, norm: Any) -> tuple[list[Totals], float]:
        """Each rank's totals, and the gradients' norm. This is the step's one wait for the accelerator."""
        *numbers, norm = to_floats([*(value for _, value, _ in self.measured), norm])
        own = Totals()
        for (name, _, weight), number in zip(self.measured, numbers, strict=True):
            own.add(name, number * weight, weight)
        return self._step.strategy.gather(own), norm


def to_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats, with one transfer from the accelerator."""
    remote = [v.detach().float() for v in values if isinstance(v, Tensor) and not v.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [(float(v.item()) if v.is_cpu else next(fetched)) if isinstance(v, Tensor) else float(v) for v in values]
