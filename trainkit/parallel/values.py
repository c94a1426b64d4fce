"""The values that this rank holds of a tensor: whether there are any, their bytes and their checksum."""

import ctypes
import zlib

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainkit.parallel.sharding import is_borrowed, local, whole


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def has_values(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, valid while it lives. After `numpy()` it could never be resized."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def fingerprint(tensor: Tensor) -> int:
    """A checksum of the values, to tell whether a tensor has changed without keeping a copy.

    Of a sharded tensor, it covers this rank's rows.
    """
    tensor = whole(tensor) if is_borrowed(tensor) else local(tensor)
    if not has_values(tensor) or not tensor.data_ptr():  # a subclass that wraps other tensors has no memory
        return 0
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(memory_of(values))
