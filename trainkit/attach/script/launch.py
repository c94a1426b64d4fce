"""Runs a script as `python` would."""

import builtins
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from trainkit.findings import SettingsError


class Script(NamedTuple):
    name: str  # a path, or a module's dotted name
    arguments: Sequence[str]
    is_module: bool = False

    def run(self) -> None:
        """Unlike runpy, it leaves the script as `__main__`, where its classes are looked for afterwards."""
        main = ModuleType("__main__")
        if self.is_module:
            sys.path[0] = os.getcwd()
            spec = _find(self.name)
            file, main.__spec__, main.__package__ = str(spec.origin), spec, spec.parent
        else:
            file = os.path.abspath(self.name)
            sys.path[0] = os.path.dirname(os.path.realpath(file))
        loader = SourceFileLoader("__main__", file)
        names: dict[str, Any] = {"__file__": file, "__loader__": loader, "__builtins__": builtins, "__cached__": None}
        vars(main).update(names)
        sys.argv = [file if self.is_module else self.name, *self.arguments]
        sys.modules["__main__"] = main
        exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _find(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the package itself imports what is missing
            raise
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _find(f"{name}.__main__")
    if spec is None or not str(spec.origin).endswith(".py"):
        raise SettingsError(f"there is no module {name} to run from {os.getcwd()}")
    return spec
