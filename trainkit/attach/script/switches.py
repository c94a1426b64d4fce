"""Lets preflight switch a model's mode where the script has taken the name `train` or `eval` for its own loop."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from trainkit.analysis.places import is_users


def restore_switches(model: nn.Module) -> None:
    """For good, since the script does not go on. Preflight would otherwise raise in that loop, or run it."""
    for module in model.modules():
        for name in ("train", "eval"):
            if _is_other_work(own := getattr(module, name)):
                vars(module)[name] = functools.partial(_either, getattr(nn.Module, name).__get__(module), own)


def _is_other_work(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return False
    arguments = code.co_varnames[: code.co_argcount]
    return "mode" not in arguments and {"super", "Module", "training"}.isdisjoint(code.co_names)


def _either(switch: Callable[..., Any], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return switch(*args) if not kwargs and all(type(each) is bool for each in args) else own(*args, **kwargs)
