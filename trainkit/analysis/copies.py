"""Copies of the memory behind tensors and arrays: in main memory, on disk, or not until the first write."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit.analysis.holders import Holder
from trainkit.data import tensors_in

_CHUNK_BYTES = 8 << 20
_SAMPLED_WORDS = 2048
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", "__idiv__", *(f"__i{name}__" for name in _OPERATORS)}


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are plain bytes in one storage. Those of a sparse tensor, or of a wrapper, are not."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or wraps)


class Shelf:
    """A temporary file with no name, which goes when the shelf does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def put(self, chunk: Tensor) -> int:
        """Returns where it lies."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="trainkit-", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        if self._file.write(chunk.cpu().numpy().data) != chunk.nbytes:
            raise OSError("the disk is full")
        return offset

    def get(self, offset: int, like: Tensor) -> Tensor:
        chunk = torch.empty_like(like, device="cpu")
        assert self._file is not None
        self._file.seek(offset)
        self._file.readinto(chunk.numpy().data)  # type: ignore[attr-defined]
        return chunk


class Region:
    """The memory that a dense tensor or an array spans. As bits it has no dtype, strides or NaN to go wrong."""

    def __init__(self, path: str, owner: Tensor | np.ndarray[Any, Any]) -> None:
        self.path, self.owner = path, owner
        self._values = owner.data if isinstance(owner, Tensor) else owner  # the owner may be resized or rebound
        self._version, self._chunks, self._shelf = self._writes(), list[Tensor | int](), Shelf()
        self._sample: Tensor | None = None
        self._written = False  # it has been found changed, so it is likely to be again
        words = self.words()
        self.device, self.start, self.nbytes = words.device, words.data_ptr(), words.nbytes

    @property
    def is_copied(self) -> bool:
        return bool(self._chunks)

    def words(self) -> Tensor:
        values = self._values
        if isinstance(values, Tensor):
            span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
            start, size = values.storage_offset() * values.itemsize, span * values.itemsize
            width = next(width for width in _WORDS if not (start % width or size % width))
            words = torch.empty(0, dtype=_WORDS[width], device=values.device)
            return words.set_(values.untyped_storage(), start // width, (size // width,), (1,))
        array = np.atleast_1d(np.asarray(values))
        array = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)]
        size = array.itemsize + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
        first = array[(slice(1),) * array.ndim].reshape(1).view(np.uint8)
        raw = np.lib.stride_tricks.as_strided(first, (size,), (1,))
        return torch.from_numpy(raw if size % 8 else raw.view(np.int64))

    def copy(self, shelf: Shelf | None = None) -> None:
        """To the shelf, if there is one and it has room, and otherwise to main memory."""
        self._chunks, self._shelf = [], shelf or self._shelf
        for chunk in self._split():
            try:
                self._chunks.append(shelf.put(chunk) if shelf else chunk.to("cpu", copy=True))
            except OSError:
                self._chunks.append(chunk.to("cpu", copy=True))
                shelf = None

    def watch(self) -> None:
        """Keeps a sample, which tells of most writes far sooner than a comparison of the whole."""
        self._sample = self._sampled()

    def adopt(self) -> None:
        """Takes the present values as those to come back to."""
        if self.is_copied:
            self.copy(self._shelf if isinstance(self._chunks[0], int) else None)
        if self._sample is not None:
            self.watch()
        self._version = self._writes()

    def seems_changed(self) -> bool:
        return self._writes() != self._version or not (self._sample is None or self._sample.equal(self._sampled()))

    def restore(self, thorough: bool = True) -> bool:
        """Returns whether it had changed. Unless `thorough`, a sample stands for the whole, if there is one."""
        if not self.is_copied or not (thorough or self._sample is None or self._written or self.seems_changed()):
            return False
        changed = False
        for live, kept in zip(self._split(), self._chunks, strict=False):
            saved = (self._shelf.get(kept, live) if isinstance(kept, int) else kept).to(live.device)
            if not live.equal(saved):  # writing to memory that has not changed could be refused: it may be read-only
                live.copy_(saved)
                changed = True
        self._version, self._written = self._writes(), self._written or changed
        return changed

    def _split(self) -> Sequence[Tensor]:
        words = self.words()
        return words.split(_CHUNK_BYTES // words.itemsize) if words.nbytes > _CHUNK_BYTES else [words]

    def _sampled(self) -> Tensor:
        words = self.words()
        return words[:: len(words) // _SAMPLED_WORDS | 1].to("cpu", copy=True)

    def _writes(self) -> int:
        return self.owner._version if isinstance(self.owner, Tensor) else 0


class Bits(Holder):
    """A small region as a place that a tape can watch."""

    def __init__(self, region: Region) -> None:
        self._region, self.saved = region, []

    def read(self) -> list[Any]:
        return [self._region.words().clone()]

    def write(self, state: list[Any]) -> None:
        self._region.words().copy_(state[0])

    def same(self, one: list[Any], other: list[Any]) -> bool:
        return bool(one[0].equal(other[0]))

    def adopt(self, before: list[Any], after: list[Any]) -> None:
        self._region.adopt()


class CopyOnWrite(TorchFunctionMode):
    """Copies a region just before torch first writes to it, be it through a view, `.data` or `from_numpy`."""

    def __init__(self, regions: Sequence[Region], shelf: Shelf) -> None:
        super().__init__()
        self._regions, self._shelf, self._process = regions, shelf, os.getpid()
        self._starts = np.array([region.start for region in regions], np.uint64)
        self._ends = self._starts + np.array([region.nbytes for region in regions], np.uint64)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _written_by(getattr(function, "__name__", ""), args, kwargs):
            self._before_writing(tensor)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            # Failures are told apart by their last frame, which must be the same with this mode as without.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def _before_writing(self, tensor: Tensor) -> None:
        # A loader's worker inherits this mode, but writes to memory of its own.
        if os.getpid() != self._process or not is_dense(tensor):
            return
        with torch._C.DisableTorchFunction():
            try:
                storage = tensor.untyped_storage()  # the whole, since all its views share one count of writes
                start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            except RuntimeError:  # it has no storage, as under vmap
                return
            for number in np.flatnonzero((self._starts < end) & (start < self._ends)).tolist():
                if not self._regions[number].is_copied:
                    self._regions[number].copy(self._shelf)


def _written_by(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
        yield from tensors_in(args[0] if args else kwargs)
    if "out" in kwargs:
        yield from tensors_in(kwargs["out"])
