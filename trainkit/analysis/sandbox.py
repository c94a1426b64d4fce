"""The one way to experiment on a user's objects and leave no trace."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis import objects
from trainkit.data import GENERATORS, generator_state, generators_kept, same_bits, set_generator_state
from trainkit.engine import Step
from trainkit.findings import listed, logger

_SMALL_BYTES = 1 << 16  # outside the model and optimizer, a larger array is data and is not copied
_SMALL_ITEMS = 100_000


@contextmanager
def sandbox(roots: Mapping[str, Any], traceable: bool = True) -> Iterator[Snapshot]:
    """Undoes whatever the body does to `roots`, to all that they hold, and to the global generators.

    The snapshot's `restore` starts over in between. `traceable` also turns off what would hide operations from
    the recorder. What could not be put back is logged.
    """
    with ExitStack() as stack:
        snapshot = Snapshot(roots)
        for device in {torch.device("cpu"), *(tensor.device for tensor in snapshot.weights if not tensor.is_meta)}:
            stack.enter_context(generators_kept(device))
        if traceable:
            stack.enter_context(eager())
            stack.enter_context(torch.inference_mode(False))
            # The fused path of torch's transformer layers is one operation.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        # The values come back, so a graph that the caller has yet to run backward through stays valid.
        versioned = tuple(tensor for tensor in snapshot.weights if not (is_lazy(tensor) or tensor.is_inference()))
        stack.enter_context(torch.autograd._unsafe_preserve_version_counter(versioned))
        stack.callback(snapshot.restore)
        for module in snapshot.modules:  # what follows has no values, so the snapshot passes over it
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                stack.callback(setattr, module, "__class__", type(module))
        for tensor in snapshot.weights:
            if is_lazy(tensor):
                stack.callback(_make_lazy, tensor, type(tensor), tensor.data)
            elif tensor.is_meta:
                stack.callback(setattr, tensor, "grad", tensor.grad)
        yield snapshot
    if changed := snapshot.unrestored():
        logger.info("A check wrote to %s, which is too large to be copied and put back.", listed(changed))


def step_objects(step: Step, with_data: bool = True) -> dict[str, Any]:
    """By name, all that running this step may change."""
    program = step.program
    data = {name: value for source in program.sources if with_data for name, value in source.objects().items()}
    return (
        {"model": program.model} | program.update_objects() | {"scaler": step.scaler} | program.forward_objects() | data
    )


def eager() -> AbstractContextManager[Any]:
    """Compiled code fires no hooks and has no lines. Without Dynamo, which is slow to load, there is none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _make_lazy(tensor: Tensor, kind: type[Tensor], empty: Tensor) -> None:
    if not is_lazy(tensor):
        tensor.grad, tensor.data, tensor.__class__ = None, empty, kind


class Snapshot:
    """Remembers `roots` and all they hold, in host memory. `restore` works in place, any number of times.

    That covers weights, buffers, gradients, modes, optimizer and scheduler, and also plain attributes,
    closures and private generators: a recurrent state kept on the model, or a dataset's own RandomState.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._too_large: list[tuple[str, Tensor, int]] = []  # each with its version, which counts writes
        found = list(objects.reachable(roots))
        trained = {id(tensor): tensor for _, value in found for tensor in _trained_tensors(value)}
        self.weights = list(trained.values())  # parameters, buffers and the optimizer's tensors
        self.modules = [value for _, value in found if isinstance(value, nn.Module)]
        for tensor in self.weights:
            self._keep_tensor(tensor)
        for path, value in found:
            if id(value) not in trained:
                self._keep(path, value)

    def restore(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def unrestored(self) -> list[str]:
        """The paths of the tensors that were too large to copy, and have been written to since."""
        return [path for path, tensor, version in self._too_large if tensor._version != version]

    def _keep(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not is_lazy(value) and value.nbytes <= _SMALL_BYTES:
                self._keep_tensor(value, if_changed=True)
            elif not is_lazy(value) and not value.is_inference():
                self._too_large.append((path, value, value._version))
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _SMALL_BYTES and value.flags.writeable:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, GENERATORS):
            with suppress(NotImplementedError):  # SystemRandom has no state
                self._undo.append(functools.partial(set_generator_state, value, generator_state(value)))
        elif isinstance(value, CellType):
            with suppress(ValueError):  # not assigned yet
                self._undo.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
        elif isinstance(value, FunctionType):
            used = {name: value.__globals__[name] for name in objects.global_names(value)}
            self._undo.append(functools.partial(value.__globals__.update, used))
        else:
            self._keep_contents(value)
            self._keep_contents(objects.attributes(value))
            if isinstance(value, torch.optim.Optimizer):
                for entry in value.state.values():
                    self._keep_contents(entry)

    def _keep_contents(self, container: Any) -> None:
        if isinstance(container, dict | list | set | deque) and len(container) <= _SMALL_ITEMS:
            self._undo.append(functools.partial(_refill, container, _contents(container)))

    def _keep_tensor(self, tensor: Tensor, if_changed: bool = False) -> None:
        if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        storage, values, version = tensor.data, tensor.detach().to("cpu", copy=True), tensor._version
        is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
        grad = tensor.grad if is_leaf else None
        if grad is not None:
            self._keep_tensor(grad)

        def undo() -> None:
            if is_leaf and tensor.is_leaf and not if_changed:
                tensor.data = storage
            # Writing to an unchanged tensor could be refused: it may be expanded, or mapped read-only.
            if tensor._version != version or not (if_changed or same_bits(tensor, values)):
                storage.copy_(values)
            if is_leaf and tensor.is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad

        self._undo.append(undo)


def _trained_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from (t for t in (*value._parameters.values(), *value._buffers.values()) if t is not None)
    elif isinstance(value, torch.optim.Optimizer):
        yield from (parameter for group in value.param_groups for parameter in group["params"])
        yield from (t for entry in value.state.values() for t in entry.values() if isinstance(t, Tensor))


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values take turns, so that they can be compared by identity as a list's items are."""
    return list(itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(contents[::2], contents[1::2], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
