"""The safetensors files of a checkpoint. A tensor is read when it is asked for, straight to where it belongs."""

import errno
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainkit.data.tensors import memory_of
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


class Reader:
    """safetensors' own reader maps a file, whose pages then count as the process's memory beside their copies."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.metadata: dict[str, str] = {}
        self.places: dict[str, tuple[Path, int, torch.dtype, list[int]]] = {}
        for path in paths:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self.metadata |= header.pop("__metadata__", {})
                start = file.tell()
            for key, entry in header.items():
                self.places[key] = path, start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], entry["shape"]

    def __call__(self, key: str, into: Tensor | None = None) -> Tensor:
        """A new tensor, or `into` if the stored one has its shape and dtype."""
        path, offset, dtype, shape = self.places[key]
        if into is not None and (into.dtype, list(into.shape)) != (dtype, shape):
            into = None
        direct = into is not None and into.is_cpu and into.is_contiguous()
        tensor = into if into is not None and direct else torch.empty(shape, dtype=dtype, device="cpu")
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(memory_of(tensor)) != tensor.nbytes:
                raise OSError(errno.EIO, "it ends too soon", str(path))
        return tensor if into is None else into.copy_(tensor)

    def shape(self, key: str) -> list[int]:
        return self.places[key][3]
