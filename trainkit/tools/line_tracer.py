"""A `sys.settrace` tracer that shares the interpreter's one slot with a debugger or with coverage."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class SharedTracer:
    """Calls `observe` for each event of the frames that `wanted` picks, and passes every event on.

    A debugger installs and removes its trace functions as it goes, and coverage reinstalls its own. So
    while the other tracer runs, its functions are in place; then we note what it left, and step in again.
    """

    def __init__(self, wanted: Callable[[FrameType], bool], observe: Callable[[FrameType, str, Any], None]) -> None:
        self._wanted, self._observe = wanted, observe
        self._ours = self._trace  # one bound method, to compare by identity
        self._other: Any = None
        self._locals: dict[FrameType, Any] = {}  # the frames that we trace, with the other's function
        self._outermost: FrameType | None = None

    def start(self, outermost: FrameType) -> None:
        self._outermost = outermost
        self._step_in(outermost)

    def stop(self) -> None:
        self._outermost = None
        self._step_aside()
        self._locals.clear()

    def _trace(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._outermost is None:  # stopping, and not yet out of the way
            self._step_aside()
            other: Any = sys.gettrace() if event == "call" else frame.f_trace
            return other(frame, event, arg) if other else None
        if wanted := self._wanted(frame):
            self._observe(frame, event, arg)
        # `breakpoint()` brings in a new tracer from ordinary code, so we watch it do that.
        if event == "call" and (wanted or frame.f_code.co_name == "set_trace"):
            self._locals[frame] = None
        if sys.gettrace() is not self._ours:
            self._step_in(frame)
        other = self._other if event == "call" else self._locals.get(frame)
        if other is not None:
            self._step_aside()
            frame.f_trace = other(frame, event, arg) or frame.f_trace
            self._step_in(frame)
        if event == "return":
            frame.f_trace = self._locals.pop(frame, None)
        return self._ours if frame in self._locals else None

    def _step_aside(self) -> None:
        for frame, theirs in list(self._locals.items()):
            if frame.f_trace is self._ours:
                frame.f_trace = theirs
        if sys.gettrace() is self._ours:
            sys.settrace(self._other)

    def _step_in(self, frame: FrameType | None) -> None:
        while frame is not None:
            if frame.f_trace is not self._ours and (frame.f_trace or frame in self._locals):
                self._locals[frame], frame.f_trace = frame.f_trace, self._ours
            frame = None if frame is self._outermost else frame.f_back
        if sys.gettrace() is not self._ours:
            self._other = sys.gettrace()
            sys.settrace(self._ours)
