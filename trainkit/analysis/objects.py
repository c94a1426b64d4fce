"""Finds the state that a user's program keeps in ordinary Python objects."""

import functools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.analysis.places import is_installed
from trainkit.data import GENERATORS, is_seedable
from trainkit.parallel.sharding import is_borrowed

MAX_DEPTH = 8  # below the nearest nn.Module
MAX_ITEMS = 256  # a longer container is data, not state
_NEAREST = 2000
IMMUTABLE = (str, bytes, int, float, complex, type(None), type, ModuleType, np.generic, range)
_STANDARD = sysconfig.get_path("stdlib")
# Handles to the outside world (files, locks, loggers, writers, our own trainer) cannot be rewound.
_PLAIN_MODULES = {"types", "argparse", "collections", "functools", "random", "builtins"}
_OPAQUE_MODULES = (sys.stdlib_module_names - _PLAIN_MODULES) | {
    "rich",
    "tensorboard",
    "tqdm",
    "wandb",
    "mlflow",
    "_pytest",
}


def reachable(roots: Mapping[str, Any], most: int = sys.maxsize) -> Iterator[tuple[str, Any]]:
    """Each object that the roots hold, nearest first, with its path: attributes, items, closures and globals."""
    seen: dict[int, Any] = {}  # holding the objects keeps their ids unique
    queue = deque((name, root, 0) for name, root in roots.items())
    while queue and len(seen) < most:
        path, value, depth = queue.popleft()
        if isinstance(value, IMMUTABLE) or id(value) in seen or is_opaque(value):
            continue
        seen[id(value)] = value
        yield path, value
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        if depth <= MAX_DEPTH and len(queue) < most:
            held = children(path, value)
            queue.extend((name, child, depth) for name, child in held if not isinstance(child, IMMUTABLE))


def nearest(root: Any) -> Iterator[tuple[str, Any]]:
    """The first of those that are reachable, for a search whose time must not grow with the data that `root` holds."""
    return reachable({"": root}, _NEAREST)


def own_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The generators that reseeding the global ones does not reach."""
    shared = (torch.default_generator, random._inst, np.random.mtrand._rand)
    return {
        path: value
        for path, value in reachable(roots)
        if is_seedable(value) and not any(value is generator for generator in shared)
    }


def global_names(function: FunctionType) -> list[str]:
    """The globals that a function of the user's own refers to."""
    if (file := function.__code__.co_filename).startswith(_STANDARD) or is_installed(file):
        return []
    return [name for name in names_in(function.__code__) if name in function.__globals__]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def is_opaque(value: Any) -> bool:
    module = str(type(value).__module__)
    ours = module.startswith("trainkit.") and not module.startswith("trainkit.recipes") and not is_borrowed(value)
    return ours or module.partition(".")[0] in _OPAQUE_MODULES or module.startswith("torch.utils.tensorboard")


def children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Tensor, np.ndarray, *GENERATORS)):
        return
    if isinstance(value, nn.Module):  # under their usual names, and however many there are
        for registry in (value._modules, value._parameters, value._buffers):
            yield from ((f"{path}.{name}", child) for name, child in registry.items())
    if isinstance(value, dict) and len(value) <= MAX_ITEMS:
        for number, (key, item) in enumerate(value.items()):  # an optimizer's keys are whole tensors
            yield f"{path}[{key if isinstance(key, IMMUTABLE) else number!r}]", item
    elif isinstance(value, list | tuple | deque) and len(value) <= MAX_ITEMS:
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
        return
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords))
    elif isinstance(value, FunctionType):
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, value.__globals__[name]) for name in global_names(value))
    elif isinstance(value, CellType):
        with suppress(ValueError):  # not assigned yet
            yield path, value.cell_contents
    yield from ((f"{path}.{name}", child) for name, child in attributes(value).items())
    for method in ("forward", "__call__", "__getitem__", "__iter__"):  # they may use a global generator
        if isinstance(function := getattr(type(value), method, None), FunctionType):
            yield f"{path}.{method}", function


def attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}
