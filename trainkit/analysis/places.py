"""Says where an operation runs: in which module of the model, and from which line of the user's."""

import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

import trainkit

_OURS, _TORCH = f"{Path(trainkit.__file__).parent}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"
_ENGINE = f"{_OURS}engine{os.sep}"
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


class Place(NamedTuple):
    module: str | None = None  # the path in the model; "" is the model itself
    file: str | None = None
    line: int = 0

    @property
    def location(self) -> str | None:
        return f"{short_path(self.file)}:{self.line}" if self.file else None

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.file else ""

    def where(self) -> list[str]:
        """For a finding's `where`."""
        return [part for part in (self.module, self.location) if part]


class Locator:
    """Finds the module and the line from the call stack, so it needs no hooks and sees through any wrapper."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {id(module): path for path, module in model.named_modules()}

    def here(self) -> Place:
        return self.place(traceback.walk_stack(sys._getframe(1)))

    def place(self, frames: Iterable[tuple[FrameType, int]]) -> Place:
        """`frames` has each frame and its line, innermost first."""
        module, inside = None, []
        for frame, line in frames:
            inside.append((frame, line))
            if module is None and frame.f_code.co_varnames[:1] == ("self",):
                module = self.paths.get(id(frame.f_locals.get("self")))
            if frame.f_code.co_filename.startswith(_ENGINE):  # the rest is the code that called `fit`, not the step
                break
        found = users_frame(inside)
        return Place(module, found[0].f_code.co_filename, found[1]) if found else Place(module)


def users_frame(frames: list[tuple[FrameType, int]]) -> tuple[FrameType, int] | None:
    """The innermost frame of the user's own code or, failing that, of a library other than torch."""
    library = None
    for frame, line in frames:
        file = frame.f_code.co_filename
        if is_users(file):
            return frame, line
        if library is None and is_installed(file) and not file.startswith((_OURS, _TORCH)):
            library = frame, line
    return library


@cache
def is_users(file: str) -> bool:
    is_foreign = file.startswith((_OURS, _TORCH, *_STANDARD)) or is_installed(file)
    return file.startswith(f"{_OURS}recipes") or not is_foreign


@cache
def is_scripts(file: str) -> bool:
    """Whether it is the user's, or of a library other than torch."""
    return not file.startswith((_OURS, _TORCH)) and (is_installed(file) or not file.startswith(_STANDARD))


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def is_installed(file: str) -> bool:
    """Not only in this environment: a library may also come from `pip install --user`, or from the system's Python."""
    return any(folder in file for folder in _INSTALLED)


def users_thread_is_running() -> bool:
    """Such a thread may fill a buffer that the step reads, and putting that back would erase its work."""
    others = (top for thread, top in sys._current_frames().items() if thread != threading.get_ident())
    return any(is_users(frame.f_code.co_filename) for top in others for frame, _ in traceback.walk_stack(top))


def short_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def lies_in(path: str, others: Iterable[str]) -> bool:
    """Whether a module or a parameter is one of the others, or part of one."""
    return any(path == other or path.startswith((f"{other}.", f"{other}[")) for other in others)
