"""Keeps autocast away from a kernel that the machine has only in float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def half_kernels(model: nn.Module, precision: str, device: torch.device) -> Iterator[None]:
    """torch picks oneDNN's LSTM for a float32 input before autocast casts it, and on many CPUs that then raises."""
    is_at_risk = device.type == "cpu" and precision != "no" and any(isinstance(m, nn.LSTM) for m in model.modules())
    if not is_at_risk or _is_safe(precision):
        yield
        return
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _is_safe(precision: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return True
    return precision == "bf16" and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
