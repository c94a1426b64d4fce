"""Where the script is, and what its variables hold there."""

import argparse
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.analysis.objects import attributes
from trainkit.analysis.places import Place, is_scripts, is_torchs, is_users
from trainkit.attach.script.launch import Script
from trainkit.data import has_values
from trainkit.data.batches import clone

_NUMBERS = (int, float, np.number)
_MAX_STATE_BYTES = 16 << 20  # a larger result of the last step is its output, which the next does not read
_MAX_PARTS = 16  # of a tuple that may be a recurrent state

Position = tuple[str, int, int, int]  # a file, and the line, last line and last column of an expression in it


class Variable(NamedTuple):
    namespace: dict[str, Any] | None  # an object's attributes or a module's globals; None for the frame's own
    name: str
    value: Any
    is_state: bool = False  # a counter, or something that the model has computed
    has_graph: bool = False
    is_blank: bool = False  # such as an empty list, to which a recurrent loop appends its outputs


class Spot(NamedTuple):
    """One frame at one moment. The frame itself is not kept, since it would keep the step's tensors alive."""

    frame: int
    code: CodeType
    globals: dict[str, Any]
    position: Position
    variables: list[Variable]

    @property
    def line(self) -> int:
        return self.position[1]

    @property
    def place(self) -> Place:
        return Place(None, self.code.co_filename, self.line)

    @property
    def locals(self) -> dict[str, Any]:
        return {variable.name: variable.value for variable in self.variables if variable.namespace is None}

    def same_frame_in(self, spots: Iterable["Spot"]) -> "Spot | None":
        return next((spot for spot in spots if spot.frame == self.frame and spot.code is self.code), None)


def script_frames() -> list[FrameType]:
    """Those of the script and of its libraries other than torch, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda frame: frame.f_code is not Script.run.__code__, frames)
    return [frame for frame in inside if is_scripts(frame.f_code.co_filename)]


def caller(frame: FrameType | None) -> FrameType | None:
    """The first frame from here on that is not torch's."""
    while frame is not None and is_torchs(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def position_of(frame: FrameType, instruction: int | None = None) -> Position:
    line, last_line, _, last_column = _positions(frame.f_code)[max(instruction or frame.f_lasti, 0) // 2]
    return frame.f_code.co_filename, line or frame.f_lineno or 0, last_line or 0, last_column or 0


def spot_of(frame: FrameType, is_derived: Callable[[Tensor], bool] | None = None) -> Spot:
    """With `is_derived`, which tells what the model has computed, it also keeps the variables."""
    variables = list(_variables(frame, is_derived)) if is_derived else []
    return Spot(id(frame), frame.f_code, frame.f_globals, position_of(frame), variables)


def site_of(spots: Iterable[Spot]) -> tuple[Position, ...]:
    """It tells one call from another. A library may come to the same call by several ways."""
    return tuple(spot.position for depth, spot in enumerate(spots) if not depth or is_users(spot.code.co_filename))


def is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and not has_graph(tensor)


def has_graph(tensor: Tensor) -> bool:
    try:
        return tensor.requires_grad and not tensor.is_leaf
    except RuntimeError:  # a view that was taken with no gradient, of a weight that has changed since
        return False


def users_place(spots: Iterable[Spot]) -> Place:
    return next((spot.place for spot in spots if is_users(spot.code.co_filename)), Place())


def name_of(value: Any, spots: Iterable[Spot]) -> str | None:
    """What the script calls an object: a variable, an attribute of one or a key in one. Outer frames come first."""
    found = [item for spot in reversed(list(spots)) if is_users(spot.code.co_filename) for item in spot.locals.items()]
    holders = (held if type(held) is dict else attributes(held) for _, held in found)
    inner = (item for holder in holders for item in itertools.islice(holder.items(), 256))
    return next((str(name) for name, held in itertools.chain(found, inner) if held is value and name != "self"), None)


@cache
def _positions(code: CodeType) -> list[tuple[int | None, int | None, int | None, int | None]]:
    return list(code.co_positions())


def _variables(frame: FrameType, is_derived: Callable[[Tensor], bool]) -> Iterator[Variable]:
    own = dict(frame.f_locals)
    # In the script's objects, only what a step may count up or replace is worth putting back.
    others = [attributes(value) for value in own.values() if _is_scripts_object(type(value))]
    others += [frame.f_globals] if frame.f_code.co_name != "<module>" and is_users(frame.f_code.co_filename) else []
    for namespace in (None, *others):
        for name, value in list((own if namespace is None else namespace).items()):
            parts = value if type(value) in (tuple, list) and len(value) <= _MAX_PARTS else [value]
            tensors = [part for part in parts if issubclass(type(part), Tensor)]
            if derived := [tensor for tensor in tensors if is_derived(tensor) and not is_weight(tensor)]:
                if all(t.layout == torch.strided and not t.is_nested and t.nbytes <= _MAX_STATE_BYTES for t in derived):
                    is_attached = any(map(has_graph, derived))
                    yield Variable(namespace, name, _detached(value), is_state=True, has_graph=is_attached)
            elif issubclass(type(value), _NUMBERS) and type(value) is not bool:
                yield Variable(namespace, name, value, is_state=True)
            elif namespace is None and _is_blank(value):  # the step will fill it in place
                yield Variable(namespace, name, clone(value), is_blank=True)
            elif namespace is None or value is None or tensors:
                yield Variable(namespace, name, value)


def _is_scripts_object(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind in (argparse.Namespace, SimpleNamespace) or (isinstance(file, str) and is_users(file))


def _is_blank(value: Any) -> bool:
    if type(value) is Tensor:
        is_plain = has_values(value) and value.is_floating_point() and not value.requires_grad
        return is_plain and value.nbytes <= _MAX_STATE_BYTES and not value.any()
    return type(value) in (list, dict) and not value


def _detached(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) and has_graph(value) else value
