"""Small tests on tensors that also accept sparse, nested, quantized, lazy and meta ones."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy


def has_values(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and not (is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0


def fingerprint(tensor: Tensor) -> int:
    """A checksum of the values, to tell whether a tensor has changed without keeping a copy."""
    if not has_values(tensor):
        return 0
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def is_finite(value: Any) -> bool:
    """False only for a tensor that holds NaN or infinity."""
    if isinstance(value, Tensor) and value.is_sparse:
        value = value._values()
    if not isinstance(value, Tensor) or not has_values(value) or not (value.is_floating_point() or value.is_complex()):
        return True
    values = value.detach()
    # The minimum and maximum show any NaN or infinity, without allocating a tensor of flags.
    return bool((values if values.is_complex() else torch.stack(values.aminmax())).isfinite().all())


def non_finite(named: Iterable[tuple[str, Any]]) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    return [name for name, tensor in named if not is_finite(tensor)]


def same_bits(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.device == copy.device and torch.equal(tensor, copy)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an operation's arguments or result."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
