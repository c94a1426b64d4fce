"""Remembers a user's objects and all that they hold, and puts it back in place."""

from __future__ import annotations

import io
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis import holders, objects
from trainkit.analysis.copies import Bits, CopyOnWrite, Region, Shelf, is_dense
from trainkit.analysis.holders import Holder
from trainkit.analysis.holdings import TENSOR_HOOKS, Holding, class_data, holdings, is_outside, namespaces, slots_of
from trainkit.analysis.tapes import Tape, is_sealed_iterator
from trainkit.data import GENERATORS, same_bits

# Arrays that are neither the model's nor the optimizer's may be a dataset. Smallest first, so many bytes of them are
# copied to main memory, and so many at all. The rest are copied when they are about to be written to.
_BYTES_IN_MEMORY, _BYTES_COPIED = 16 << 20, 128 << 20
_BULK_BYTES = 64 << 20  # in main memory, for the many small arrays in long containers
_SMALL_BYTES = 1 << 16  # never worth a trip to the disk
_QUICK_ITEMS = 100_000  # a longer container is not compared between experiments, until it is seen to change
_QUICK_OBJECTS = 5000  # nor are the objects in a long container; and if they are more than this, not even then
_TRAINED = "a weight"  # in place of a path
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

_Undo = Callable[[], bool]  # returns whether anything had changed


