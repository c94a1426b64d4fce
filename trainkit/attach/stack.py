"""What the call stack, and the source behind it, tell of a loop."""

import ast
import inspect
import linecache
import re
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

from trainkit.analysis.places import Place, is_users
from trainkit.attach.loops import counts_epochs, has_limit, range_in

_NO_SCHEDULER = re.compile(r"opt|adam|sgd|scaler|env|prof|super", re.I)  # what else has a `step`
_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.expr_context)
_COUNTING = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Mod)
_COUNTERS = re.compile(r"epoch|iter|step", re.I)


class SchedulerCall(NamedTuple):
    place: Place
    is_occasional: bool  # whether it waits for some count, as under `if epoch >= 10`
    is_coming: bool  # whether it is a statement of a loop that is running, with no condition


class Stack:
    """The stack of the thread that made this object. On a GPU, gradients' hooks run in a thread of autograd's own."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def frames(self) -> list[FrameType]:
        """Innermost first."""
        tops: list[FrameType | None] = [sys._getframe(1)]
        if threading.get_ident() != self._thread and (loop := sys._current_frames().get(self._thread)):
            tops.append(loop)
        found = []
        for frame in tops:
            while frame is not None:
                found.append(frame)
                frame = frame.f_back
        return found

    def users_frames(self) -> list[FrameType]:
        return [frame for frame in self.frames() if is_users(frame.f_code.co_filename)]

    def place(self) -> Place:
        """The user's line that is running."""
        return next((Place(None, f.f_code.co_filename, f.f_lineno) for f in self.users_frames()), Place())

    def variables(self) -> dict[str, Any]:
        """Those of the user's functions that are running."""
        found: dict[str, Any] = {}
        for frame in reversed(self.users_frames()):
            found |= locals_of(frame)
        return {name: value for name, value in found.items() if not name.startswith("__")}

    def planned_epochs(self) -> int | None:
        """The length of the running `for epoch in range(...)` that lies round a loop over batches."""
        is_round_batches = False
        for frame in self.users_frames():
            for loop in reversed(_running_loops(_nodes(frame.f_code.co_filename), frame)):
                if has_limit(loop):
                    return None
                if is_round_batches and isinstance(loop, ast.For) and (epochs := _epochs_in(loop, frame)):
                    return epochs
                is_round_batches |= isinstance(loop, ast.For) and range_in(loop) is None
        return None

    def scheduler_calls(self) -> list[SchedulerCall]:
        """Each `step()` in the files of the running functions that may be a scheduler's."""
        calls, frames = [], self.users_frames()
        for file in dict.fromkeys(frame.f_code.co_filename for frame in frames):
            nodes = _nodes(file)
            loops = [loop for f in frames if f.f_code.co_filename == file for loop in _running_loops(nodes, f)]
            waiting = {inner for node in nodes if _waits(node) for inner in ast.walk(node)}
            coming = {getattr(statement, "value", None) for loop in loops for statement in loop.body}
            steps = filter(_steps_scheduler, nodes)
            calls += [SchedulerCall(Place(None, file, n.lineno), n in waiting, n in coming) for n in steps]
        return calls


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = dict(snapshot := frame.f_locals)
    # Before Python 3.13 `f_locals` is a copy that the frame keeps, which would keep this step's tensors alive.
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not sys.gettrace():
        snapshot.clear()
    return found


def _nodes(file: str) -> list[Any]:
    """Outermost first."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that was edited since
        return []


def _running_loops(nodes: list[Any], frame: FrameType) -> list[ast.For | ast.While]:
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    return [
        loop for loop in loops if frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)
    ]


def _epochs_in(loop: ast.For, frame: FrameType) -> int | None:
    if (call := range_in(loop)) is None or not counts_epochs(loop):
        return None
    if not all(isinstance(node, _PLAIN) for argument in call.args for node in ast.walk(argument)):
        return None  # a call could have an effect
    try:
        return len(range(*(eval(ast.unparse(a), frame.f_globals, locals_of(frame)) for a in call.args)))
    except Exception:
        return None


def _steps_scheduler(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step"):
        return False
    owner = ast.unparse(node.func.value)
    return "sched" in owner.lower() or not _NO_SCHEDULER.search(owner)


def _waits(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    parts = list(ast.walk(node.test))
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    return any(isinstance(part, _COUNTING) for part in parts) or any(map(_COUNTERS.search, names))
