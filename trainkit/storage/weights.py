"""model.safetensors and its like: weights under the model's own names, for any program to load."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
import torch
from torch import Tensor, nn

from trainkit.parallel.sharding import is_sharded
from trainkit.parallel.values import is_dense
from trainkit.storage import codec, shards, store
from trainkit.storage.encoder import with_keys

_DESCRIPTIONS = "trainkit"  # the key in the file's metadata


class Packed(TypedDict):
    """What such a file holds."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    left_out: list[str]


def write(state: Mapping[str, Any], path: Path | None) -> None:
    """An entry that safetensors cannot hold is stored as its parts, such as `edges.indices` and `edges.values`.

    If the state is sharded, the other ranks must call it too, with no path.
    """
    if path is None and not any(map(is_sharded, state.values())):
        return
    encoder, tensors, descriptions = codec.Encoder(), dict[str, Tensor](), {}

    def store_part(key: str, name: str) -> str:
        tensors[name] = encoder.tensors[int(key)]
        return name

    for name, value in state.items():
        node = encoder(value)
        if isinstance(value, Tensor) and node["$"] in ("tensor", "complex", "bits") and _is_supported(value):
            tensors[name] = value
        else:
            descriptions[name] = with_keys(node, store_part, name)
    write_packed(tensors, {_DESCRIPTIONS: json.dumps(descriptions)} if descriptions else {}, path)


def write_packed(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path | None) -> None:
    with nullcontext() if path is None else store.replacing(path) as staging:
        if any(map(is_sharded, tensors.values())):
            shards.save_gathering(tensors, staging, metadata)
        elif staging is not None:
            shards.save(tensors, staging, metadata)


def mapped(path: Path, without: Collection[str]) -> Packed:
    """The tensors are the file's own pages, and so take no memory."""
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names if name not in without}
        return Packed(tensors=tensors, metadata=file.metadata() or {}, left_out=sorted({*names} - {*tensors}))


@contextmanager
def applied(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the model has these weights."""
    own = model.state_dict()
    own.update({k: v.to("cpu", copy=True) if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in own.items()})
    try:
        model.load_state_dict(state)
        yield
    finally:
        model.load_state_dict(own)


def read(path: Path, model: nn.Module | None = None) -> dict[str, Any]:
    """The state_dict again, sharded where the model is."""
    sharded = {name: p for name, p in model.named_parameters(remove_duplicate=False) if is_sharded(p)} if model else {}
    reader, parts = shards.Reader([path]), set()

    def read_part(key: str) -> Tensor:
        parts.add(key)
        return reader(key)

    described = codec.decode(json.loads(reader.metadata.get(_DESCRIPTIONS, "{}")), read_part)
    names = [name for name in reader.places if name not in parts]
    return {name: reader.spread(name, sharded[name]) if name in sharded else reader(name) for name in names} | described


def _is_supported(tensor: Tensor) -> bool:
    """Each version of safetensors knows more dtypes."""
    try:
        return is_dense(tensor) and bool(safetensors.torch.save({"": torch.empty(1, dtype=tensor.dtype)}))
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
