"""A checkpoint's sharded tensors. Each rank writes its own rows, with torch's safetensors writer.

That comes first, on all ranks. One rank then writes the rest of the state, and moves those files in beside it.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit.findings import SettingsError
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.parallel.sharding import identity, is_sharded
from trainkit.storage import store
from trainkit.storage.codec import Encoded, Encoder

_FILE_BYTES = 32 << 20  # of one rank's rows. torch holds a file twice while it writes it
_STAGING = f".shards{store.PARTIAL}"


@contextmanager
def written(
    state: Mapping[str, Any], named: Mapping[str, Tensor], run_dir: Path, ranks: Ranks
) -> Iterator[dict[str, Any]]:
    """Yields the state with references in place of its sharded tensors, for `store.write`. Every rank must enter it.

    `named` has names for some. The others go by their path, which is the same on all ranks too.
    """
    assert isinstance(ranks, ProcessGroup)
    references, folder = _References(named), run_dir / _STAGING
    rest: dict[str, Any] = {key: references.taken_from(value, key) for key, value in state.items()}
    layout = {name: list(tensor.shape) for name, tensor in sorted(references.tensors.items())}
    if ranks.differ(lambda: json.dumps(layout)):
        raise RuntimeError("the ranks hold different sharded tensors; a callback must keep the same ones on all")
    ranks.on_main(lambda: _make_empty(folder))
    try:
        yield rest | {store.SHARDS: store.Files(folder, _save(references.tensors, folder, ranks))}
    finally:
        if ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def require_shared(run_dir: Path, ranks: Ranks) -> None:
    """Every rank must call it."""
    ranks.on_main(lambda: _make_empty(run_dir / _STAGING))
    unshared = ranks.anywhere(run_dir / _STAGING not in run_dir.iterdir())
    ranks.on_main((run_dir / _STAGING).rmdir)
    if unshared:
        raise SettingsError("with parallel=fsdp all ranks write checkpoints, so they must share run_dir's file system")


class _References:
    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names = {identity(tensor): name for name, tensor in named.items()}

    def taken_from(self, value: Any, path: str) -> Any:
        encoder = Encoder()
        node = encoder(value, path)
        if not any(map(is_sharded, encoder.tensors)):
            return value
        plain = {str(key): tensor for key, tensor in enumerate(encoder.tensors) if not is_sharded(tensor)}
        return Encoded(self._replaced(node, encoder.tensors, path), plain)

    def _replaced(self, node: Any, tensors: list[Tensor], path: str) -> Any:
        if isinstance(node, list):
            return [self._replaced(item, tensors, f"{path}.{index}") for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if node.get("$") == "dict":  # by its keys, since each rank may have filled it in another order
            items = [[key, self._replaced(item, tensors, f"{path}.{key}")] for key, item in node["items"]]
            rest = {name: part for name, part in node.items() if name != "items"}
            return self._replaced(rest | {"$": None}, tensors, path) | {"$": "dict", "items": items}
        if node.get("$") != "tensor":
            return {name: self._replaced(item, tensors, f"{path}.{name}") for name, item in node.items()}
        if not is_sharded(tensor := tensors[int(node["key"])]):
            return node
        name = self._names.setdefault(identity(tensor), path)
        self.tensors[name] = tensor
        return node | {"$": "sharded", "key": name, "shape": list(tensor.shape)}


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def _save(tensors: dict[str, Tensor], folder: Path, ranks: ProcessGroup) -> dict[str, int]:
    """Returns the checksums of all ranks' files."""
    from torch.distributed import checkpoint

    files, size = {}, 0
    for name, tensor in sorted(tensors.items()):
        files[name] = 1 + size // _FILE_BYTES
        size += tensor.nbytes // tensor.device_mesh.shape[-1]  # type: ignore[attr-defined]
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files or None, save_distributed=True)
    writer.sync_files = False  # `sealed` does, and allows for a file system that cannot
    result: dict[str, int] | OSError
    try:
        checkpoint.save(tensors, storage_writer=writer, process_group=ranks.group)
        result = {path.name: store.sealed(path) for path in folder.glob(f"shard-{ranks.rank + 1:05d}-*")}
    except checkpoint.CheckpointException as error:  # on every rank, and no Exception
        cause = next(iter(error.failures.values()))[0]
        raise cause from None
    except OSError as error:
        result = error
    checksums: dict[str, int] = {}
    for each in ranks.gather(result):
        if isinstance(each, OSError):
            raise each
        checksums |= each
    return checksums
