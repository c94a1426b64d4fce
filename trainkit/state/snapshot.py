"""A copy of everything a step can change, so that experiments leave no trace."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.data import IndexedSource, Source
from trainkit.seeding import GENERATORS, generator_state, generators_kept, set_generator_state
from trainkit.state import objects
from trainkit.step import Step

_SMALL_BYTES = 1 << 16  # outside the model and optimizer, a larger array is data and is not copied
_SMALL_ITEMS = 100_000


class Snapshot:
    """Remembers `roots` and all they hold, in host memory. `restore` works in place, any number of times.

    That covers weights, buffers, gradients, modes, optimizer and scheduler, and also plain attributes,
    closures and private generators: a recurrent state kept on the model, or a dataset's own RandomState.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._undo: list[Callable[[], Any]] = []
        found = [value for _, value in objects.reachable(roots)]
        trained = {id(tensor): tensor for value in found for tensor in _trained_tensors(value)}
        for tensor in trained.values():
            self._keep_tensor(tensor)
        for value in found:
            if id(value) not in trained:
                self._keep(value)

    def restore(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not is_lazy(value) and value.nbytes <= _SMALL_BYTES:
                self._keep_tensor(value, if_changed=True)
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
            contents = list(container.items() if isinstance(container, dict) else container)
            self._undo.append(functools.partial(_refill, container, contents))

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
            if tensor._version != version or not (if_changed or _same_bits(tensor, values)):
                storage.copy_(values)
            if is_leaf and tensor.is_leaf:
                tensor.requires_grad_(requires_grad).grad = grad

        self._undo.append(undo)


def program(step: Step, *sources: Source | None) -> dict[str, Any]:
    """The user's objects behind a step. A stream is left out: what was read from it stays read."""
    roots = {
        "model": step.model,
        "optimizer": step.optimizer,
        "scheduler": step.scheduler,
        "scaler": step.scaler,
    }
    return roots | {"loss_fn": step.objective.loss_fn, "step_fn": step.objective.step_fn} | _data(*sources)


def _data(*sources: Source | None) -> dict[str, Any]:
    roots = {}
    for source in sources:
        if isinstance(source, IndexedSource):
            prefix = "" if source.split == "train" else f"{source.split}_"
            roots[f"{prefix}dataset"], roots[f"{prefix}sampler"] = source.dataset, source.order.sampler
            roots[f"{prefix}collate_fn"] = source.loader.collate_fn
    return roots


@contextmanager
def no_trace(step: Step, *sources: Source | None) -> Iterator[Snapshot]:
    """Whatever the body does with the step, alone and eagerly, is undone. `restore` starts it over."""
    with generators_kept(step.device), step.alone():
        snapshot = Snapshot(program(step, *sources))
        try:
            yield snapshot
        finally:
            snapshot.restore()


@contextmanager
def sources_kept(*sources: Source | None) -> Iterator[None]:
    """Whatever fetching samples does to datasets, samplers and generators is undone."""
    with generators_kept():
        snapshot = Snapshot(_data(*sources))
        try:
            yield
        finally:
            snapshot.restore()


class BufferBackup:
    """The model's buffers as they were before the step. Forward changes them, and NaN poisons them."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module._buffers, name) for module in model.modules() for name in module._buffers]
        self._held: list[Any] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        if not self._slots:
            return
        held = [buffers.get(name) for buffers, name in self._slots]
        if list(map(id, held)) == list(map(id, self._held)):
            with suppress(RuntimeError):  # unless one was resized in place, or there are none
                torch._foreach_copy_(self._copies, self._live)
                return
        self._held = held
        self._live = [buffer.detach() for buffer in held if buffer is not None and not is_lazy(buffer)]
        self._copies = [buffer.clone() for buffer in self._live]

    def restore(self) -> None:
        for (buffers, name), buffer in zip(self._slots, self._held, strict=False):
            buffers[name] = buffer
        for buffer, copy in zip(self._live, self._copies, strict=True):
            if not _same_bits(buffer, copy):
                buffer.copy_(copy)


def _trained_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from (t for t in (*value._parameters.values(), *value._buffers.values()) if t is not None)
    elif isinstance(value, torch.optim.Optimizer):
        yield from (parameter for group in value.param_groups for parameter in group["params"])
        yield from (t for entry in value.state.values() for t in entry.values() if isinstance(t, Tensor))


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.device == copy.device and torch.equal(tensor, copy)


def _refill(container: Any, contents: list[Any]) -> None:
    now = list(container.items() if isinstance(container, dict) else container)
    if isinstance(container, dict):
        if len(now) != len(contents) or any(
            a[0] is not b[0] or a[1] is not b[1] for a, b in zip(now, contents, strict=True)
        ):
            container.clear()
            for key, item in contents:
                container[key] = item
    elif len(now) != len(contents) or any(a is not b for a, b in zip(now, contents, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
