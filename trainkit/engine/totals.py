"""Weighted means of losses and metrics, over batches and over ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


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

    def scaled(self, share: float) -> Totals:
        return Totals({name: (total * share, weight * share) for name, (total, weight) in self.items()})

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: total / weight for name, (total, weight) in self.items() if weight}


def to_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats, with one transfer from the accelerator."""
    remote = [v.detach().float() for v in values if isinstance(v, Tensor) and not v.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [(float(v.item()) if v.is_cpu else next(fetched)) if isinstance(v, Tensor) else float(v) for v in values]
