"""Each kind of place in which Python keeps a value, behind one way to read and write it."""

import itertools
import operator
import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any

from torch import Tensor

from trainkit.data import generator_state, set_generator_state

MISSING = object()  # the value of a variable that is not assigned


class Holder(ABC):
    """Remembers what a place holds. Its state is a list, so that one value in it can be swapped for another."""

    def __init__(self) -> None:
        self.saved = self.read()

    @abstractmethod
    def read(self) -> list[Any]: ...

    @abstractmethod
    def write(self, state: list[Any]) -> None: ...

    def same(self, one: list[Any], other: list[Any]) -> bool:
        return len(one) == len(other) and all(map(operator.is_, one, other))

    def restore(self) -> bool:
        """Returns whether it had changed."""
        if changed := not self.same(self.read(), self.saved):
            self.write(self.saved)
        return changed

    def repeat(self, before: list[Any], after: list[Any]) -> None:
        """Makes a change again that was undone."""
        self.write(after)

    def adopt(self, before: list[Any], after: list[Any]) -> None:
        """Makes a change part of what `restore` brings back."""
        self.saved = after

    def swap(self, replacements: dict[int, Any]) -> None:
        """For good: a value whose id is in `replacements` gives way to the one there."""
        if not replacements.keys().isdisjoint(map(id, self.saved)):
            self.saved = [replacements.get(id(value), value) for value in self.saved]
            self.write(self.saved)


class Items(Holder):
    """A list, a set or a deque."""

    def __init__(self, container: list[Any] | set[Any] | deque[Any]) -> None:
        self._container = container
        super().__init__()

    def read(self) -> list[Any]:
        return list(self._container)

    def write(self, state: list[Any]) -> None:
        container = self._container
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(state)


class Entries(Holder):
    """A dict. Its keys and values take turns."""

    def __init__(self, container: dict[Any, Any]) -> None:
        self._container = container
        super().__init__()

    def read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._container.items()))

    def write(self, state: list[Any]) -> None:
        self._container.clear()
        for key, value in _pairs(state).items():
            self._container[key] = value

    def repeat(self, before: list[Any], after: list[Any]) -> None:
        _change(self._container, before, after)

    def adopt(self, before: list[Any], after: list[Any]) -> None:
        _change(saved := _pairs(self.saved), before, after)
        self.saved = list(itertools.chain.from_iterable(saved.items()))


class Variable(Holder):
    """One name for a value, such as a global, a slot or a closure's cell."""

    def __init__(self, get: Callable[[], Any], assign: Callable[[Any], Any], delete: Callable[[], Any]) -> None:
        self._get, self._assign, self._delete = get, assign, delete
        super().__init__()

    def read(self) -> list[Any]:
        try:
            return [self._get()]
        except (AttributeError, KeyError, ValueError):
            return [MISSING]

    def write(self, state: list[Any]) -> None:
        self._delete() if state[0] is MISSING else self._assign(state[0])


def cell(value: CellType) -> Variable:
    return Variable(*(partial(access, value, "cell_contents") for access in (getattr, setattr, delattr)))


def slot(owner: Any, member: Any) -> Variable:
    return Variable(*(partial(access, owner) for access in (member.__get__, member.__set__, member.__delete__)))


def class_of(owner: Any) -> Variable:
    return Variable(*(partial(access, owner, "__class__") for access in (getattr, setattr, delattr)))


def entry(namespace: dict[str, Any], name: str) -> Variable:
    accesses = operator.getitem, operator.setitem, operator.delitem
    return Variable(*(partial(access, namespace, name) for access in accesses))


class Defaults(Holder):
    """A function's default arguments."""

    def __init__(self, function: Any) -> None:
        self._function = function
        super().__init__()

    def read(self) -> list[Any]:
        return list(self._function.__defaults__ or ())

    def write(self, state: list[Any]) -> None:
        self._function.__defaults__ = tuple(state)


class ClassAttributes(Holder):
    def __init__(self, kind: type, data: Callable[[type], dict[str, Any]]) -> None:
        self._kind, self._data = kind, data
        super().__init__()

    def read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._data(self._kind).items()))

    def write(self, state: list[Any]) -> None:
        now, wanted = self._data(self._kind), _pairs(state)
        for name in now.keys() - wanted.keys():
            delattr(self._kind, name)
        for name, value in wanted.items():
            if now.get(name, MISSING) is not value:
                setattr(self._kind, name, value)


class Hooks(Holder):
    """A tensor's hooks of one kind. torch makes their dict with the first one, and autograd then keeps that dict."""

    def __init__(self, tensor: Tensor, kind: str) -> None:
        self._tensor, self._kind = tensor, kind
        super().__init__()

    def read(self) -> list[Any]:
        hooks = getattr(self._tensor, self._kind)
        return list(itertools.chain.from_iterable(hooks.items())) if hooks else []

    def write(self, state: list[Any]) -> None:
        if (hooks := getattr(self._tensor, self._kind)) is not None:
            hooks.clear()
            hooks.update(_pairs(state))


class RandomState(Holder):
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        super().__init__()

    def read(self) -> list[Any]:
        return [generator_state(self._generator)]

    def write(self, state: list[Any]) -> None:
        set_generator_state(self._generator, state[0])

    def same(self, one: list[Any], other: list[Any]) -> bool:
        return one[0].equal(other[0]) if isinstance(one[0], Tensor) else pickle.dumps(one) == pickle.dumps(other)

    def repeat(self, before: list[Any], after: list[Any]) -> None:
        if self.same(self.read(), before):  # from another state, as in an experiment, `after` means nothing
            self.write(after)


def _change(entries: dict[Any, Any], before: list[Any], after: list[Any]) -> None:
    """Changes only the keys in which `before` and `after` differ."""
    old, new = _pairs(before), _pairs(after)
    for key in old.keys() - new.keys():
        entries.pop(key, None)
    for key, value in new.items():
        if old.get(key, MISSING) is not value:
            entries[key] = value


def _pairs(state: list[Any]) -> dict[Any, Any]:
    return dict(zip(state[::2], state[1::2], strict=True))
