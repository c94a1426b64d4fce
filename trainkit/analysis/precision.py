"""Makes a program compute in float32, whoever asked for less. The tolerances for rounding are here too."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trainkit.analysis.operations import name_of
from trainkit.analysis.places import users_thread_is_running
from trainkit.analysis.tf32 import without_tf32
from trainkit.data import tensors_in

HALF = (torch.bfloat16, torch.float16)

# How far rounding can move a result, as a share of its size.
ROUNDING = 0.02  # of a loss, a probability or another single value, in any precision
FULL_DRIFT = 4e-5  # of the worst of a model's outputs, in float32, if the shapes inside the model change
HALF_DRIFT = 16 * torch.finfo(torch.bfloat16).eps  # likewise in bf16, which is coarser than fp16 and TF32

_switches: list[ExitStack] = []  # it has one while they are on; like torch's own, they are the whole process's


def set_full_precision(enabled: bool) -> None:
    """Turns autocast and TF32 off, or puts them back. Tensors that are stored in half precision stay as they are."""
    if _switches and not enabled:
        _switches.pop().close()
    elif enabled and not _switches:
        with ExitStack() as stack:
            stack.enter_context(_without_autocast())
            if not users_thread_is_running():  # it may be making batches for training, with the same switches
                stack.enter_context(without_tf32())
            _switches.append(stack.pop_all())


@contextmanager
def real_precision() -> Iterator[None]:
    """For work that is no experiment, in the middle of one."""
    was_full = bool(_switches)
    set_full_precision(False)
    try:
        yield
    finally:
        set_full_precision(was_full)


@contextmanager
def _without_autocast() -> Iterator[None]:
    """An inner `torch.autocast` wins over an outer one, so this takes the place of the function that it calls."""
    original, thread = torch.set_autocast_enabled, threading.get_ident()

    def set_enabled(*args: Any, **kwargs: Any) -> None:
        # On a GPU, backward has threads of its own, and repeats a checkpointed block there.
        if threading.get_ident() == thread or torch._C._current_graph_task_id() != -1:
            args, kwargs = tree_map_only(bool, lambda _: False, (args, kwargs))
        original(*args, **kwargs)

    torch.set_autocast_enabled = set_enabled
    try:
        yield
    finally:
        torch.set_autocast_enabled = original


class Widening(TorchFunctionMode):
    """Gives each operation float32 copies of tensors in half precision, and turns casts to half into casts to float32.

    The weights themselves are not converted, since that would cut DDP's hooks off them. What an operation writes to
    another argument than its first, as BatchNorm does to its statistics, is lost. Enter it ahead of a recorder.
    """

    was_needed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, spelling = kwargs or {}, name_of(function), getattr(function, "__name__", "")
        if name in ("grad", "backward") or spelling == "__set__" or "out" in kwargs:  # these need the very tensors
            return function(*args, **kwargs)
        if name in ("half", "bfloat16"):
            function, self.was_needed = Tensor.float, True
        elif name in ("to", "type") or ("dtype" in kwargs and name != "view"):
            args, kwargs = tree_map_only(torch.dtype, self._widen_dtype, (args, kwargs))
        # A tensor by itself may only be asked for its shape or for a view, and is widened when it meets another.
        if len(given := tensors_in((args, kwargs))) > 1 and any(tensor.dtype in HALF for tensor in given):
            written = int(spelling in (f"{name}_", f"_{name}_", "__setitem__"))
            read, kwargs = tree_map_only(Tensor, self._widen, (args[written:], kwargs))
            args = (*args[:written], *read)
        return function(*args, **kwargs)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._widen_dtype(tensor.dtype))

    def _widen_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.was_needed |= dtype in HALF
        return torch.float32 if dtype in HALF else dtype
