"""The walk that a snapshot makes. It goes further than `objects.reachable`: into slots, classes and long containers."""

import io
import itertools
import queue
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.analysis import objects
from trainkit.analysis.places import is_users
from trainkit.analysis.tapes import is_sealed_iterator

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MOST_IN_BULK = 50_000  # objects inside long containers; the walk must stay quick on a dataset that is a list
_OUTSIDE = (io.IOBase, queue.Queue, queue.SimpleQueue)


class Holding(NamedTuple):
    path: str
    value: Any
    bulk: str = ""  # the path of the long container that it lies in, if any


def holdings(roots: Mapping[str, Any]) -> list[Holding]:
    """All that the roots hold. What lies in long containers comes last."""
    walk = _Walk()
    walk.add(iter(roots.items()))
    while walk.long and walk.room > 0:
        path, container = walk.long.popleft()
        items = container.items() if isinstance(container, dict) else enumerate(container)
        walk.add(((f"{path}[{_label(key)}]", item) for key, item in itertools.islice(items, walk.room)), bulk=path)
    return walk.found


def is_outside(value: Any) -> bool:
    """Whether it is a source of input that nothing can rewind, such as a file or a database's cursor."""
    advance = getattr(type(value), "__next__", None)
    is_foreign = advance is not None and not isinstance(advance, FunctionType) and not is_sealed_iterator(value)
    return is_foreign or isinstance(value, _OUTSIDE)


def slots_of(kind: type) -> tuple[MemberDescriptorType, ...]:
    declared = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(member for members in declared for member in members if isinstance(member, MemberDescriptorType))


def class_data(kind: type) -> dict[str, Any]:
    """A class's own attributes, less its methods and Python's bookkeeping."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }


def namespaces(function: FunctionType) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The globals that a function uses, each as a path, a namespace and a name. `state.bank` is one too."""
    for name in dict.fromkeys(objects.global_names(function)):
        yield name, function.__globals__, name
        if isinstance(module := function.__globals__[name], ModuleType) and _is_users(module):
            used = vars(module).keys() & set(objects.names_in(function.__code__))
            yield from ((f"{name}.{inner}", vars(module), inner) for inner in sorted(used))


class _Walk:
    def __init__(self) -> None:
        self.found: list[Holding] = []
        self.long: deque[tuple[str, Any]] = deque()
        self.room = _MOST_IN_BULK
        self._seen: set[int] = set()
        self._names: set[str] = set()  # all that the user's functions have referred to so far
        self._methods: dict[str, list[tuple[str, Any]]] = {}  # by name, those that none has referred to yet

    def add(self, named: Iterator[tuple[str, Any]], bulk: str = "") -> None:
        # In bulk, one item after the other, so that those that there is room for are whole.
        for group in ([pair] for pair in named) if bulk else [list(named)]:
            pending = deque((path, value, 0) for path, value in group)
            while pending and self.room > 0:
                path, value, depth = pending.popleft()
                if not self._is_new(value):
                    continue
                self._seen.add(id(value))
                self.found.append(Holding(path, value, bulk))
                self.room -= bool(bulk)
                depth = 0 if isinstance(value, nn.Module) else depth + 1
                if depth <= objects.MAX_DEPTH and not isinstance(value, np.ndarray):
                    pending.extend((name, child, depth) for name, child in self._children(path, value))

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        if isinstance(value, type):
            return _is_users_class(value)
        if isinstance(value, objects.IMMUTABLE):
            return False
        return not objects.is_opaque(value) or is_outside(value) or is_sealed_iterator(value)

    def _children(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, type):
            yield from self._of_class(value)
            return
        if isinstance(value, Tensor):
            yield from ((f"{path}.{name}", child) for name, child in objects.attributes(value).items())
            yield from ((f"{path}'s hook", hook) for hook in _hooks_of(value))
            return
        if is_outside(value) or is_sealed_iterator(value):
            return
        yield from objects.children(path, value)
        yield path, type(value)
        if isinstance(value, dict | list | tuple | deque) and len(value) > objects.MAX_ITEMS:
            # A million pairs of a file's name and a label are not worth the walk.
            items = value.values() if isinstance(value, dict) else value
            if not all(map(_is_constant, itertools.islice(items, 0, None, len(value) // 16))):
                self.long.append((path, value))
        for slot in slots_of(type(value)):
            try:
                yield f"{path}.{slot.__name__}", slot.__get__(value)
            except AttributeError:  # not assigned yet
                continue
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
            yield from ((name, namespace[key]) for name, namespace, key in namespaces(value))
            yield from ((f"{path}'s default", default) for default in value.__defaults__ or ())
            yield f"{path}'s defaults", value.__kwdefaults__
            for name in objects.names_in(value.__code__):
                self._names.add(name)
                yield from self._methods.pop(name, ())

    def _of_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        """Only methods that may be called are followed. Another may lead to a stream's state, which must stay."""
        yield from ((base.__name__, base) for base in kind.__bases__)
        yield from ((f"{kind.__name__}.{name}", value) for name, value in class_data(kind).items())
        libraries = [base for base in kind.__mro__ if not _is_users_class(base)]
        for name, member in vars(kind).items():
            function = member.fget if isinstance(member, property) else member
            function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
            if not isinstance(function, FunctionType) or name == "__init__":
                continue
            entry = f"{kind.__name__}.{name}", function
            if name in self._names or name.startswith("__") or any(name in vars(base) for base in libraries):
                yield entry
            else:
                self._methods.setdefault(name, []).append(entry)


def _hooks_of(tensor: Tensor) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return [hook for kind in TENSOR_HOOKS for hook in (getattr(tensor, kind) or {}).values()]


def _is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return is_users(file) if isinstance(file, str) else module.__name__ == "__main__"


@lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    module = sys.modules.get(name)  # a recipe that was loaded from its file may not be there
    return _is_users(module) if module else name.partition(".")[0] not in sys.modules


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, objects.IMMUTABLE) or objects.is_opaque(value)


def _label(key: Any) -> str:
    return repr(key) if isinstance(key, objects.IMMUTABLE) else "..."
