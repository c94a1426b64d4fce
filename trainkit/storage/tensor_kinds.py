"""Takes a sparse, quantised, complex or otherwise unusual tensor apart into plain ones, and puts it together again."""

from typing import Any

import torch
from torch import Tensor

# What every version of safetensors can hold, under its own names.
PLAIN_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
KINDS = ("sparse", "compressed", "quantized", "nested", "mkldnn", "complex", "bits")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def split(tensor: Tensor) -> dict[str, Any] | None:
    """Its kind under "$", with its parts. None for a plain tensor."""
    if tensor.is_nested:
        return {"$": "nested", "layout": tensor.layout, "items": list(tensor.unbind())}
    if tensor.is_mkldnn:
        return {"$": "mkldnn", "values": tensor.to_dense()}
    if tensor.is_sparse:
        parts = {"indices": tensor._indices(), "values": tensor._values(), "coalesced": tensor.is_coalesced()}
        return {"$": "sparse", "shape": [*tensor.shape], **parts}
    if tensor.layout != torch.strided:
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
        indices = tensor.col_indices() if by_row else tensor.row_indices()
        parts = {"starts": starts, "indices": indices, "values": tensor.values()}
        return {"$": "compressed", "layout": tensor.layout, "shape": [*tensor.shape], **parts}
    if tensor.is_quantized:
        return {"$": "quantized", "dtype": tensor.dtype, "shape": [*tensor.shape], **_quantized_parts(tensor)}
    if tensor.is_complex():
        return {"$": "complex", "parts": torch.view_as_real(tensor.resolve_conj())}
    if tensor.dtype not in PLAIN_DTYPES.values():
        return {"$": "bits", "dtype": tensor.dtype, "bits": tensor.view(_INTEGERS[tensor.itemsize])}
    return None


def join(parts: dict[str, Any]) -> Tensor:
    match parts["$"]:
        case "nested":
            return torch.nested.nested_tensor(parts["items"], layout=parts["layout"])
        case "mkldnn":
            return parts["values"].to_mkldnn()
        case "sparse":
            arguments = parts["indices"], parts["values"], parts["shape"]
            coalesced = parts.get("coalesced", True)  # format 1 coalesced them all
            return torch.sparse_coo_tensor(*arguments, is_coalesced=coalesced, check_invariants=True)
        case "compressed":
            indices, layout = (parts["starts"], parts["indices"]), parts["layout"]
            with torch.sparse.check_sparse_tensor_invariants():
                return torch.sparse_compressed_tensor(*indices, parts["values"], parts["shape"], layout=layout)
        case "quantized":
            return _quantized(parts)
        case "complex":
            return torch.view_as_complex(parts["parts"])
    return parts["bits"].view(parts["dtype"])


def _quantized_parts(tensor: Tensor) -> dict[str, Any]:
    values = tensor.contiguous().int_repr()
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"values": values, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"values": values, "scale": scale, "zero_point": zero_point, "axis": tensor.q_per_channel_axis()}


def _quantized(parts: dict[str, Any]) -> Tensor:
    # Filled through its storage, since that also suits the types that pack several values into a byte.
    values, shape, scale, zero = parts["values"], parts["shape"], parts["scale"], parts["zero_point"]
    options = {"dtype": parts["dtype"], "device": values.device}
    if "axis" in parts:
        options |= {"scales": scale, "zero_points": zero, "axis": parts["axis"]}
        tensor = torch._empty_per_channel_affine_quantized(shape, **options)
    else:
        tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, **options)
    tensor.untyped_storage().copy_(values.untyped_storage())
    return tensor
