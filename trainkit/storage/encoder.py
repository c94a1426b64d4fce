"""Splits a tree of Python values into JSON and plain tensors. `decoder.py` joins them again."""

import array
import dataclasses
import datetime
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trainkit.analysis.objects import attributes
from trainkit.data import generator_state, named_parts
from trainkit.data.generators import is_seedable
from trainkit.parallel import sharding
from trainkit.parallel.sharding import is_sharded
from trainkit.storage import classes, modules, tensor_kinds
from trainkit.storage.originals import Originals

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, deque, Counter)}
# The classes whose instances are made again by calling them, each with what gives the arguments.
VALUES: dict[type, Callable[[Any], Any]] = {
    complex: lambda value: [value.real, value.imag],
    range: lambda value: [value.start, value.stop, value.step],
    slice: lambda value: [value.start, value.stop, value.step],
    bytearray: lambda value: [bytes(value)],
    array.array: lambda value: [value.typecode, value.tobytes()],
    Decimal: lambda value: [str(value)],
    Fraction: lambda value: [str(value)],
    datetime.timedelta: lambda value: [value.days, value.seconds, value.microseconds],
    torch.device: lambda value: [str(value)],
}
TIMES: dict[str, Any] = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}


@dataclasses.dataclass
class Encoded:
    """A tree that has been split already. It can be a part of a larger one, and be sent to another rank."""

    node: Any
    tensors: Mapping[str, Tensor]
    unsaved: dict[str, Any] = dataclasses.field(default_factory=dict)
    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, value: Any, path: str, shared: Mapping[str, Any], originals: Originals) -> "Encoded":
        encoder = Encoder(shared)
        encoder.originals = originals
        node = encoder(value, path)
        return cls(node, {str(key): t for key, t in enumerate(encoder.tensors)}, encoder.unsaved, encoder.stateful)


