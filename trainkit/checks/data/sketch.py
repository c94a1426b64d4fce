"""Small fixed-size descriptions of the first samples' inputs, for the checks that need statistics."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.checks.data.reading import Array, Fields

ROWS = 1024
_WIDTH, _SIDE, _BANDS, _BUCKETS = 512, 12, 32, 251


class Sketch:
    """`values` are the inputs, pooled if large. `spectrum` ignores shifts. `bag` and `places` count tokens."""

    def __init__(self) -> None:
        self.size = 0
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self.floats: set[str] = set()
        self._parts: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def add(self, inputs: Fields) -> None:
        if self.size >= ROWS or not inputs:
            return
        for name, array in inputs.items():
            array = array[: ROWS - self.size]
            self.shapes[name].add(array.shape[1:])
            self.floats |= {name} if array.dtype.kind == "f" else set()
            for view, part in _views(array).items():
                parts = self._parts[view, name]
                parts.append(_pooled(part, parts[0].shape[1] if parts else min(part.shape[1], _WIDTH)))
        self.size += len(array)

    def values(self, name: str) -> Array:
        return torch.cat(self._parts["values", name]).numpy()

    def is_exact(self, name: str) -> bool:
        """Whether `values` has this field's own numbers."""
        return len(self.shapes[name]) == 1 and math.prod(next(iter(self.shapes[name]))) <= _WIDTH

    def views(self) -> dict[str, Array]:
        """Each view of all the inputs side by side."""
        columns = defaultdict(list)
        for (view, _), parts in self._parts.items():
            if sum(map(len, parts)) == self.size:
                columns[view].append(torch.cat(parts))
        return {view: torch.cat(parts, 1).numpy() for view, parts in columns.items()}


def _views(array: Array) -> dict[str, Tensor]:
    x = torch.tensor(np.ascontiguousarray(array), dtype=torch.float32).nan_to_num(0, 0, 0)
    views = {"values": x.reshape(len(x), -1)}
    if x.ndim > 3 and x[0].numel() > _WIDTH:
        sides = (min(x.shape[-2], _SIDE), min(x.shape[-1], _SIDE))
        views["values"] = F.adaptive_avg_pool2d(x.flatten(1, -3), sides).flatten(1)
    if array.dtype.kind == "i" and array.itemsize >= 4:
        tokens = torch.tensor(np.ascontiguousarray(array), dtype=torch.long).reshape(len(x), -1)
        views["bag"] = _counts(tokens)
        views["places"] = _counts(tokens + 97 * torch.arange(tokens.shape[1]))
    elif axes := [axis for axis in range(1, x.ndim)[-2:] if x.shape[axis] >= 8]:
        powers = (torch.fft.rfft(x.movedim(axis, -1)).abs() for axis in axes)
        bands = [_pooled(power.reshape(len(x), -1, power.shape[-1]).mean(1), _BANDS) for power in powers]
        views["spectrum"] = torch.cat(bands, 1)
    return views


def _counts(tokens: Tensor) -> Tensor:
    return torch.zeros(len(tokens), _BUCKETS).scatter_add_(1, tokens % _BUCKETS, torch.ones(tokens.shape))


def _pooled(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else F.adaptive_avg_pool1d(rows[:, None], width)[:, 0]