class Snapshot:
    """Remembers `roots` and all they hold. `restore` works in place, any number of times.

    That covers weights, buffers, gradients, modes, hooks, optimizer and scheduler, and also plain attributes,
    closures, globals and private generators: a recurrent state kept on the model, or a dataset's own RandomState.
    `on_disk` keeps the weights and the optimizer's state in a temporary file.
    """

    def __init__(self, roots: Mapping[str, Any], on_disk: bool = False) -> None:
        self._undo: list[_Undo] = []
        self._rarely: dict[str, list[_Undo]] = {}  # by the path of the long container
        self._holders: list[Holder] = []
        self._regions: list[Region] = []
        self._watched: list[Holder] = []  # what a draw from an iterator may change
        self._shelf, self._bulk_room = Shelf(), _BULK_BYTES
        self.tapes: dict[str, Tape] = {}
        found = holdings(roots)
        trained = {id(tensor): tensor for held in found for tensor in _trained_tensors(held.value)}
        self.weights = list(trained.values())  # parameters, buffers and the optimizer's tensors
        self._iterators = {held.path: held.value for held in found if is_sealed_iterator(held.value)}
        self._outside = [held.path for held in found if is_outside(held.value) and not _is_output(held.value)]
        with _unobserved():
            for tensor in self.weights:
                self._keep_tensor(Holding(_TRAINED, tensor))
            for region in self._regions:
                self._copy(region, on_disk)
            first_plain = len(self._regions)
            for held in found:
                if id(held.value) not in trained:
                    self._keep(held)
            self._copy_smallest(self._regions[first_plain:])

    def restore(self, thorough: bool = False) -> None:
        """Large things that have not been seen to change get only a quick look, unless `thorough`."""
        with _unobserved():
            for undo in self._undo:
                undo()
            for region in self._regions:
                region.restore(thorough)
            for path, group in list(self._rarely.items()) if thorough else ():
                if sum(undo() for undo in group) and len(group) <= _QUICK_OBJECTS:
                    self._undo += self._rarely.pop(path)

    def unrestored(self) -> list[str]:
        """The paths of what has changed for good: arrays with no copy, and iterators that cannot go on as before."""
        with _unobserved():
            written = [region.path for region in self._regions if not region.is_copied and region.seems_changed()]
        return written + [path for path, tape in self.tapes.items() if tape.spoiled]

    def out_of_reach(self) -> list[str]:
        """The paths of files, queues and iterators that a step may read from, and that nothing rewinds."""
        return self._outside + [path for path in self._iterators if path not in self.tapes]

    def copying_on_write(self) -> AbstractContextManager[Any]:
        waiting = [region for region in self._regions if not region.is_copied]
        return CopyOnWrite(waiting, self._shelf) if waiting else nullcontext()

    def copy_what_numpy_writes(self, work: Callable[[], Any]) -> None:
        """NumPy tells nobody of a write. So this tries `work` with the arrays that have no copy made read-only."""
        waiting = [region for region in self._regions if isinstance(region.owner, np.ndarray) and not region.is_copied]
        waiting.sort(key=lambda region: -region.nbytes)
        while waiting and self._is_refused(work, [region.owner for region in waiting]):
            with _unobserved():  # the error does not say which it was
                waiting.pop().copy(self._shelf)

    @contextmanager
    def for_good(self) -> Iterator[None]:
        """What the body changes is no experiment, and will not be undone."""
        with _unobserved():
            before = [(holder, holder.read()) for holder in self._watched]
            unchanged = [region for region in self._regions if not region.seems_changed()]
        modes = [(tape, tape.watched) for tape in self.tapes.values()]
        for tape, _ in modes:
            tape.watched = None
        try:
            yield
        finally:
            for tape, watched in modes:
                tape.watched = watched
            with _unobserved():
                for holder, old in before:
                    if not holder.same(old, new := holder.read()):
                        holder.adopt(old, new)
                for region in filter(Region.seems_changed, unchanged):
                    region.adopt()

    @contextmanager
    def taping_iterators(self) -> Iterator[None]:
        """Puts tapes in the iterators' places. One that holds items for training stays there afterwards."""
        swappable = {id(value) for holder in self._holders for value in holder.saved} if self._iterators else ()
        made = {}
        for path, iterator in self._iterators.items():
            if isinstance(iterator, Tape):
                self.tapes[path] = iterator
            elif id(iterator) in swappable:
                self.tapes[path] = made[id(iterator)] = Tape(iterator)
        self._swap(made)
        outer = [(tape, tape.watched, tape.looping) for tape in self.tapes.values()]
        for tape in self.tapes.values():
            tape.watched, tape.thread = self._watched, threading.get_ident()
            self._undo.append(partial(_rewind, tape, tape.position))
        try:
            yield
        finally:
            for tape, watched, looping in outer:
                tape.watched, tape.looping = watched, looping
            self._swap({id(tape): tape.iterator for tape in made.values() if not tape.is_needed})

    def _is_refused(self, work: Callable[[], Any], arrays: list[Any]) -> bool:
        """Whether `work` fails for trying to write to one of the arrays."""
        locked = list(filter(_can_be_unlocked, arrays))
        views = [(array, array.view()) for array in arrays if not _can_be_unlocked(array)]
        for array in (*locked, *(view for _, view in views)):
            array.flags.writeable = False
        self._swap({id(array): view for array, view in views})
        try:
            work()
        except Exception as error:
            return "read-only" in str(error)
        finally:
            for array in sorted(locked, key=lambda array: isinstance(array.base, np.ndarray)):  # a base comes first
                array.flags.writeable = True
            self._swap({id(view): array for array, view in views})
            self.restore(thorough=True)
        return False

    def _swap(self, replacements: dict[int, Any]) -> None:
        for holder in self._holders if replacements else ():
            holder.swap(replacements)

    def _keep(self, held: Holding) -> None:
        value = held.value
        if isinstance(value, Tensor):
            self._keep_tensor(held)
        elif isinstance(value, np.ndarray):
            self._keep_array(held)
        elif isinstance(value, bytearray) and value:
            self._add(held, partial(_refill_bytes, value, bytes(value)) if len(value) <= _BYTES_COPIED else None)
        elif not (is_outside(value) or is_sealed_iterator(value)):
            for holder in _holders_in(value):
                is_long = len(holder.saved) > _QUICK_ITEMS
                self._add(held._replace(bulk=held.path) if is_long else held, holder.restore)
                self._holders.append(holder)
                if not (held.bulk or is_long):
                    self._watched.append(holder)

    def _add(self, held: Holding, undo: _Undo | None) -> None:
        if undo is not None:
            (self._rarely.setdefault(held.bulk, []) if held.bulk else self._undo).append(undo)

    def _keep_tensor(self, held: Holding) -> None:
        tensor = held.value
        self._add(held, holders.Entries(objects.attributes(tensor)).restore)
        for kind in TENSOR_HOOKS:
            self._add(held, holders.Hooks(tensor, kind).restore)
        if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
            return
        if is_dense(tensor) and not self._fits_in_bulk(held):
            self._add(held, _form_of(tensor))
            if tensor.numel():
                self._regions.append(Region(held.path, tensor))
        else:
            self._add(held, _clone_of(tensor, always=is_dense(tensor) or held.path == _TRAINED))
        if tensor.is_leaf and tensor.grad is not None:
            self._keep_tensor(held._replace(value=tensor.grad))

    def _keep_array(self, held: Holding) -> None:
        array = held.value
        if not (array.flags.writeable and array.size):
            return
        if array.dtype.hasobject or self._fits_in_bulk(held):
            held = held._replace(bulk=held.path) if array.size > _QUICK_ITEMS and not held.bulk else held
            self._add(held, partial(_refill_array, array, array.copy()))
        else:
            self._regions.append(Region(held.path, array))

    def _fits_in_bulk(self, held: Holding) -> bool:
        """A region costs more to set up than a small array does to copy, which counts where there are thousands."""
        if not held.bulk or held.value.nbytes > self._bulk_room:
            return False
        self._bulk_room -= held.value.nbytes
        return True

    def _copy_smallest(self, regions: list[Region]) -> None:
        total = 0
        for region in sorted(regions, key=lambda region: region.nbytes):
            total += region.nbytes
            if total <= _BYTES_COPIED:
                self._copy(region, on_disk=total > _BYTES_IN_MEMORY)
            else:
                region.watch()
            if total <= _BYTES_IN_MEMORY:
                self._watched.append(Bits(region))

    def _copy(self, region: Region, on_disk: bool) -> None:
        if on_disk and region.nbytes > _SMALL_BYTES:
            region.copy(self._shelf)
            region.watch()
        else:
            region.copy()


