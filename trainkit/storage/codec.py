"""Splits a tree of Python values into JSON and tensors, and joins it again without running any code."""

import dataclasses
import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainkit.data import named_parts

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for a value, such as a function, that only pickle could have stored."""

    type_name: str


class Encoder:
    """Call it on a tree. Anything but plain JSON becomes an object whose "$" key names its kind."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._numbers: dict[Any, int] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            raw = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8))
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"$": "numpy", "dtype": value.dtype.str, "shape": shape, "bytes": self._tensor(raw)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$": "float", "text": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and not is_lazy(value) and not value.is_quantized and not value.is_nested:
            return self._tensor(value.detach())
        if isinstance(value, bytes):
            return {"$": "bytes", "hex": value.hex()}
        if isinstance(value, PurePath):
            return {"$": "path", "text": str(value)}
        if isinstance(value, torch.dtype):
            return {"$": "dtype", "name": str(value).removeprefix("torch.")}
        return self._container(value)

    def _container(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Mapping):
            if kind is dict and all(type(key) is str and key != "$" for key in value):
                return {key: self(item) for key, item in value.items()}
            items = [[self(key), self(item)] for key, item in value.items()]
            return {"$": "counter" if kind is Counter else "dict", "items": items}
        parts = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else named_parts(value)
        if parts is not None:
            return {"$": "record", "module": kind.__module__, "name": kind.__qualname__, "fields": self(dict(parts))}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, deque):
            return {"$": "deque", "items": self(list(value)), "maxlen": value.maxlen}
        for name, sequence in _SEQUENCES.items():
            if kind is sequence:
                return {"$": name, "items": self(list(value))}
        return {"$": "unsaved", "type": kind.__qualname__}

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided:
            coo = tensor.to_sparse_coo().coalesce()
            return {"$": "sparse", "indices": self(coo.indices()), "values": self(coo.values()), "shape": [*coo.shape]}
        if tensor.is_complex():
            return {"$": "complex", "parts": self(torch.view_as_real(tensor.resolve_conj()))}
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in self._numbers:  # tied weights are stored once
            self._numbers[identity] = len(self.tensors)
            self.tensors.append(tensor.as_subclass(Tensor))
        node: dict[str, Any] = {"$": "tensor", "key": str(self._numbers[identity])}
        if not tensor.is_contiguous():  # the layout decides which kernels run, and so the rounding
            node["strides"] = list(torch.empty_like(tensor, device="meta").stride())
        return node


def decode(node: Any, tensor: Callable[[str], Tensor]) -> Any:
    """The tree again. `tensor` gives a stored tensor by its key."""
    if isinstance(node, list):
        return [decode(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    parts = {key: decode(item, tensor) for key, item in node.items()}
    match parts.get("$"):
        case None:
            return parts
        case "tensor" if "strides" in parts:
            stored = tensor(parts["key"])
            return stored.new_empty_strided(stored.shape, parts["strides"]).copy_(stored)
        case "tensor":
            return tensor(parts["key"]).clone()  # not a view of the file, which may be pruned
        case "sparse":
            return torch.sparse_coo_tensor(parts["indices"], parts["values"], parts["shape"], check_invariants=True)
        case "complex":
            return torch.view_as_complex(parts["parts"])
        case "numpy":
            array = np.frombuffer(parts["bytes"].numpy(), np.dtype(parts["dtype"]))
            return array[0] if parts["shape"] is None else array.reshape(parts["shape"])
        case "float":
            return float(parts["text"])
        case "bytes":
            return bytes.fromhex(parts["hex"])
        case "path":
            return Path(parts["text"])
        case "dtype" if isinstance(dtype := vars(torch).get(parts["name"]), torch.dtype):
            return dtype
        case "dict":
            return dict(parts["items"])
        case "counter":
            return Counter(dict(parts["items"]))
        case "deque":
            return deque(parts["items"], parts["maxlen"])
        case "record":
            return _record(parts["module"], parts["name"], parts["fields"])
        case "unsaved":
            return Unsaved(parts["type"])
        case kind if kind in _SEQUENCES:
            return _SEQUENCES[kind](parts["items"])
    raise ValueError(f"unknown kind of value {parts['$']!r}")


def fill_unsaved(saved: Any, live: Any) -> Any:
    """`saved`, with the value from `live` wherever one could not be stored."""
    if isinstance(saved, Unsaved):
        return live
    if type(saved) is dict and isinstance(live, Mapping):
        return {key: fill_unsaved(item, live.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        return type(saved)(map(fill_unsaved, saved, live))
    return saved


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    """A dataclass or named tuple. Its class must be loaded already, and its constructor is not run."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(fields):
        return tuple.__new__(kind, fields.values())
    is_dataclass = isinstance(kind, type) and dataclasses.is_dataclass(kind) and not hasattr(kind, "__del__")
    if not is_dataclass or {f.name for f in dataclasses.fields(kind)} != set(fields):
        return Unsaved(name)
    record = object.__new__(kind)
    for key, value in fields.items():
        object.__setattr__(record, key, value)
    return record
