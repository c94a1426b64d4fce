"""`shape`: the shapes of the local tensors in each `forward`, line by line."""

import itertools
import linecache
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, Self

from torch import Tensor, nn

from trainkit.analysis.graph import Shape, shape_of
from trainkit.analysis.sandbox import eager
from trainkit.data import batches
from trainkit.findings import SettingsError, printable
from trainkit.tools.line_tracer import SharedTracer
from trainkit.tools.result import as_html

_MAX_LEAVES = 8  # of one variable that is a list or a dict
_SOURCE_WIDTH = 64


@dataclass(frozen=True)
class Line:
    """A call's first line has its arguments; a later one, what it assigned; a failing one, every tensor."""

    depth: int
    file: str
    number: int
    source: str
    shapes: dict[str, Shape]
    error: str | None = None
    times: int = field(default=1, compare=False)  # how often the same call gave the same shapes


@dataclass(frozen=True, repr=False)
class ShapeTrace:
    lines: list[Line]

    def __repr__(self) -> str:
        return _text(self.lines)

    def _repr_html_(self) -> str:
        return f"<pre>{as_html(repr(self))}</pre>"


class shape:
    """`with shape():` prints the shapes in each `forward` that runs, up to a failing line.

    `debug="h"` follows that one variable, and `debug=False` does nothing.
    """

    def __init__(self, debug: bool | str = True) -> None:
        if not isinstance(debug, bool | str):
            raise SettingsError(f"debug must be True, False or a variable's name, not {debug!r}")
        self._debug, self._trace = debug, ShapeTrace([])
        self._calls: list[_Call] = []
        self._printed: list[list[Line]] = []
        self._exits = ExitStack()

    def __enter__(self) -> ShapeTrace:
        self._trace, self._printed = ShapeTrace([]), []
        if self._debug:
            self._exits.enter_context(eager())
            self._exits.enter_context(SharedTracer("forward", self._observe, sys._getframe(1)))
        return self._trace

    def __exit__(self, *exception: object) -> None:
        self._exits.close()
        while self._calls:  # a debugger has quit in the middle of them
            self._finish()
        if self._debug and not self._trace.lines:
            followed = f" with a tensor named {self._debug!r}" if isinstance(self._debug, str) else ""
            print(printable(f"shape: no forward ran{followed}."))

    def _observe(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            only = self._debug if isinstance(self._debug, str) else None
            self._calls.append(_Call(frame, len(self._calls), only))
        elif self._calls and self._calls[-1].frame is frame:
            call = self._calls[-1]
            if event == "exception":
                call.fail(arg[1])
            elif event in ("line", "return"):
                call.advance(arg)
            if event == "return":
                self._finish()

    def _finish(self) -> None:
        call = self._calls.pop()
        if self._calls:
            self._calls[-1].include(call)
        elif (lines := call.shown()) and lines not in self._printed:  # a training loop prints once
            self._printed.append(lines)
            self._trace.lines.extend(lines)
            print(_text(lines))


class _Call:
    """One running `forward`. One of torch's own layers takes a single line."""

    def __init__(self, frame: FrameType, depth: int, only: str | None) -> None:
        self.frame, self.depth, self.only = frame, depth, only
        self.builtin = str(frame.f_globals.get("__name__")).startswith("torch.")
        self.error: BaseException | None = None
        self._line_number, self._tensors = frame.f_lineno, self._local_tensors()
        self._head = self._line(_title(frame, self.builtin), self._tensors, depth)
        self._blocks: list[list[Line]] = []  # each is one line of this call, or all lines of an inner call
        self._inner_from = 0  # the index in `_blocks` of the first call that the current line made

    def advance(self, returned: Any) -> None:
        """Records the line that has just run."""
        before, self._tensors = self._tensors, self._local_tensors()
        result = {} if self.only else _tensors_in({"return": returned})
        if self.builtin:
            self._head.shapes.update({name: shape for name, (_, shape) in result.items()})
        elif changed := {name: t for name, t in self._tensors.items() if before.get(name) != t} | result:
            self._add(self._line(self._source(), changed, self.depth + 1))
        self._line_number, self._inner_from = self.frame.f_lineno, len(self._blocks)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            return
        # The innermost line gets the message, and the lines that led to it only a mark.
        text = "" if error is self.error else f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        self.error, self._line_number = error, self.frame.f_lineno
        if self.builtin:
            self._head = replace(self._head, error=text)
        else:
            self._add(replace(self._line(self._source(), self._local_tensors(), self.depth + 1), error=text))

    def include(self, inner: Self) -> None:
        self.error = inner.error or self.error
        lines = inner.shown()
        if not lines or (inner.builtin and not self.builtin and len(lines) == 1 and not inner.error):
            return  # the line that called it shows the same shapes
        if lines in self._blocks:
            earlier = self._blocks[self._blocks.index(lines)]
            earlier[0] = replace(earlier[0], times=earlier[0].times + 1)
        else:
            self._blocks.append(lines)

    def shown(self) -> list[Line]:
        lines = [self._head, *itertools.chain.from_iterable(self._blocks)]
        return lines if not self.only or any(line.shapes or line.error for line in lines) else []

    def _add(self, line: Line) -> None:
        if [line] not in self._blocks:  # a loop shows each outcome once
            self._blocks.insert(self._inner_from, [line])

    def _line(self, source: str, tensors: dict[str, tuple[int, Shape]], depth: int) -> Line:
        shapes = {name: shape for name, (_, shape) in tensors.items()}
        return Line(depth, self.frame.f_code.co_filename, self._line_number, source, shapes)

    def _source(self) -> str:
        return linecache.getline(self.frame.f_code.co_filename, self._line_number).strip()

    def _local_tensors(self) -> dict[str, tuple[int, Shape]]:
        variables = self.frame.f_locals.items()
        return _tensors_in({name: value for name, value in variables if self.only in (None, name)})


def _title(frame: FrameType, builtin: bool) -> str:
    owner = frame.f_locals.get("self")
    if builtin and isinstance(owner, nn.Module):
        settings = [part for part in owner.extra_repr().split(", ")[:2] if not part.startswith("eps=")]
        return f"{type(owner).__name__}({', '.join(settings)})"
    return frame.f_code.co_qualname if owner is None else f"{type(owner).__name__}.forward"


def _tensors_in(variables: dict[str, Any]) -> dict[str, tuple[int, Shape]]:
    """Each tensor's identity and shape. Holding the tensors themselves would keep their memory."""
    found = {}
    for variable, value in variables.items():
        with suppress(Exception):  # such as a container that holds itself; tracing must never break the model
            for name, leaf in itertools.islice(batches.leaves(value, variable), _MAX_LEAVES):
                if isinstance(leaf, Tensor):
                    found[name] = id(leaf), shape_of(leaf)
    return found


def _text(lines: list[Line]) -> str:
    places = [f"{Path(line.file).name}:{line.number}" for line in lines]
    sources = ["  " * line.depth + line.source for line in lines]
    sources = [text if len(text) <= _SOURCE_WIDTH else text[: _SOURCE_WIDTH - 1] + "…" for text in sources]
    left, middle = (max(map(len, column), default=0) for column in (places, sources))
    rows = []
    for line, place, source in zip(lines, places, sources, strict=True):
        shapes = "  ".join(f"{name} {list(shape)}" for name, shape in line.shapes.items())
        times = f"  ({line.times} calls)" if line.times > 1 else ""
        rows.append(f"{' ' if line.error is None else '>'} {place:<{left}}  {source:<{middle}}  {shapes}{times}")
        if line.error:
            rows.append(f"> {'':<{left}}  {'  ' * line.depth}{line.error}")
    return "\n".join(printable(row.rstrip()) for row in rows)
