"""Reads torch's switches for TF32, and turns them off for a while.

Each operation has an `fp32_precision`, which falls back on its back end's, and that on a generic one. The older flags
are stored beside those, and torch raises on reading one that disagrees with them. So both kinds are set together.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The public attributes do not reach every switch: the setter of oneDNN's own writes to the generic one.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter

_BACKENDS = {"cuda": "cuda", "cpu": "mkldnn", "xpu": "mkldnn"}  # by the type of device
_OPERATIONS = ("matmul", "conv", "rnn")
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_LEAVES = tuple((backend, operation) for backend in ("cuda", "mkldnn") for operation in _OPERATIONS)


def allows_tf32(device: torch.device) -> bool:
    """Whether float32 may be computed with fewer bits, as it is in cuDNN by default. On a CPU that may mean bf16."""
    backend = _BACKENDS.get(device.type)
    return backend is not None and any(_get(backend, operation) in ("tf32", "bf16") for operation in _OPERATIONS)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Afterwards each switch is as it was, and follows its parent if it did."""
    with ExitStack() as undo:
        for parent in _PARENTS:  # a switch shows its own value only while its parents have none
            undo.callback(_set, *parent, _get(*parent))
            _set(*parent, "none")
        own = {leaf: _get(*leaf) for leaf in _LEAVES}
        _set("generic", "all", "ieee")
        # In torch 2.13, cuDNN starts with a TF32 that gives way to a parent. Nothing can write that value back.
        initial = [leaf for leaf, value in own.items() if value == "tf32" and _get(*leaf) == "ieee"]
        for leaf in (leaf for leaf in _LEAVES if leaf not in initial):
            undo.callback(_set, *leaf, own[leaf])
            _set(*leaf, "ieee")
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if not initial:
            undo.callback(torch._C._set_cudnn_allow_tf32, _old_cudnn_flag())
            torch._C._set_cudnn_allow_tf32(False)
        yield


def _old_cudnn_flag() -> bool:
    """Call it with the new switches off. If reading then raises, the flag disagrees with them."""
    try:
        return torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return True
