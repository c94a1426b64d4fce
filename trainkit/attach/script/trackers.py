"""Keeps a script from starting a tracked run."""

import functools
import importlib.abc
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


def silence_trackers(scratch: str) -> None:
    store = Path(scratch, "mlruns").as_uri()
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACE_STORE_URI"):  # they are in the real store
        os.environ.pop(name, None)
    os.environ.update(
        WANDB_MODE="disabled",
        WANDB_DIR=scratch,
        WANDB_ERROR_REPORTING="false",
        MLFLOW_TRACKING_URI=store,
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        COMET_START_ONLINE="0",
        COMET_OFFLINE_DIRECTORY=scratch,
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
        HF_METRICS_CACHE=scratch,  # `evaluate` reads its predictions back through Arrow, which sees no diverted file
    )
    # What a script passes to these two wins over the environment.
    _after_import("wandb", _disable_wandb)
    _after_import("mlflow.tracking._tracking_service.utils", functools.partial(_redirect_mlflow, store))


def _disable_wandb(wandb: Any) -> None:
    wandb.init = functools.partial(_disabled_run, wandb.init)
    wandb.login = lambda *args, **kwargs: True


def _disabled_run(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def _redirect_mlflow(store: str, utilities: Any) -> None:
    registry = utilities._tracking_store_registry
    get_store = registry.get_store
    registry.get_store = lambda *args, **kwargs: get_store(store)
    utilities.get_tracking_uri = lambda: store
    utilities._resolve_tracking_uri = lambda *args, **kwargs: store


def _after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and changes it as soon as it has run."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name, self._change = name, change

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        specs = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:
            self._change(module)
