"""Sees what a script's own lines do with tensors: each call of an outermost module, and each operation beside those."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.analysis.operations import name_of
from trainkit.analysis.places import is_scripts
from trainkit.attach.script.frames import Position, caller, position_of
from trainkit.findings import logger

_P = ParamSpec("_P")
_T = TypeVar("_T")
Site = tuple[Position, str]  # with the name of the operation, or of the module's class
Slot = tuple[int | str, int | None]  # an argument, and a place in it if it is a list of tensors


class Call(NamedTuple):
    site: Site
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def slots(self) -> Iterator[tuple[Slot, Any]]:
        for key, value in self._by_key().items():
            if type(value) in (list, tuple) and value and any(isinstance(part, Tensor) for part in value[:8]):
                yield from (((key, index), part) for index, part in enumerate(value))
            else:
                yield (key, None), value

    def with_values(self, values: Mapping[Slot, Any]) -> "Call":
        given = self._by_key()
        for (key, index), value in values.items():
            if index is not None:
                value = type(given[key])([*given[key][:index], value, *given[key][index + 1 :]])
            given[key] = value
        return self._replace(args=tuple(given.pop(index) for index in range(len(self.args))), kwargs=given)

    def _by_key(self) -> dict[Any, Any]:
        return dict(enumerate(self.args)) | self.kwargs


def unobtrusive(method: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """For our own code that runs inside the script's. Nothing sees its operations, and its bugs are not the script's.

    What is then missing from the recording shows when the proof fails.
    """

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        try:
            with torch._C.DisableTorchFunction():
                return method(*args, **kwargs)
        except Exception:
            logger.debug("The recording has missed something", exc_info=True)
            return None

    return call


class Calls(TorchFunctionMode):
    """A subclass acts in `before`, `after` and `failed`, whose own operations nothing sees."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0  # while it is above 0, nothing is reported

    def wants(self, args: Any) -> bool:
        """Whether to report an operation with these arguments."""
        return True

    def before(self, call: Call) -> Call:
        return call

    def after(self, call: Call, result: Any) -> None:
        pass

    def failed(self, error: Exception, operation: functools.partial[Any] | None) -> None:
        """Called for the operation that raised, however deep, and then with None for the module around it."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def __enter__(self) -> Self:
        self._exits, self._owner = ExitStack(), (os.getpid(), threading.get_ident())
        call_impl = nn.Module._call_impl

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (call := self._begin(module, type(module).__name__, args, kwargs)) is None:
                return call_impl(module, *args, **kwargs)
            try:
                with self.paused():
                    result = call_impl(module, *call.args, **call.kwargs)
            except Exception as error:
                self.failed(error, None)
                raise
            return self._end(call, result)

        self._exits.enter_context(patch.object(nn.Module, "_call_impl", call_module))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.release_modules()

    def release_modules(self) -> None:
        self._exits.close()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, None
        if not self.depth and self.wants(args) and (call := self._begin(None, name_of(function), args, kwargs)):
            args, kwargs = call.args, call.kwargs
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.failed(error, functools.partial(function, *args, **kwargs))
            raise
        return result if call is None else self._end(call, result)

    def _begin(self, module: nn.Module | None, name: str, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if self.depth or self._owner != (os.getpid(), threading.get_ident()):
            return None
        frame = sys._getframe(2)
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # another mode has passed it on
            frame = frame.f_back
        if (origin := caller(frame)) is None or not is_scripts(origin.f_code.co_filename):
            return None
        with torch._C.DisableTorchFunction():
            return self.before(Call((position_of(origin), name), module, args, kwargs))

    def _end(self, call: Call, result: Any) -> Any:
        with torch._C.DisableTorchFunction():
            self.after(call, result)
        return result


def backward_root(tensors: Any, gradient: Any = None, *_: Any, grad_tensors: Any = None, **__: Any) -> Tensor:
    """The one number whose gradient a call of either `backward` computes."""
    roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    given = grad_tensors if gradient is None else gradient
    weights = [given] if isinstance(given, Tensor) else list(given or [None] * len(roots))
    if len(roots) == 1 and weights[0] is None and roots[0].numel() == 1:
        return roots[0]
    if any(weight is None and root.numel() != 1 for root, weight in zip(roots, weights, strict=True)):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")  # as backward itself says
    terms = [(root if weight is None else root * weight).sum() for root, weight in zip(roots, weights, strict=True)]
    return sum(terms[1:], terms[0])
