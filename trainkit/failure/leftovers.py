"""Frees what a failed step leaves behind, so that running it again takes no more memory than it did."""

import gc
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainkit.data import Batch
from trainkit.failure.attempt import Attempt, Failure

_WORTH_FREEING = 1 << 23  # elements; a smaller step's variables are worth more to a post-mortem debugger


@dataclass
class LeanAttempt(Attempt):
    """Before it runs, it lets go of the last failure's variables, which hold that step's whole graph."""

    last: Failure | None = None

    def __call__(self, batches: Sequence[Batch], update: bool = False) -> Failure | None:
        self.release()
        self.last = super().__call__(batches, update)
        return self.last

    def release(self) -> None:
        failure, self.last = self.last, None
        if failure is None or failure.activity == "load" or self.step.config.on_failure == "pdb":
            return
        # Clearing a generator's frame would close it.
        frames = [frame for frame, _ in failure.frames if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        if _elements_held(frames) > _WORTH_FREEING:
            for frame in frames:
                _clear(frame)


def _clear(frame: FrameType) -> None:
    parts = gc.get_referents(frame)
    try:
        frame.clear()
    except RuntimeError:  # it is still running
        return
    frame.f_locals  # noqa: B018  # before Python 3.13 this is a copy, which reading brings up to date
    # A frame keeps its function, and so that function's closure. A module's output lies in one while its hooks run.
    functions = (part for part in parts if isinstance(part, FunctionType) and part.__code__ is frame.f_code)
    inherited = {id(cell) for function in functions for cell in function.__closure__ or ()}
    for cell in parts:
        if isinstance(cell, CellType) and id(cell) not in inherited:
            with suppress(ValueError):  # not assigned yet
                if any(isinstance(leaf, Tensor) and leaf.grad_fn for leaf in tree_leaves(cell.cell_contents)):
                    del cell.cell_contents


def _elements_held(frames: list[FrameType]) -> int:
    """About how many elements the frames' variables, and the graphs behind them, keep alive."""
    variables = tree_leaves([list(frame.f_locals.values()) for frame in frames])
    tensors = [value for value in variables if isinstance(value, Tensor)]
    total, pending, seen = sum(tensor.numel() for tensor in tensors), [tensor.grad_fn for tensor in tensors], set()
    while pending and total <= _WORTH_FREEING:
        if (node := pending.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            with suppress(RuntimeError):  # a nested tensor has no one shape
                total += sum(torch.Size(output.shape).numel() for output in node._input_metadata)
    return total
