"""Writes checkpoints and failure bundles atomically, so that none is half written. See docs/checkpoints.md."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.findings import SettingsError
from trainkit.storage import codec, mounts, shards

FORMAT = 2
MANIFEST = "manifest.json"
PARTIAL = ".partial"
SHARDS = "shard files"  # the entry of a state that has its Files


class Files(NamedTuple):
    """Those that the ranks have written already."""

    folder: Path
    checksums: dict[str, int]


class DamagedError(SettingsError):
    """A stored folder is incomplete, or its content has changed."""


def write(folder: Path, tree: Any, texts: Mapping[str, str], notes: Mapping[str, str] | None = None) -> None:
    """Writes, syncs, then renames. `texts` and `notes` are more files, by name. `notes` get no checksum."""
    staging = folder.with_name(f".{folder.name}.{os.getpid()}{PARTIAL}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        encoder, ready = codec.Encoder(), Files(staging, {})
        if isinstance(tree, dict) and SHARDS in tree:
            ready, tree = tree[SHARDS], {key: value for key, value in tree.items() if key != SHARDS}
        texts = {**texts, "state.json": json.dumps(encoder(tree))}
        for name, text in {**texts, **(notes or {})}.items():
            (staging / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        files = {f"tensors-{number}.safetensors": shard for number, shard in enumerate(shards.divide(encoder.tensors))}
        for name, shard in files.items():
            shards.save(shard, staging / name)
        checksums = {name: _checksum(staging / name) for name in (*texts, *files)} | ready.checksums
        (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "crc32": checksums}, indent=1))
        for path in staging.iterdir():
            mounts.sync(path)
        for name in ready.checksums:
            (ready.folder / name).rename(staging / name)
        mounts.sync(staging)
        staging.rename(folder)
        mounts.sync(folder.parent)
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


def read(folder: Path) -> codec.Stored:
    """The stored tree. Call `verify` first. Its tensors stay in their files until they are asked for."""
    names = _manifest(folder)
    try:
        tensors = shards.Reader(folder / name for name in names if name.endswith(".safetensors"))
        return codec.Stored(json.loads((folder / "state.json").read_bytes()), tensors)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder} is damaged: {error}") from error


def remove(folder: Path) -> None:
    """Hides the folder first, so that a kill cannot leave half of it looking damaged."""
    hidden = folder.with_name(f".{folder.name}.removed{PARTIAL}")
    folder.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path` atomically."""
    staging = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield staging
        mounts.sync(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staging:
        staging.write_text(text, encoding="utf-8")


def sealed(path: Path) -> int:
    """Makes a file durable, and returns its checksum."""
    mounts.sync(path)
    return _checksum(path)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
