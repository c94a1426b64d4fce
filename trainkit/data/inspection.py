"""Small tests on tensors that also accept sparse, nested, quantized, lazy and meta ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from trainkit.parallel.sharding import local
from trainkit.parallel.values import has_values


def is_finite(value: Any) -> bool:
    """False only for a tensor that holds NaN or infinity."""
    return (extremes := _extremes(value)) is None or bool(extremes.isfinite().all())


def _extremes(value: Any) -> Tensor | None:
    """The minimum and maximum, which show any NaN or infinity without allocating a tensor of flags."""
    if not isinstance(value, Tensor) or is_lazy(value):
        return None
    values = local(value).detach()
    if values.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        values = values._values() if values.is_sparse else values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not has_values(values) or not values.is_floating_point() or values.dtype == torch.float4_e2m1fn_x2:
        return None
    return torch.stack((values.bfloat16() if values.itemsize == 1 else values).aminmax())  # float8 has no kernels


def non_finite(named: Iterable[tuple[str, Any]]) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    return [name for name, tensor in named if not is_finite(tensor)]


def spoiled(model: nn.Module) -> list[str]:
    """The weights and normalisation statistics that are not finite, and the other saved buffers that hold NaN.

    Infinity in those is meant: it is how a mask hides a position, and how a running minimum starts.
    """
    found = non_finite(model.named_parameters())
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name in module._non_persistent_buffers_set or (extremes := _extremes(buffer)) is None:
                continue
            if (~extremes.isfinite() if isinstance(module, _NormBase) else extremes.isnan()).any():
                found.append(f"{path}.{name}".lstrip("."))
    return found


def same_bits(tensor: Tensor, copy: Tensor) -> bool:
    """False also where it cannot tell, as for sparse tensors."""
    tensor, copy = local(tensor), local(copy)
    if tensor.layout != torch.strided or tensor.is_nested or (tensor.device, tensor.dtype) != (copy.device, copy.dtype):
        return False
    if tensor.itemsize == 1 and not tensor.is_quantized:  # float8 has no kernels
        return torch.equal(tensor.view(torch.uint8), copy.view(torch.uint8))
    return torch.equal(tensor, copy)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an operation's arguments or result."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
