"""Shape, dtype, device, range and non-finite counts of a tensor, and of each field of a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.data import batches


@dataclass(frozen=True)
class Field:
    """`min` and `max` are of the finite values, and None where there are none."""

    name: str
    shape: list[int]
    dtype: str
    device: str = ""
    min: float | None = None
    max: float | None = None
    nan: int = 0
    inf: int = 0
    requires_grad: bool = False


def measure_fields(batch: Any) -> list[Field]:
    return [measure_field(leaf, name) for name, leaf in batches.leaves(batch)]


def measure_field(value: Any, name: str = "tensor") -> Field:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value.copy())
    if not isinstance(value, Tensor):
        return Field(name, [len(value)] if isinstance(value, list | tuple) else [], type(value).__name__)
    numbers = _numbers(value)
    finite = numbers[numbers.isfinite()]
    low, high = (end.item() for end in finite.aminmax()) if finite.numel() else (None, None)
    return Field(
        name,
        [value.size(0)] if value.is_nested else list(value.shape),
        str(value.dtype).removeprefix("torch."),
        str(value.device),
        low,
        high,
        int(numbers.isnan().sum()),
        int(numbers.isinf().sum()),
        value.requires_grad,
    )


def _numbers(tensor: Tensor) -> Tensor:
    """The stored values, in a dtype that every reduction supports."""
    if tensor.is_meta:
        return torch.empty(0)
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        return tensor.abs()
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor if tensor.element_size() > 1 else tensor.float()


def describe(value: Any) -> str:
    """Such as `float32[16, 3] from -1.2 to 0.9, 2 NaN`."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    field = measure_field(value)
    text = f"{field.dtype}{field.shape}" + ("" if value.is_cpu else f" on {field.device}")
    if field.min is not None and value.layout == torch.strided and not value.is_complex():
        low, high = (f"{end:.3g}" if isinstance(end, float) else end for end in (field.min, field.max))
        text += f" from {low} to {high}"
    return text + "".join(f", {count} {name}" for name, count in (("NaN", field.nan), ("inf", field.inf)) if count)
