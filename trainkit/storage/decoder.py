"""Joins the JSON and tensors of `encoder.py` into a tree again, without running any stored code."""

import copy
import dataclasses
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from enum import Enum, Flag
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.analysis.objects import attributes
from trainkit.data import set_generator_state
from trainkit.parallel.sharding import is_sharded
from trainkit.storage import classes, modules, tensor_kinds
from trainkit.storage.buffers import outline
from trainkit.storage.encoder import FACTORIES, SEQUENCES, TIMES, VALUES
from trainkit.storage.originals import Originals, marks_of

_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for a value, such as a function, that only pickle could have stored."""

    type_name: str


class Decoder:
    """Call it on a node, and on `live`, the value that today's program has in its place.

    What could not be stored comes from `live`, and modules and optimizers are loaded into it. `tensors` reads a tensor
    by its key, and `shared` is the encoder's. Without `shared` there is no program, and all of those are `Unsaved`.
    """

    def __init__(self, tensors: Any, shared: Mapping[str, Any] | None = None, device: Any = "cpu") -> None:
        self.tensors, self.shared, self.device = tensors, shared, torch.device(device)
        self.was_on_cpu = True  # whether the saved run was, so that it says nothing of what belongs on a device
        self.lost: dict[str, bool] = {}  # the paths of what did not come back, each with whether it held any state
        self.overridden: list[str] = []  # the paths of the settings that today's program has changed
        self.originals = Originals()  # of the object whose state is being decoded
        self._shared_ids = {id(value) for value in (shared or {}).values()}
        self._sharded = [value for value in (shared or {}).values() if is_sharded(value)]
        self.sharded_shapes: Collection[tuple[int, ...]] = ()
        self._classes: dict[tuple[str, str], Any] = {}
        self._same: dict[int, tuple[Any, Any, str]] = {}  # by number, a value with its first `live` and path

    def __call__(self, node: Any, live: Any = None, path: str = "") -> Any:
        if isinstance(node, list):
            return self._items(node, live, path)
        if not isinstance(node, dict):
            return node
        match kind := node.get("$"):
            case None | "dict" | "counter":
                return self._mapping(node, live, path)
            case "deque":
                return deque(self._items(node["items"], live, path), node["maxlen"])
            case _ if kind in SEQUENCES:
                return SEQUENCES[kind](self._items(node["items"], live, path))
            case _ if kind in ("tensor", "sharded") or kind in tensor_kinds.KINDS:
                return self._tensor(node, live)
            case "record":
                return self._record(node, live, path)
            case "object":
                return self._object(node, live, path)
            case "same":
                return self._once(node, live, path)
            case "view":
                return self._view(node, path)
            case "enum":
                return self._enum(node, live, path)
            case "generator":
                return self._generator(node, live)
            case "shared" if self.shared is not None and node["name"] in self.shared:
                return self.shared[node["name"]]
            case "module" | "stateful" | "wrapper" if self.shared is not None:
                return self._loaded_into(node, live, path)
            case "unsaved" | "shared" | "module" | "stateful" | "wrapper":
                return self._missing(node, live, path)
        return _value({name: self(item) for name, item in node.items()})

    def entries(self, node: dict[str, Any]) -> dict[Any, Any]:
        """The nodes in a mapping's node, by their keys."""
        return {self(key): item for key, item in node["items"]} if "$" in node else dict(node)

    def find_class(self, node: dict[str, Any], live: Any = None) -> Any:
        if classes.is_named(type(live), node):
            return type(live)
        if (key := (node["module"], node["name"])) not in self._classes:
            self._classes[key] = classes.find(node)
        return self._classes[key]

    def _missing(self, node: dict[str, Any], live: Any, path: str) -> Any:
        if self.shared is None:
            return Unsaved(node.get("type") or node["name"])
        if live is None or not classes.holds_no_state(live):
            self.lost[path] = not node.get("stateless", False)
        return live

    def _once(self, node: dict[str, Any], live: Any, path: str) -> Any:
        """A value that the state holds in several places."""
        if (number := node["number"]) in self._same:
            value, first_live, first_path = self._same[number]
            if first_live is not None or live is None or not _goes_into_live(node):
                return value
            self.lost[first_path] = True  # this place has the program's own object, which an optimizer may hold
        self._same[number] = self(node["value"], live, path), live, path
        return self._same[number][0]

    def _view(self, node: dict[str, Any], path: str) -> Any:
        base, shape, strides = self(node["base"], None, path), node["shape"], node["strides"]
        if not isinstance(base, Tensor):  # a weight of the model, where there is no program
            return base
        flat, dtype = base.detach().contiguous().view(-1), self(node.get("dtype")) or base.dtype
        if isinstance(dtype, torch.dtype):
            flat = flat[: flat.nbytes // dtype.itemsize * dtype.itemsize].view(dtype)
            return flat[node["offset"] :].as_strided(shape, strides)
        if (dtype := np.lib.format.descr_to_dtype(dtype)).hasobject:
            raise ValueError("an array of objects cannot be a view of bytes")
        size = dtype.itemsize
        return np.ndarray(shape, dtype, flat.numpy(), node["offset"] * size, [stride * size for stride in strides])

    def _items(self, nodes: list[Any], live: Any, path: str) -> list[Any]:
        others = list(live) if isinstance(live, list | tuple | deque) else []
        return [
            self(node, others[index] if index < len(others) else None, f"{path}[{index}]")
            for index, node in enumerate(nodes)
        ]

    def _mapping(self, node: dict[str, Any], live: Any, path: str) -> Any:
        factory = getattr(live, "default_factory", None) if isinstance(live, defaultdict) else None
        items = {}
        for key, item in self.entries(node).items():
            other = live.get(key) if isinstance(live, Mapping) else None
            if other is None and factory and isinstance(item, dict):
                other = factory()
            items[key] = self(item, other, f"{path}[{key!r}]")
        if node.get("$") != "dict":
            return Counter(items) if "$" in node else items
        name = node.get("name", type(live).__qualname__)  # format 1 names no class
        if name == "defaultdict":
            if node.get("factory") == "own" and factory is None:
                self.lost[f"{path}.default_factory"] = True
            return defaultdict(FACTORIES.get(node.get("factory", ""), factory), items)
        if name == "OrderedDict":
            ordered: Any = OrderedDict(items)
            if "versions" in node:
                ordered._metadata = self(node["versions"])
            return ordered
        return self._own_mapping(node, live, items, path) if "name" in node and self.shared is not None else items

    def _own_mapping(self, node: dict[str, Any], live: Any, items: dict[Any, Any], path: str) -> Any:
        """A new one, since the program's may be read-only, or be cleared to take the saved items."""
        kind = self.find_class(node, live)
        if kind is None or not classes.is_own_mapping(kind):
            original, kept = self.originals.find(node)
            return original if kept else items
        base: Any = next(base for base in (OrderedDict, defaultdict, dict, object) if issubclass(kind, base))
        mapping = base.__new__(kind)
        if base is defaultdict:
            mapping.default_factory = FACTORIES.get(node.get("factory", ""), getattr(live, "default_factory", None))
        for key, item in items.items() if base is not object else ():
            base.__setitem__(mapping, key, item)
        if node.get("fields") == "items":
            object.__setattr__(mapping, "__dict__", mapping)
        else:
            attributes(mapping).update(self._fields(node.get("fields", {}), attributes(live), path))
        return mapping

    def _fields(self, nodes: dict[str, Any], live: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self(item, live.get(name), f"{path}.{name}") for name, item in nodes.items()}

    def _tensor(self, node: dict[str, Any], live: Any) -> Tensor:
        if node["$"] in tensor_kinds.KINDS:
            tensor = tensor_kinds.join({name: self(item) for name, item in node.items()})
        elif self._is_to_be_sharded(node, live):
            tensor = self.tensors.spread(node["key"], self._sharded[0])
        elif node["$"] == "sharded":
            tensor = self.tensors(node["key"]).to(self.device)
        else:
            tensor = self.tensors(node["key"]).to(self.device if "device" in node else "cpu")
            if "strides" in node:
                tensor = tensor.new_empty_strided(tensor.shape, node["strides"]).copy_(tensor)
        if self.was_on_cpu and isinstance(live, Tensor) and live.device == self.device:
            tensor = tensor.to(self.device)
        if "parameter" not in node or self.shared is None:
            return tensor
        is_learned = isinstance(live, Tensor) and (isinstance(live, nn.Parameter) or live.requires_grad)
        if is_learned and id(live) not in self._shared_ids and outline(live) == outline(tensor):
            live.detach().copy_(tensor)  # in place, since an optimizer may hold it
            return live
        return (nn.Parameter(tensor, False) if node["parameter"] else tensor).requires_grad_(node["requires_grad"])

    def _is_to_be_sharded(self, node: dict[str, Any], live: Any) -> bool:
        """One that was saved whole is, if it takes a sharded one's place or has one of `sharded_shapes`."""
        if not self._sharded or node["$"] == "sharded":
            return bool(self._sharded)
        shape = tuple(self.tensors.shape(node["key"]))
        return shape in self.sharded_shapes or (is_sharded(live) and bool(shape))

    def _record(self, node: dict[str, Any], live: Any, path: str) -> Any:
        """A dataclass or a named tuple. No constructor is run."""
        kind, nodes = self.find_class(node, live), self.entries(node["fields"])
        if not _is_record(kind, list(nodes)):
            return self._missing(node, live, path)
        fields = self._fields(nodes, {name: getattr(live, name, None) for name in nodes if type(live) is kind}, path)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields.values())
        record = object.__new__(kind)
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record

    def _object(self, node: dict[str, Any], live: Any, path: str) -> Any:
        """A namespace or an instance of a user's class. The program's own is filled, since others may hold it."""
        original, kept = self.originals.find(node)
        live = live if original is None else original
        kind = self.find_class(node, live)
        is_own = kind is not None and self.shared is not None and classes.is_users_own(kind)
        if not is_own and kind not in classes.NAMESPACES.values():
            return self._missing(node, live, path)
        if type(live) is kind and (is_own or original is not None):
            target = self._to_fill(live, copy.copy)
        else:
            target = object.__new__(kind) if is_own else kind()
        fields = self._fields(node["fields"], attributes(live) if type(live) is kind else {}, path)
        for name, value in fields.items():
            if name not in kept:
                vars(target)[name] = value
            elif repr(value) != repr(vars(target)[name]):  # NaN is not equal to itself
                self.overridden.append(f"{path}.{name}")
        marks = marks_of(target) if node.get("data") else {}
        for name, checksum in node.get("data", ()):
            if name not in marks or marks[name].checksum != checksum:
                self.lost[f"{path}.{name}"] = True
        return target

    def _enum(self, node: dict[str, Any], live: Any, path: str) -> Any:
        kind = self.find_class(node, live)
        if kind is None or not issubclass(kind, Enum):
            return self._missing(node, live, path)
        if node["member"] in kind.__members__:
            return kind.__members__[node["member"]]
        value = self(node["value"])
        if issubclass(kind, Flag) and type(value) is int:  # a combination; the class's own `_missing_` must not run
            return Flag._missing_.__func__(kind, value)  # type: ignore[attr-defined]
        renamed = [member for member in kind if member.value == value]
        return renamed[0] if renamed else self._missing(node, live, path)

    def _generator(self, node: dict[str, Any], live: Any) -> Any:
        state = self(node["state"])
        generator = _new_generator(node["library"], state, self.device)
        if generator is None:
            return live
        generator = self._to_fill(live, copy.deepcopy) if isinstance(live, type(generator)) else generator
        set_generator_state(generator, state)
        return generator

    def _loaded_into(self, node: dict[str, Any], live: Any, path: str) -> Any:
        target = live if classes.is_named(type(live), node) else None
        if node["$"] == "module":
            if target is not None and id(target) in self._shared_ids:  # it was a copy of the model by then
                target = copy.deepcopy(target)
            target = modules.load_whole(self._to_fill(target, copy.deepcopy), node, self, path)
        elif target is not None and node["$"] == "stateful":
            target.load_state_dict(self(node["state"], target.state_dict(), path))
        elif target is not None:
            for name, item in node["fields"].items():
                getattr(target, name).detach().copy_(self(item, getattr(target, name)))
        if target is None:
            self.lost[path] = True
        return live if target is None else target

    def _to_fill(self, live: Any, copier: Callable[[Any], Any]) -> Any:
        return live


