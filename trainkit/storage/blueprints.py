"""Makes a module that a callback made during the run, such as a copy of the best model, for its state to go into.

A part that is like one of the program's is copied from it. Any other is put together from its plain attributes,
with no constructor run. One that holds a function or a hook of its own cannot be made.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainkit.storage import classes
from trainkit.storage.buffers import foreign_types, inert

if TYPE_CHECKING:
    from trainkit.storage.decoder import Decoder

_BASE = vars(nn.Module())
_HOOKS = [name for name in _BASE if name.endswith("hooks")]


def of(module: nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(module).items() if name not in _BASE}
    parameters = module._parameters.items()
    is_plain = all(map(_is_plain, attributes.values())) and not any(vars(module).get(name) for name in _HOOKS)
    is_plain = is_plain and not any(p is not None and is_lazy(p) for _, p in parameters)
    blueprint: dict[str, Any] = {**classes.name_of(type(module)), "likeness": _likeness(module)}
    if is_plain and not _ties_children(module):
        blueprint["attributes"] = attributes
        blueprint["parameters"] = {name: None if p is None else [p.shape, p.dtype] for name, p in parameters}
        blueprint["children"] = {name: None if child is None else of(child) for name, child in module._modules.items()}
    return blueprint


def can_build(module: nn.Module, shared: Mapping[str, Any]) -> bool:
    def is_enough(blueprint: dict[str, Any] | None) -> bool:
        if blueprint is None or _original(blueprint, shared) is not None:
            return True
        return "children" in blueprint and all(map(is_enough, blueprint["children"].values()))

    return is_enough(of(module))


def build(node: dict[str, Any], decoder: Decoder) -> nn.Module | None:
    """Its parameters' values and its buffers are for the caller to load."""
    if (original := _original(node, decoder.shared or {})) is not None:
        return copy.deepcopy(original)
    kind = decoder.find_class(node)
    if "children" not in node or kind is None or not issubclass(kind, nn.Module) or hasattr(kind, "__del__"):
        return None
    module = object.__new__(kind)
    nn.Module.__init__(module)
    attributes = inert(decoder(node["attributes"]))
    vars(module).update({name: value for name, value in attributes.items() if name not in _BASE})
    for name, entry in decoder(node["parameters"]).items():
        empty = entry and torch.empty(entry[0], dtype=entry[1], device=decoder.device)
        module._parameters[name] = None if entry is None else nn.Parameter(empty, requires_grad=False)
    for name, child in node["children"].items():
        module._modules[name] = None if child is None else build(child, decoder)
        if child is not None and module._modules[name] is None:
            return None
    return module


def _original(blueprint: Mapping[str, Any], shared: Mapping[str, Any]) -> nn.Module | None:
    alike = (
        part for part in shared.values() if isinstance(part, nn.Module) and classes.is_named(type(part), blueprint)
    )
    return next((part for part in alike if _likeness(part) == blueprint["likeness"]), None)


def _likeness(module: nn.Module) -> int:
    """A checksum of its layers, their settings and its parameters' outlines."""
    outlines = [(name, p.dtype, None if is_lazy(p) else p.shape) for name, p in module.named_parameters()]
    layers = [(name, type(part).__qualname__, _settings(part)) for name, part in module.named_modules()]
    return zlib.crc32(repr((outlines, layers)).encode())


def _settings(module: nn.Module) -> list[Any]:
    """Those that torch's layers declare as constant, such as a stride, and the names of the functions that it holds."""
    constants = [getattr(module, name, None) for name in getattr(module, "__constants__", ())]
    functions = [getattr(value, "__qualname__", "") for value in vars(module).values() if callable(value)]
    return [*filter(_is_plain, constants), *functions]


def _is_plain(value: Any) -> bool:
    return next(foreign_types(value), None) is None


def _ties_children(module: nn.Module) -> bool:
    """Whether two of its parts share a parameter, which they would not if each were made by itself."""
    own = [parameter for parameter in module._parameters.values() if parameter is not None]
    held = [*own, *(p for child in module._modules.values() if child is not None for p in child.parameters())]
    return len(set(held)) < len(held)
