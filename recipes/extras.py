"""Imports the libraries that only some recipes need."""

from __future__ import annotations

import importlib
from typing import Any

from trainkit import SettingsError

# The packages are named, since `pip install trainkit[...]` could fetch someone else's trainkit from PyPI.
_PACKAGES = {"transformers": '"transformers>=5"', "peft": '"peft>=0.18"', "timm": "timm torchvision"}


def require(library: str, needed_by: str, extra: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise SettingsError(
            f"{needed_by} needs {library} ({error}): install trainkit with its [{extra}] extra, "
            f"or run: pip install {_PACKAGES[library]}"
        ) from None
