"""model.safetensors: the final weights under the model's own names, for any program to load."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainkit.data.tensors import is_dense
from trainkit.storage import codec, shards
from trainkit.storage.encoder import with_keys

_DESCRIPTIONS = "trainkit"  # the key in the file's metadata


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
    shards.save(tensors, path, {_DESCRIPTIONS: json.dumps(descriptions)} if descriptions else None)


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
