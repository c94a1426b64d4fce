"""Protects the batches that wait their turn from a stream that writes each batch into the same memory."""

from collections.abc import Iterator, MutableSequence, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from trainkit.data.batches import leaves, map_leaves
from trainkit.data.contents import checksum
from trainkit.data.reading import Read
from trainkit.parallel.values import has_values

_WATCHED = 8  # reads, and so the longest ring of buffers that is noticed
_MAX_BYTES = 256 << 20  # anything larger is taken for data that all batches share


class ReuseGuard:
    """Copies batches only once one has been overwritten: a copy costs time, and a step may write to its batch."""

    def __init__(self, loader: Any) -> None:
        is_safe = isinstance(loader, Sequence) or getattr(loader, "collate_fn", None) is default_collate
        workers = getattr(loader, "num_workers", 0)
        self._to_watch = 0 if is_safe or workers else _WATCHED
        self._reuses = False

    def read(self, reads: Iterator[Read], waiting: MutableSequence[Read]) -> bool:
        """Adds the next one to `waiting`. Returns whether there was one."""
        recent = islice(reversed(waiting), _WATCHED if self._to_watch and not self._reuses else 0)
        watched = {id(leaf): leaf for read in recent for _, leaf in leaves(read.batch.data) if _is_buffer(leaf)}
        copies = {key: _copy(leaf) for key, leaf in watched.items()}
        self._to_watch -= bool(watched)
        read = next(reads, None)
        if any(checksum(leaf) != checksum(copies[key]) for key, leaf in watched.items()):
            self._reuses = True
            for place in range(len(waiting)):
                waiting[place] = _with_copies(waiting[place], copies)
        if read is not None:
            waiting.append(_with_copies(read, {}) if self._reuses else read)
        return read is not None


def _is_buffer(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return has_values(leaf) and not leaf.requires_grad and leaf.nbytes <= _MAX_BYTES
    return isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject and leaf.nbytes <= _MAX_BYTES


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy()


def _with_copies(read: Read, made: dict[int, Any]) -> Read:
    def own(leaf: Any) -> Any:
        return made[id(leaf)] if id(leaf) in made else _copy(leaf) if _is_buffer(leaf) else leaf

    return read._replace(batch=read.batch._replace(data=map_leaves(own, read.batch.data)))