class Encoder:
    """Call it on a tree. Anything but plain JSON becomes an object whose "$" key names its kind.

    `shared` has, by name, the objects that are saved elsewhere, so that only their names are stored here.
    """

    def __init__(self, shared: Mapping[str, Any] | None = None) -> None:
        self.tensors: list[Tensor] = []
        self.unsaved: dict[str, Any] = {}  # by path, what only pickle could have stored
        self.stateful: dict[str, Any] = {}  # by path, what can be loaded only into an object like it
        self.originals = Originals()  # of the object whose state is being encoded
        self._shared = {id(value): name for name, value in (shared or {}).items()}
        self._numbers: dict[Any, int] = {}
        self._open: set[int] = set()  # the containers around the current value

    def __call__(self, value: Any, path: str = "") -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) in self._shared:
            return {"$": "shared", "name": self._shared[id(value)]}
        if id(value) in self._open:  # it holds itself
            return self._unsaved(value, path)
        self._open.add(id(value))
        try:
            return self._value(value, path)
        finally:
            self._open.discard(id(value))

    def _value(self, value: Any, path: str) -> Any:
        kind = type(value)
        if isinstance(value, Encoded):
            self.unsaved |= value.unsaved
            self.stateful |= value.stateful
            return with_keys(value.node, lambda key, _: self._key(value.tensors[key]))
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if isinstance(value, Enum):
            return {"$": "enum", **classes.name_of(kind), "member": value.name, "value": self(value.value, path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$": "float", "text": repr(value)}
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return {"$": "bytes", "hex": value.hex()}
        if isinstance(value, PurePath):
            return {"$": "path", "text": str(value)}
        if isinstance(value, torch.dtype | torch.layout | torch.qscheme | torch.memory_format):
            return {"$": "dtype", "name": str(value).removeprefix("torch.")}
        if kind in VALUES:
            return {"$": "value", "name": kind.__name__, "arguments": self(VALUES[kind](value), path)}
        if kind in TIMES.values():
            return {"$": "time", "name": kind.__name__, "text": value.isoformat()}
        if kind.__module__ == "trainkit.callbacks":  # the Run, which a callback may keep
            return self._unsaved(value, path)
        if is_seedable(value):
            return {"$": "generator", "library": _library(value), "state": self(generator_state(value), path)}
        if isinstance(value, nn.Module) or (_has_state(value) and named_parts(value) is None):
            return self._object(value, path)
        return self._container(value, path)

    def _container(self, value: Any, path: str) -> Any:
        kind: Any = type(value)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        parts = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else named_parts(value)
        if parts is not None:
            return {"$": "record", **classes.name_of(kind), "fields": self._fields(parts, path)}
        if isinstance(value, list):
            return self._items(value, path)
        if isinstance(value, deque):
            return {"$": "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        for name, sequence in SEQUENCES.items():
            if kind is sequence:
                return {"$": name, "items": self._items(value, path)}
        if kind in classes.NAMESPACES.values() or classes.is_users_own(kind):
            notes = self.originals.describe(value)
            data = dict(notes.get("data", ()))
            fields = {name: field for name, field in vars(value).items() if name not in data}
            return {"$": "object", **classes.name_of(kind), "fields": self._fields(fields, path), **notes}
        return self._unsaved(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self(item, f"{path}[{index}]") for index, item in enumerate(values)]

    def _fields(self, fields: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self(item, f"{path}.{name}") for name, item in fields.items()}

    def _mapping(self, value: Mapping[Any, Any], path: str) -> dict[str, Any]:
        kind = type(value)
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self(item, f"{path}[{key!r}]") for key, item in value.items()}
        items = [
            [self(key, path), self(item, f"{path}[{key if isinstance(key, str | int) else number!r}]")]
            for number, (key, item) in enumerate(value.items())
        ]
        node: dict[str, Any] = {"$": "counter" if kind is Counter else "dict", "items": items}
        if kind not in (dict, Counter):
            node |= classes.name_of(kind)
        if not classes.is_own_mapping(kind):
            node |= self.originals.describe(value)
        elif fields := attributes(value):
            node["fields"] = "items" if fields is value else self._fields(fields, path)
        if isinstance(value, defaultdict) and (factory := value.default_factory) is not None:
            node["factory"] = factory.__name__ if factory in FACTORIES.values() else "own"
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):  # of a module's state_dict
            node["versions"] = self(dict(value._metadata), path)
        return node

    def _object(self, value: Any, path: str) -> dict[str, Any]:
        self.stateful[path] = value
        node = {"$": "stateful", **classes.name_of(type(value)), "state": self(value.state_dict(), path)}
        if isinstance(value, nn.Module):
            node |= {"$": "module"} | self._fields(modules.beside_state_dict(value), path)
        return node

    def _numpy(self, value: Any, path: str) -> dict[str, Any]:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        if value.dtype.hasobject:
            return {"$": "objects", "shape": shape, "items": self._items(value.reshape(-1).tolist(), path)}
        flat = np.require(np.asarray(value).reshape(-1), requirements=["C", "W"])
        raw = torch.from_numpy(flat.view(np.uint8)) if flat.nbytes else torch.empty(0, dtype=torch.uint8)
        dtype = self(np.lib.format.dtype_to_descr(value.dtype))
        return {"$": "numpy", "dtype": dtype, "shape": shape, "bytes": self(raw)}

    def _tensor(self, value: Tensor, path: str) -> dict[str, Any]:
        if is_lazy(value) or value.is_meta:
            return self._unsaved(value, path)
        if is_sharded(value) and sharding.is_alike_everywhere(value):
            value = sharding.local(value)
        if is_sharded(value):  # sharded.py takes it out before a file is written
            if not sharding.is_by_rows(value):  # such as a transposed weight, or a sum that has yet to be added up
                return self._unsaved(value, path)
            place = {} if value.is_cpu else {"device": value.device.type}
            return {"$": "tensor", "key": self._key(value.detach())} | place | _learned(value)
        if not value.is_nested and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            if not is_traceable_wrapper_subclass(value):
                return self._unsaved(value, path)
            inner = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
            return {"$": "wrapper", **classes.name_of(type(value)), "fields": self._fields(inner, path)}
        tensor = value.detach()
        if (parts := tensor_kinds.split(tensor)) is not None:
            node = self._fields(parts, path)
        else:
            node = {"$": "tensor", "key": self._key(tensor.as_subclass(Tensor))}
            if not tensor.is_contiguous():  # the layout decides which kernels run, and so the rounding
                node["strides"] = list(torch.empty_like(tensor, device="meta").stride())
            if not tensor.is_cpu:
                node["device"] = tensor.device.type
        return node | _learned(value)

    def _key(self, tensor: Tensor) -> str:
        memory = sharding.identity(tensor) if is_sharded(tensor) else tensor.data_ptr()
        identity = (tensor.device, memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg())
        if identity not in self._numbers:  # tied weights are stored once
            self._numbers[identity] = len(self.tensors)
            self.tensors.append(tensor)
        return str(self._numbers[identity])

    def _unsaved(self, value: Any, path: str) -> dict[str, Any]:
        self.unsaved[path] = value
        return {"$": "unsaved", "type": type(value).__qualname__, "stateless": classes.holds_no_state(value)}


def _learned(tensor: Tensor) -> dict[str, bool]:
    if isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
        return {"parameter": isinstance(tensor, nn.Parameter), "requires_grad": tensor.requires_grad}
    return {}


def _has_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def with_keys(node: Any, new_key: Callable[[str, str], str], path: str = "") -> Any:
    """A copy in which each tensor has the key that `new_key` gives for its old key and its dotted path."""
    if isinstance(node, list):
        return [with_keys(item, new_key, f"{path}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if node.get("$") == "tensor":
        return node | {"key": new_key(node["key"], path)}
    return {name: with_keys(item, new_key, f"{path}.{name}") for name, item in node.items()}


def _library(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, random.Random):
        return "python"
    return "numpy" if isinstance(generator, np.random.Generator) else "numpy legacy"
