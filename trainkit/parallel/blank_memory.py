"""Makes `torch.empty` give zeros while one rank runs a step alone.

A broadcast from another rank then sends nothing. It cannot clear its tensor, which may be a weight that is already
right, so a buffer that was made to receive it must be clear from the start.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


class ZeroedMemory(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _FACTORIES and type(result) is Tensor and not result.is_quantized:
            result.data.zero_()
        return result