class CallbackDecoder(Decoder):
    """A callback may start with one object in two places, such as `best = last = Meter()`, and have saved two."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._filled: dict[int, Any] = {}

    def _to_fill(self, live: Any, copier: Callable[[Any], Any]) -> Any:
        live = copier(live) if id(live) in self._filled else live
        self._filled[id(live)] = live
        return live


def _goes_into_live(node: Any) -> bool:
    if isinstance(node, dict):
        is_held = node.get("$") in ("module", "stateful", "wrapper", "unsaved") or node.get("parameter") is True
        return is_held or _goes_into_live(list(node.values()))
    return isinstance(node, list) and any(map(_goes_into_live, node))


def _is_record(kind: Any, fields: list[str]) -> bool:
    if kind is None or hasattr(kind, "__del__"):
        return False
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None) == tuple(fields)
    return dataclasses.is_dataclass(kind) and {field.name for field in dataclasses.fields(kind)} == set(fields)


def _new_generator(library: str, state: Any, device: torch.device) -> Any:
    """None for a generator of a device that this run does not use."""
    if library == "python":
        return random.Random()
    if library.startswith("numpy"):
        bits = _BIT_GENERATORS[state["bit_generator"] if isinstance(state, dict) else state[0]]()
        return np.random.Generator(bits) if library == "numpy" else np.random.RandomState(bits)
    if library == "torch cpu":
        return torch.Generator()
    return torch.Generator(device) if library == f"torch {device.type}" else None


def _value(parts: dict[str, Any]) -> Any:
    makers: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in VALUES}
    match parts["$"]:
        case "numpy":
            dtype = np.lib.format.descr_to_dtype(parts["dtype"])
            array = np.ndarray(parts["shape"] or (), dtype, parts["bytes"].numpy()) if not dtype.hasobject else None
            if array is not None:
                return array[()] if parts["shape"] is None else array
        case "objects":
            return np.fromiter(parts["items"], object).reshape(parts["shape"])
        case "float":
            return float(parts["text"])
        case "bytes":
            return bytes.fromhex(parts["hex"])
        case "path":
            return Path(parts["text"])
        case "dtype" if isinstance(constant := vars(torch).get(parts["name"]), _CONSTANTS):
            return constant
        case "value":
            return makers[parts["name"]](*parts["arguments"])
        case "time":
            return TIMES[parts["name"]].fromisoformat(parts["text"])
    raise ValueError(f"unknown kind of value {parts['$']!r}")
