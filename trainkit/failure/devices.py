"""Tells whether a device can still be used, and runs a program on the CPU when it cannot."""

import math
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

_CPU = torch.device("cpu")


def is_lost(device: torch.device) -> bool:
    """It asks the device, since a failed assertion also shows as an error of cuBLAS or cuDNN."""
    if device.type == "cpu":
        return False
    try:
        torch.zeros((), device=device).item()
    except RuntimeError as error:
        return "out of memory" not in str(error)
    return False


class TooSlow(BaseException):
    """No Exception, so that it is not taken for a failure of the step."""


class OnTheCpu(TorchFunctionMode):
    """Inside, all that is meant for a device happens on the CPU, with made-up values for the device's tensors.

    Nothing is moved, so it also reaches the tensors in a closure, and a `.cuda()` in the user's step.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline, self._made_up = time.monotonic() + seconds, WeakIdKeyDictionary()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TooSlow
        args, kwargs = tree_map(self._for_the_cpu, (args, kwargs or {}))
        if function is Tensor.cuda:
            return args[0]
        if function is Tensor.to and len(args) > 1 and type(args[1]) in (str, int):
            args = (args[0], _CPU, *args[2:])
        if kwargs.get("device") not in (None, "meta"):
            kwargs["device"] = _CPU
        return function(*args, **kwargs)

    def _for_the_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return value if value.type == "meta" else _CPU
        if not isinstance(value, Tensor) or value.is_cpu or value.is_meta:
            return value
        if value not in self._made_up:
            self._made_up[value] = self._make_up(value)
        return self._made_up[value]

    def _make_up(self, like: Tensor) -> Tensor:
        """Values that keep a pass finite: an index of 0, a scale or a variance of 1, and a matrix as initialised."""
        if not like.is_floating_point():
            return torch.zeros(like.shape, dtype=like.dtype, device=_CPU)
        if like.ndim < 2:
            return torch.ones(like.shape, dtype=like.dtype, device=_CPU)
        bound = 1 / math.sqrt(math.prod(like.shape[1:]) or 1)
        return torch.empty(like.shape, dtype=like.dtype, device=_CPU).uniform_(-bound, bound, generator=self._generator)
