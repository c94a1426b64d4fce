"""Listening in on functions for which torch has no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

_ABSENT = object()
_taps: dict[tuple[Any, str], tuple[Any, Any, list[Callable[..., None]]]] = {}  # the function, its wrapper, listeners


@contextmanager
def tap(owner: Any, name: str, listener: Callable[..., None]) -> Iterator[None]:
    """Calls `listener(result, *args, **kwargs)` after each call of a module's or class's function that returns.

    Taps on one function share a wrapper, so they may end in any order.
    """
    if (owner, name) not in _taps:
        function, listeners = getattr(owner, name), list[Callable[..., None]]()

        @wraps(function)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not torch.compiler.is_compiling():
                for each in tuple(listeners):
                    each(result, *args, **kwargs)
            return result

        _taps[owner, name] = function, tapped, listeners
        setattr(owner, name, tapped)
    function, wrapper, listeners = _taps[owner, name]
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        if not listeners:
            del _taps[owner, name]
            if getattr(owner, name) is wrapper:  # or else someone has wrapped ours, which now does nothing
                setattr(owner, name, function)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives one object another attribute for a while."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before
