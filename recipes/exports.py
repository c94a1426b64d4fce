"""Completes the folder of `export=pretrained` with what prepares the model's inputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any


class AlsoExport:
    """A callback that gives `save` the folder, once the model is in it."""

    def __init__(self, save: Callable[[Path], Any]) -> None:
        self.save = save

    def on_end(self, run: Any) -> None:
        if run.is_main:
            self.save(run.run_dir / "export")
