"""Keeps the batches of a validation iterator that can be read only once, so that every validation sees them."""

import itertools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor

from trainkit.data.batches import leaves
from trainkit.data.reading import Read
from trainkit.findings import logger

_MAX_BYTES = 256 << 20
_MAX_DEPTH = 3


def may_be_one_shot(loader: Any, dataset: Any) -> bool:
    held = (loader, dataset, *getattr(dataset, "__dict__", {}).values())
    return not getattr(loader, "num_workers", 0) and any(isinstance(value, Iterator) for value in held)


class FirstPass:
    def __init__(self, loader: Any) -> None:
        # An iterator's own `__iter__` may rewind it, which only a second pass shows.
        method = type(loader).__iter__
        may_rewind = isinstance(method, FunctionType) and not method.__module__.startswith(("torch", "collections"))
        self._is_one_shot = isinstance(loader, Iterator) and not may_rewind
        self._kept: list[Read] | None = []  # None once they are too large, or are not needed
        self._rest: Iterator[Read] | None = None
        self._bytes = 0

    def or_else(self, fresh: Iterator[Read]) -> Iterator[Read]:
        """The first pass again, unless the stream can start anew. `fresh` is such an attempt, not yet begun."""
        if self._rest is None:
            self._rest = fresh
        elif self._kept is None or not self._is_one_shot:
            if (first := next(fresh, None)) is not None:
                self._kept = None
                return itertools.chain([first], fresh)
            self._is_one_shot = True
            if self._bytes > _MAX_BYTES:
                logger.warning("val_loader can be read only once, and is too large to keep. Pass a DataLoader.")
        return self._again(self._rest)

    def _again(self, rest: Iterator[Read]) -> Iterator[Read]:
        yield from map(_copy, list(self._kept or ()))
        for read in rest:
            if self._kept is not None:
                self._bytes += _size(read.batch.data)
                self._kept.append(_copy(read))
                if self._bytes > _MAX_BYTES:
                    self._kept = None
            yield read


def _copy(read: Read) -> Read:
    return read._replace(batch=read.batch.copy())


def _size(value: Any, depth: int = 0) -> int:
    total = 0
    for _, leaf in leaves(value):
        if isinstance(leaf, Tensor):
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, list | tuple):  # of strings
            total += sum(map(sys.getsizeof, leaf))
        else:
            total += getattr(leaf, "nbytes", 0) or sys.getsizeof(leaf)
            total += _size(getattr(leaf, "__dict__", {}), depth + 1) if depth < _MAX_DEPTH else 0
    return total
