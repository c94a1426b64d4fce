"""Follows a few frames line by line: to catch them just after a fetch, and when they leave the training loop."""

import ast
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

from trainkit.analysis.places import is_users
from trainkit.attach.script import source


class Lines:
    def __init__(self, on_leaving: Callable[[Exception | None], NoReturn]) -> None:
        self._on_leaving, self._earlier = on_leaving, sys.gettrace()
        self._waiting: dict[FrameType, tuple[range, Callable[[FrameType], None]]] = {}
        self._loop: tuple[FrameType, ast.stmt] | None = None
        self._error: Exception | None = None  # what is on its way out of the loop
        self.laps, self.has_left = 0, False  # of the outermost loop

    def after_statement(self, frames: Sequence[FrameType], then: Callable[[FrameType], None]) -> None:
        """Calls `then` for each frame, as it is about to run its next statement."""
        for frame in frames:
            if statements := source.statements_at(frame.f_code, frame.f_lineno):
                self._waiting[frame] = source.header_of(statements[-1]), then
                self._follow(frame)

    def guard_loop(self, frames: Sequence[FrameType]) -> None:
        """The script must not get past the outermost loop that it is in. Saving and uploading come after that."""
        self._error = None
        plain = [frame for frame in reversed(frames) if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        for frame in sorted(plain, key=lambda frame: not is_users(frame.f_code.co_filename)):
            if self._loop is None and (loops := source.loops_at(frame.f_code, frame.f_lineno)):
                self._loop = frame, loops[0]
                self._follow(frame)

    def close(self) -> None:
        self._waiting, self._loop = {}, None
        sys.settrace(self._earlier)

    def _follow(self, frame: FrameType) -> None:
        frame.f_trace = self._trace
        sys.settrace(_no_new_frames)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame in self._waiting and (event == "return" or event == "line"):
            header, then = self._waiting[frame]
            if event == "return" or frame.f_lineno not in header:
                del self._waiting[frame]
                if event == "line":
                    then(frame)
        if self._loop is not None and frame is self._loop[0]:
            self._follow_loop(self._loop[1], frame.f_lineno, event, argument)
        return self._trace

    def _follow_loop(self, loop: ast.stmt, line: int, event: str, argument: Any) -> None:
        if event == "exception":
            is_crash = isinstance(argument[1], Exception) and not isinstance(argument[1], StopIteration)
            self._error = argument[1].with_traceback(argument[2]) if is_crash else None
        elif event == "return" or not source.holds(loop, line):
            self.has_left = True
            # Tracing is switched off inside a trace function, and preflight has use for it.
            sys.call_tracing(self._on_leaving, (self._error,))
        elif line == loop.lineno:
            self.laps, self._error = self.laps + 1, None


def _no_new_frames(*_: Any) -> None:
    return None
