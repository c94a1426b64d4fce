"""A checksum of any batch that is the same in every process, whatever its addresses and its hash seed."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.parallel.values import fingerprint, has_values

_MAX_DEPTH = 16
_GLANCE = 32  # entries along each axis
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def checksum(value: Any, within: tuple[int, ...] = ()) -> int:
    """`within` has the ids of the objects that hold this one, since it may refer back to them."""
    if value is None or isinstance(value, str | int | float | complex):
        return _of_text(repr(value))
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if isinstance(value, Tensor):
        return _of_tensor(value)
    if isinstance(value, type | FunctionType | ModuleType):
        return _of_text(value.__name__)
    if id(value) in within or len(within) > _MAX_DEPTH:
        return 0
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return _combined(sorted(checksum(item, within) for item in value.items()))
    # A list of words that was made from a set has another order in each process.
    if isinstance(value, Set) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return _combined(sorted(checksum(item, within) for item in value))
    return _combined(checksum(part, within) for part in _parts(value))


def glance(value: Any) -> int:
    """A quick checksum of the start of a tensor, an array, a text or a list of numbers. Anything else gives 0."""
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if is_array or (isinstance(value, Tensor) and has_values(value)):
        return checksum(value[(slice(_GLANCE),) * value.ndim])
    if isinstance(value, list):
        return checksum([item for item in value[:_GLANCE] if isinstance(item, int | float)])
    return checksum(value) if isinstance(value, str | int | float | np.number) else 0


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    try:  # what pickle would store, which also covers slots and the objects of C libraries
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [_ADDRESS.sub("", repr(value)), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _of_tensor(tensor: Tensor) -> int:
    if tensor.is_nested:
        return _combined(map(_of_tensor, tensor.unbind()))
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.to_sparse_coo()
    if tensor.is_sparse:
        return _combined(map(fingerprint, (tensor._indices(), tensor._values())))
    return fingerprint(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())


def _combined(checksums: Iterable[int]) -> int:
    return _of_text(repr(list(checksums)))


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"))
