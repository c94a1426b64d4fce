"""Writes checkpoints and failure bundles atomically, so that none is half written. See docs/checkpoints.md."""

import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainkit.findings import SettingsError
from trainkit.storage import codec

FORMAT = 1
MANIFEST = "manifest.json"
PARTIAL = ".partial"
_SHARD_BYTES = 256 << 20  # bounds the host memory that saving from a GPU needs


class DamagedError(SettingsError):
    """A stored folder is incomplete, or its content has changed."""


def write(folder: Path, tree: Any, texts: Mapping[str, str], notes: Mapping[str, str] | None = None) -> None:
    """Writes, syncs, then renames. `texts` and `notes` are more files, by name. `notes` get no checksum."""
    staging = folder.with_name(f".{folder.name}.{os.getpid()}{PARTIAL}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        encoder = codec.Encoder()
        texts = {**texts, "state.json": json.dumps(encoder(tree))}
        for name, text in {**texts, **(notes or {})}.items():
            (staging / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        shards = []
        for number, shard in enumerate(_shards(encoder.tensors)):
            shards.append(f"tensors-{number}.safetensors")
            save_tensors(shard, staging / shards[-1])
        checksums = {name: _checksum(staging / name) for name in (*texts, *shards)}
        (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": checksums}, indent=1))
        for path in (*staging.iterdir(), staging):
            sync(path)
        staging.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def verify(folder: Path) -> None:
    """Checks the folder's format and checksums."""
    checksums = _manifest(folder)
    present = {path.name for path in folder.iterdir() if path.is_file()}
    for name in {"state.json", *checksums}:
        if name not in present:
            raise DamagedError(f"{folder} is damaged: {name} is missing")
        if _checksum(folder / name) != checksums.get(name):
            raise DamagedError(f"{folder} is damaged: {name} does not match its checksum")


def _manifest(folder: Path) -> dict[str, int]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, checksums = int(manifest["format"]), dict(manifest["crc32"])
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} is missing or unreadable") from None
    if version > FORMAT:
        raise SettingsError(f"{folder} has format {version}, but this trainkit reads up to {FORMAT}; upgrade it")
    return checksums


def read(folder: Path) -> Any:
    """The stored tree. Call `verify` first."""
    names = _manifest(folder)
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(folder / n, "pt")) for n in names if n.endswith(".safetensors")]
            holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118
            tree = json.loads((folder / "state.json").read_bytes())
            return codec.decode(tree, lambda key: holders[key].get_tensor(key))
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{folder} is damaged: {error}") from error


def remove(folder: Path) -> None:
    """Hides the folder first, so that a kill cannot leave half of it looking damaged."""
    hidden = folder.with_name(f".{folder.name}.removed{PARTIAL}")
    folder.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Saves any tensors, although safetensors takes only dense ones that share no memory."""
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().to_dense().cpu().contiguous()
        storage = dense.untyped_storage()
        shared = storage.data_ptr() in storages or storage.nbytes() != dense.nbytes
        separate[name] = dense.clone() if shared else dense
        storages.add(storage.data_ptr())
    try:
        save_file(separate, path, metadata={"format": "pt"})
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else errno.EIO, str(error), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path` atomically."""
    staging = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield staging
        sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staging:
        staging.write_text(text, encoding="utf-8")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _shards(tensors: list[Tensor]) -> Iterator[dict[str, Tensor]]:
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


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
