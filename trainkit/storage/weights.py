"""model.safetensors and its like: weights under the model's own names, for any program to load."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
import torch
from torch import Tensor, nn

from trainkit.data.tensors import is_dense
from trainkit.storage import codec, shards, store
from trainkit.storage.encoder import with_keys

_DESCRIPTIONS = "trainkit"  # the key in the file's metadata


class Packed(TypedDict):
    """What such a file holds."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    left_out: list[str]


def write(state: Mapping[str, Any], path: Path) -> None:
    """An entry that safetensors cannot hold is stored as its parts, such as `edges.indices` and `edges.values`."""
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


def write_packed(tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> None:
    with store.replacing(path) as staging:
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


def read(path: Path) -> dict[str, Any]:
    """The state_dict again."""
    reader, parts = shards.Reader([path]), set()

    def read_part(key: str) -> Tensor:
        parts.add(key)
        return reader(key)

    described = codec.decode(json.loads(reader.metadata.get(_DESCRIPTIONS, "{}")), read_part)
    return {name: reader(name) for name in reader.places if name not in parts} | described


def _is_supported(tensor: Tensor) -> bool:
    """Each version of safetensors knows more dtypes."""
    try:
        return is_dense(tensor) and bool(safetensors.torch.save({"": torch.empty(1, dtype=tensor.dtype)}))
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
