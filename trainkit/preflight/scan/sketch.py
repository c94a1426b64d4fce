"""Small fixed-size descriptions of the first samples' inputs, for the checks that need statistics."""

import math
from collections import Counter, defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.analysis.arrays import Array, Fields

_ROWS = 1024  # samples
_WIDTH = 512  # numbers for each sample; a larger input is averaged down to this
_SIDE = 12  # of a pooled image
_BANDS = 32  # of a spectrum
_BUCKETS = 251  # that token ids are hashed into


class Sketch:
    """Keeps up to four views of each input.

    "values" is the input, averaged down if it is large. "spectrum" is its Fourier magnitudes, which ignore shifts.
    "bag" counts its tokens, and "places" counts its pairs of token and position.
    """

    def __init__(self) -> None:
        self.size = 0
        self.shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self.floats: set[str] = set()
        # Allocated once: small pieces kept between large batches would fragment the heap.
        self._tables: dict[tuple[str, str], Array] = {}
        self._filled: Counter[tuple[str, str]] = Counter()

    def add(self, inputs: Fields) -> None:
        if self.size >= _ROWS or not inputs:
            return
        for name, array in inputs.items():
            array = array[: _ROWS - self.size]
            self.shapes[name].add(array.shape[1:])
            self.floats |= {name} if array.dtype.kind == "f" else set()
            for view, part in _views(array).items():
                if (view, name) not in self._tables:
                    self._tables[view, name] = np.zeros((_ROWS, min(part.shape[1], _WIDTH)), np.float32)
                rows = self._tables[view, name][self.size : self.size + len(array)]
                rows[:] = _pooled(part, rows.shape[1]).nan_to_num(0, 0, 0).numpy()
                self._filled[view, name] += len(array)
        self.size += len(array)

    def values(self, name: str) -> Array:
        return self._tables["values", name][: self.size]

    def exact_shape(self, name: str) -> tuple[int, ...]:
        """The shape of one sample, if all have the same and `values` holds them without averaging. Otherwise ()."""
        shape, *others = self.shapes[name]
        return shape if not others and math.prod(shape) <= _WIDTH else ()

    def views(self) -> dict[str, Array]:
        """Each view of all the inputs side by side."""
        columns = defaultdict(list)
        for (view, name), table in self._tables.items():
            if self._filled[view, name] == self.size:
                columns[view].append(table[: self.size])
        return {view: np.hstack(tables) for view, tables in columns.items()}


def _views(array: Array) -> dict[str, Tensor]:
    x = torch.from_numpy(np.ascontiguousarray(array, dtype=np.float32))
    views = {"values": x.reshape(len(x), -1)}
    if x.ndim > 3 and x[0].numel() > _WIDTH:
        sides = (min(x.shape[-2], _SIDE), min(x.shape[-1], _SIDE))
        views["values"] = F.adaptive_avg_pool2d(x.flatten(1, -3), sides).flatten(1)
    if array.dtype.kind == "i" and array.itemsize >= 4:
        tokens = torch.from_numpy(np.ascontiguousarray(array, dtype=np.int64)).reshape(len(x), -1)
        views["bag"] = _counts(tokens)
        views["places"] = _counts(tokens + 97 * torch.arange(tokens.shape[1]))
    elif axes := [axis for axis in range(1, x.ndim)[-2:] if x.shape[axis] >= 8]:
        views["spectrum"] = torch.cat([_spectrum(x.movedim(axis, -1)) for axis in axes], 1)
    return views


def _spectrum(x: Tensor) -> Tensor:
    """The mean spectrum along the last axis. Of an image, about 32 rows are enough."""
    if x.ndim > 2:
        x = x[..., :: 1 + x.shape[-2] // 32, :]
    return _pooled(torch.fft.rfft(x.reshape(len(x), -1, x.shape[-1])).abs().mean(1), _BANDS)


def _counts(tokens: Tensor) -> Tensor:
    return torch.zeros(len(tokens), _BUCKETS).scatter_add_(1, tokens % _BUCKETS, torch.ones(tokens.shape))


def _pooled(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else F.adaptive_avg_pool1d(rows[:, None], width)[:, 0]
