"""Names a value's class, and finds it again among those that the program has loaded. Nothing is ever imported."""

import argparse
import functools
import logging
import re
import sys
import sysconfig
from collections import UserDict
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

NAMESPACES: dict[str, Any] = {"SimpleNamespace": SimpleNamespace, "Namespace": argparse.Namespace}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_STATELESS = (ModuleType, logging.Logger, re.Pattern, Dataset, DataLoader)
_HEAP_TYPE = 1 << 9  # the flag of a class that was not compiled into its library


def name_of(kind: type) -> dict[str, str]:
    return {"module": kind.__module__, "name": kind.__qualname__}


def is_named(kind: type, node: Mapping[str, Any]) -> bool:
    """The module is left out, since a script's classes move when it is imported instead of run."""
    return kind.__qualname__ == node.get("name")


def find(node: dict[str, Any]) -> Any:
    """None if there is no such class."""
    kind: Any = sys.modules.get(node["module"])
    for part in node["name"].split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if isinstance(kind, type):
        return kind
    # It was defined in a function, or by a call. If that ran more than once, take the latest.
    found, waiting, seen = None, [object], set()
    for base in waiting:
        for kind in type.__subclasses__(base):
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                if is_named(kind, node) and kind.__module__ == node["module"]:
                    found = kind
    return found


def holds_no_state(value: Any) -> bool:
    """Whether it is code, data or a handle, which every run of the program has alike."""
    if isinstance(value, Tensor):
        return is_lazy(value) or value.is_meta
    return callable(value) or isinstance(value, _STATELESS) or type(value).__module__.startswith("trainkit.")


@functools.cache
def is_users_own(kind: type) -> bool:
    """Whether its attributes are all that there is to an instance. A library's class may hide a file or a thread."""
    if issubclass(kind, Dataset) or hasattr(kind, "__del__") or kind.__module__.startswith("trainkit."):
        return False
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "collections.abc", "typing")]
    return bool(bases) and not any(_is_from_library(base) or vars(base).get("__slots__") for base in bases)


def is_own_mapping(kind: type) -> bool:
    """Whether its items and attributes are all that there is to an instance. A `Shelf` is a file."""
    if kind.__module__ in ("builtins", "collections"):
        return kind is UserDict
    in_memory = issubclass(kind, dict | UserDict) and not hasattr(kind, "__del__")
    return in_memory or (issubclass(kind, Mapping) and is_users_own(kind))


def _is_from_library(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_TYPE or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    return str(getattr(sys.modules.get(kind.__module__), "__file__", "")).startswith(_LIBRARIES)
