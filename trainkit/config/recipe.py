"""Finds a recipe by name or path, and calls its `build`."""

import importlib
import importlib.util
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trainkit.config import Config, settings
from trainkit.findings import SettingsError, nearest

_REQUIRED = ("model", "optimizer", "train_loader")


class Recipe(NamedTuple):
    name: str  # as a run records it: a built-in's name, or an absolute path
    source: Path
    defaults_file: Path | None

    def defaults(self) -> settings.Layer:
        return settings.from_file(self.defaults_file) if self.defaults_file else {}

    def build(self, config: Config, accepted: Collection[str]) -> dict[str, Any]:
        """The trainer's keyword arguments, whose names must be among `accepted`."""
        build = getattr(self._import(), "build", None)
        if not callable(build):
            raise SettingsError(f"{self.source} has no function build(cfg)")
        arguments = build(config)
        if not isinstance(arguments, Mapping):
            raise SettingsError(f"build(cfg) in {self.source} must return a dict, not {arguments!r:.60}")
        if unknown := [key for key in arguments if key not in accepted]:
            raise SettingsError(f"build(cfg) returned {unknown[0]!r}; {nearest(str(unknown[0]), accepted)}")
        if missing := [key for key in _REQUIRED if key not in arguments]:
            raise SettingsError(f"build(cfg) in {self.source} returned no {' and no '.join(missing)}")
        return dict(arguments)

    def _import(self) -> ModuleType:
        if self.name != str(self.source):  # a built-in recipe
            return importlib.import_module(f"trainkit.recipes.{self.name}")
        # Like a script, a recipe can import the files beside it. Spawned loader workers import it by its name.
        sys.path.insert(0, str(self.source.parent))
        name = self.source.stem
        if name in sys.modules and getattr(sys.modules[name], "__file__", None) != self.name:
            name = f"{name}_recipe"
        spec = importlib.util.spec_from_file_location(name, self.source)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def built_in() -> dict[str, Recipe]:
    """Each module in recipes/ that has defaults in configs/."""
    sources, defaults = (
        Path(importlib.import_module(f"trainkit.{package}").__path__[0]) for package in ("recipes", "configs")
    )
    found = [Recipe(file.stem, sources / f"{file.stem}.py", file) for file in sorted(defaults.glob("*.yaml"))]
    return {recipe.name: recipe for recipe in found if recipe.source.exists()}


def find(name: str) -> Recipe:
    if name in (recipes := built_in()):
        return recipes[name]
    source = Path(name).absolute()
    if source.suffix == ".py" and source.is_file():
        beside = (source.with_suffix(suffix) for suffix in (".yaml", ".yml"))
        return Recipe(str(source), source, next((file for file in beside if file.is_file()), None))
    neighbours = [str(Path(name).with_name(file.name)) for file in source.parent.glob("*.py") if Path(name).name]
    if source.suffix == ".py":
        hint = nearest(name, neighbours) if neighbours else "give its path as recipe=FILE"
        raise SettingsError(f"the recipe {name} does not exist; {hint}")
    raise SettingsError(f"unknown recipe {name!r}; {nearest(name, [*recipes, *neighbours])}")
