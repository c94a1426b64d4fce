"""The safetensors files of a checkpoint. A tensor is read when it is asked for, straight to where it belongs."""

import errno
import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainkit.parallel import sharding
from trainkit.parallel.values import memory_of
from trainkit.storage import mounts
from trainkit.storage.tensor_kinds import PLAIN_DTYPES

_SHARD_BYTES = 256 << 20  # bounds the host memory that saving from a GPU needs
_DTYPES = PLAIN_DTYPES | {  # format 1 holds whatever safetensors took
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}


def divide(tensors: list[Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for number, tensor in enumerate(tensors):
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[str(number)] = tensor
        size += tensor.nbytes
    if shard:
        yield shard


def save(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Saves views and tied tensors too, although safetensors takes only those that share no memory."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = dense.untyped_storage()
        shared = storage.data_ptr() in storages or storage.nbytes() != dense.nbytes
        separate[name] = dense.clone() if shared else dense
        storages.add(storage.data_ptr())
    try:
        save_file(separate, path, metadata={**(metadata or {}), "format": "pt"})
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else errno.EIO, str(error), str(path)) from error
    mounts.chmod(path, path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def save_gathering(tensors: Mapping[str, Tensor], path: Path | None, metadata: Mapping[str, str]) -> None:
    """One file of whole tensors, from sharded ones. Every rank must call it, and one gives the path.

    safetensors takes all tensors at once. This writes its format by hand, so that it holds only one at a time.
    """
    names, header, end = {dtype: name for name, dtype in _DTYPES.items()}, dict[str, Any](), 0
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))  # which keeps each aligned
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header | {"__metadata__": {**metadata, "format": "pt"}}).encode()
    text += b" " * (-len(text) % 8)
    wholes = (sharding.whole(tensor) for _, tensor in ordered)
    try:
        if path is not None:
            with path.open("wb") as file:
                file.write(len(text).to_bytes(8, "little") + text)
                for values in wholes:
                    file.write(memory_of(values := values.detach().cpu().resolve_conj().contiguous()))
    finally:  # after a failed write too, since the other ranks wait in each gather
        deque(wholes, maxlen=0)


class _Piece(NamedTuple):
    """Some rows of a tensor, or all."""

    path: Path
    offset: int  # in the file
    first_row: int
    dtype: torch.dtype
    shape: list[int]


class Reader:
    """safetensors' own reader maps a file, whose pages then count as the process's memory beside their copies."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.metadata: dict[str, str] = {}
        self.places: dict[str, list[_Piece]] = {}
        for path in paths:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                metadata, start = header.pop("__metadata__", {}), file.tell()
            corners = json.loads(metadata.pop("DCP_SHARDING_INFO", "{}"))  # as torch's writer notes them
            self.metadata |= metadata
            for key, entry in header.items():
                first_row = corners[key]["saved_offsets"][0] if key in corners else 0
                offset, dtype = start + entry["data_offsets"][0], _DTYPES[entry["dtype"]]
                self.places.setdefault(key, []).append(_Piece(path, offset, first_row, dtype, entry["shape"]))

    def __call__(self, key: str, into: Tensor | None = None) -> Tensor:
        """A new tensor, or `into` if the stored one has its shape and dtype. If that is sharded, so is the result."""
        dtype, shape = self.places[key][0].dtype, self.shape(key)
        if into is None or (into.dtype, list(into.shape)) != (dtype, shape):
            return self.spread(key, into) if sharding.is_sharded(into) else self._rows(key, 0, shape)
        rows = sharding.local(into).detach()
        first = sharding.own_rows(into).start if sharding.is_sharded(into) else 0
        rows.copy_(self._rows(key, first, rows.shape, rows if rows.is_cpu and rows.is_contiguous() else None))
        return into

    def spread(self, key: str, like: Any) -> Tensor:
        """A new tensor that is sharded as `like` is. Only this rank's rows are read."""
        length, *rest = self.shape(key)
        own = sharding.own_rows(like, length)
        return sharding.from_rows(self._rows(key, own.start, [own.stop - own.start, *rest]), [length, *rest], like)

    def shape(self, key: str) -> list[int]:
        first, *others = self.places[key]
        return [sum(piece.shape[0] for piece in (first, *others)), *first.shape[1:]] if others else first.shape

    def _rows(self, key: str, first: int, shape: Sequence[int], into: Tensor | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=self.places[key][0].dtype, device="cpu") if into is None else into
        row = math.prod(shape[1:]) * tensor.itemsize
        start, end = first * row, first * row + tensor.nbytes  # in the whole tensor's bytes
        for piece in self.places[key]:
            begins = piece.first_row * row
            low, high = max(start, begins), min(end, begins + math.prod(piece.shape) * tensor.itemsize)
            if low < high:
                with piece.path.open("rb") as file:
                    file.seek(piece.offset + low - begins)
                    if file.readinto(memory_of(tensor).cast("B")[low - start : high - start]) != high - low:
                        raise OSError(errno.EIO, "it ends too soon", str(piece.path))
        return tensor
