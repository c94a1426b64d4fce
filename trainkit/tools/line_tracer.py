"""A `sys.settrace` tracer that shares the interpreter's one slot with a debugger or with coverage."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class SharedTracer:
    """Calls `observe` for each event of the functions called `name`, and passes every event on.

    A debugger installs and removes its trace functions as it goes, and coverage reinstalls its own. So
    while the other tracer runs, its functions are in place; then we note what it left, and install ours again.
    """

    def __init__(self, name: str, observe: Callable[[FrameType, str, Any], None], outermost: FrameType) -> None:
        self._name, self._observe = name, observe
        self._ours = self._trace  # one bound method, to compare by identity
        self._other: Any = None
        self._frames: dict[FrameType, Any] = {}  # the frames that we trace, with the other's function
        self._outermost: FrameType | None = outermost

    def __enter__(self) -> None:
        self._install(self._outermost)

    def __exit__(self, *exception: object) -> None:
        self._outermost = None
        self._uninstall()
        self._frames.clear()

    def _trace(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._outermost is None:  # stopped, but still installed
            self._uninstall()
            other: Any = sys.gettrace() if event == "call" else frame.f_trace
            return other(frame, event, arg) if other else None
        if wanted := frame.f_code.co_name == self._name:
            self._observe(frame, event, arg)
        # `breakpoint()` installs a new tracer in `set_trace`, so we follow that call too.
        if event == "call" and (wanted or frame.f_code.co_name == "set_trace"):
            self._frames[frame] = None
        if sys.gettrace() is not self._ours:
            self._install(frame)
        other = self._other if event == "call" else self._frames.get(frame)
        if other is not None:
            self._uninstall()
            frame.f_trace = other(frame, event, arg) or frame.f_trace
            self._install(frame)
        if event == "return":
            frame.f_trace = self._frames.pop(frame, None)
        return self._ours if frame in self._frames else None

    def _uninstall(self) -> None:
        for frame, theirs in list(self._frames.items()):
            if frame.f_trace is self._ours:
                frame.f_trace = theirs
        if sys.gettrace() is self._ours:
            sys.settrace(self._other)

    def _install(self, frame: FrameType | None) -> None:
        while frame is not None:
            if frame.f_trace is not self._ours and (frame.f_trace or frame in self._frames):
                self._frames[frame], frame.f_trace = frame.f_trace, self._ours
            frame = None if frame is self._outermost else frame.f_back
        if sys.gettrace() is not self._ours:
            self._other = sys.gettrace()
            sys.settrace(self._ours)
