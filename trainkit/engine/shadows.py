"""Gives a loss that was computed without gradients a graph of its last steps, so that its targets can be counted."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_REDUCTIONS = ("sum", "mean")
_SCALINGS = ("add", "sub", "rsub", "mul", "div", "truediv", "neg", "to", "float", "clone", "squeeze", "stack")
_ARITHMETIC = {*_REDUCTIONS, *_SCALINGS, *(side + name for name in _SCALINGS for side in "ri")}


class Shadows(TorchFunctionMode):
    """Repeats each reduction to a number, and the arithmetic on those numbers, with gradients. No result changes."""

    def __init__(self) -> None:
        super().__init__()
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id unique
        # After a graph break, Dynamo would compile these by themselves, and then take `x.device` for `x.shape`.
        for method in (Shadows.__torch_function__, Shadows._repeat) if "torch._dynamo" in sys.modules else ():
            torch._dynamo.eval_frame.skip_code(method.__code__)

    def of(self, value: Any) -> Any:
        return self._shadows[id(value)][1] if id(value) in self._shadows else value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or type(result) is not Tensor or result.ndim > 1 or not args:
            return result
        if result.is_floating_point():
            with suppress(Exception), torch.enable_grad():  # without a shadow, samples count
                if (shadow := self._repeat(func, list(args), dict(kwargs or {}), result)) is not None:
                    shadow.data = result.detach().clone()  # an operation in place has been applied twice by now
                    self._shadows[id(result)] = result, shadow
        return result

    def _repeat(self, func: Any, args: list[Any], kwargs: dict[str, Any], result: Tensor) -> Tensor | None:
        name = func.__name__.strip("_")
        operands = args[0] if name == "stack" else args
        if name in _ARITHMETIC and any(id(operand) in self._shadows for operand in operands):
            copies = [self._operand(operand, result) for operand in operands]
            return func(copies, *args[1:], **kwargs) if name == "stack" else func(*copies, **kwargs)
        if result.ndim or isinstance(args[0], nn.Parameter) or not (name in _REDUCTIONS or "reduction" in kwargs):
            return None
        if func is F.cross_entropy and not args[1].is_floating_point():  # the same count, with no second softmax
            func = F.nll_loss
            del kwargs["label_smoothing"]
        return func(args[0].detach().requires_grad_(), *args[1:], **kwargs)

    def _operand(self, value: Any, result: Tensor) -> Any:
        """A copy wherever an operation in place, this one or a later one, could change it."""
        is_safe = not isinstance(value, Tensor) or (id(value) in self._shadows and value is not result)
        return self.of(value) if is_safe else self.of(value).clone()