@contextmanager
def _unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        yield


def _holders_in(value: Any) -> Iterator[Holder]:
    if isinstance(value, type):
        yield holders.ClassAttributes(value, class_data)
    elif isinstance(value, GENERATORS):
        if not isinstance(value, random.SystemRandom):  # it has no state
            yield holders.RandomState(value)
    elif isinstance(value, CellType):
        yield holders.cell(value)
    else:
        if isinstance(value, FunctionType):
            yield from (holders.entry(namespace, name) for _, namespace, name in namespaces(value))
            if value.__defaults__:
                yield holders.Defaults(value)
        elif isinstance(value, dict):
            yield holders.Entries(value)
        elif isinstance(value, list | set | deque):
            yield holders.Items(value)
        elif isinstance(value, torch.optim.Optimizer):
            yield from map(holders.Entries, value.state.values())
        elif isinstance(value, nn.Module):  # a lazy module changes its class, and so does a parametrisation
            yield holders.class_of(value)
        if type(value).__dictoffset__:
            yield holders.Entries(objects.attributes(value))
        yield from (holders.slot(value, member) for member in slots_of(type(value)))


def _trained_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from (t for t in (*value._parameters.values(), *value._buffers.values()) if t is not None)
    elif isinstance(value, torch.optim.Optimizer):
        yield from (parameter for group in value.param_groups for parameter in group["params"])
        yield from (t for entry in value.state.values() for t in entry.values() if isinstance(t, Tensor))


def _form_of(tensor: Tensor) -> _Undo:
    """Puts back all but a dense tensor's values: its shape and storage, its gradient, and that it is a leaf."""
    data, was_leaf, requires_grad = tensor.data, tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if was_leaf else None

    def undo() -> bool:
        if was_leaf and not tensor.is_leaf and not tensor._is_view():  # something with a graph was written into it
            tensor.detach_()
        if was_leaf and tensor.is_leaf:
            tensor.data = data
            tensor.requires_grad_(requires_grad).grad = grad
        return False

    return undo


def _clone_of(tensor: Tensor, always: bool) -> _Undo:
    """For any kind of tensor. Unless `always`, it looks at the values only if torch has counted a write."""
    values, version = tensor.detach().to("cpu", copy=True), tensor._version
    was_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if was_leaf else None

    def undo() -> bool:
        nonlocal version
        suspect = always or tensor._version != version
        if changed := suspect and not (is_dense(tensor) and same_bits(tensor, values)):
            _overwrite(tensor, values)
        version = tensor._version
        if was_leaf and tensor.is_leaf and (requires_grad or tensor.requires_grad):
            tensor.requires_grad_(requires_grad).grad = grad
        return changed

    return undo


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if tensor.layout in _COMPRESSED:  # it takes a copy only of as many values as it has
        tensor.resize_as_sparse_(values.to(tensor.device))
    elif tensor.is_quantized or not (tensor.is_nested or tensor.shape == values.shape):
        tensor.data = values.to(tensor.device, copy=True)
    tensor.copy_(values)


def _refill_array(array: np.ndarray[Any, Any], saved: np.ndarray[Any, Any]) -> bool:
    if changed := array.shape == saved.shape and array.tobytes() != saved.tobytes():
        np.copyto(array, saved)
    return changed


def _refill_bytes(live: bytearray, saved: bytes) -> bool:
    if changed := live != saved:
        live[:] = saved
    return changed


def _is_output(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def _can_be_unlocked(array: np.ndarray[Any, Any]) -> bool:
    """NumPy will not make an array writeable again if its memory is another library's."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True


def _rewind(tape: Tape, position: int) -> bool:
    tape.position = position
    return False
