"""State that differs from rank to rank. The ranks compare checksums, and only what differs is sent and stored."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.data import fingerprint
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.sharding import is_sharded
from trainkit.storage.encoder import Encoded, Encoder, with_keys

_SAMPLE = 4096  # values
# The entries of a checkpoint to which a section adds. It replaces any other.
_MERGED = ("model", "buffers", "parts", "held_optimizers")


def differing(ranks: Ranks, sections: Mapping[str, Any]) -> list[str]:
    """A quick look, which reads only a sample of each large tensor. Every rank must call it."""
    everyone = ranks.gather({name: _digest(_by_content(tree, name, sampled=True)) for name, tree in sections.items()})
    return sorted({name for digests in everyone for name in digests if digests[name] != everyone[0].get(name)})


def collect(ranks: Ranks, sections: Mapping[str, Any]) -> dict[str, dict[str, Encoded]]:
    """By rank, the sections that differ from the first rank's. Every rank must call it, and the first gets them."""
    own = {name: _by_content(tree, name) for name, tree in sections.items()}
    digests = {name: _digest(section) for name, section in own.items()}
    held = {key: tensor for section in own.values() for key, tensor in section.tensors.items()}
    first, known = ranks.gather((digests, set(held)) if ranks.is_main else None)[0] or ({}, set())
    changed = {name: section for name, section in own.items() if digests[name] != first.get(name)}
    packed = {key: _packed(held[key]) for section in changed.values() for key in section.tensors if key not in known}
    everyone = ranks.gather(({name: section.node for name, section in changed.items()}, packed))
    found = {}
    for rank, (nodes, sent) in enumerate(everyone):
        if nodes:
            tensors = held | {key: raw.view(dtype).view(shape) for key, (raw, dtype, shape) in sent.items()}
            found[str(rank)] = {name: Encoded(node, tensors) for name, node in nodes.items()}
    return found


def merged(tree: Mapping[str, Any], *sections: Mapping[str, Any]) -> dict[str, Any]:
    whole = dict(tree)
    for section in sections:
        whole |= {key: whole.get(key, {}) | value if key in _MERGED else value for key, value in section.items()}
    return whole


def for_rank(nodes: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """A checkpoint as this rank had it. With another number of ranks, each gets the first one's."""
    saved = nodes.get("by_rank")
    if not saved or saved["count"] != ranks.size:
        return nodes
    own = saved["ranks"].get(str(ranks.rank), {})
    if "model" in own:  # the first rank may have made buffers that this one had not
        made = nodes["buffers"]["model"]["buffers"]
        nodes = nodes | {"model": {name: node for name, node in nodes["model"].items() if name not in made}}
    return merged(nodes, *own.values())


def _by_content(tree: Any, name: str, sampled: bool = False) -> Encoded:
    """With keys that are the same on all ranks for the same tensor."""
    encoder = Encoder()
    node = encoder(tree)
    numbers = itertools.count()

    def key_of(tensor: Tensor) -> str:
        if is_sharded(tensor):  # it is one and the same on all ranks, though their rows differ
            return f"{name} {next(numbers)}"
        return f"{tensor.dtype} {list(tensor.shape)} {fingerprint(_sample(tensor) if sampled else tensor)}"

    keys = list(map(key_of, encoder.tensors))
    return Encoded(with_keys(node, lambda key, _: keys[int(key)]), dict(zip(keys, encoder.tensors, strict=True)))


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLE | 1]


def _digest(section: Encoded) -> bytes:
    return hashlib.sha256(json.dumps(section.node).encode()).digest()


def _packed(tensor: Tensor) -> tuple[Tensor, torch.dtype, torch.Size]:
    """As bytes of its own: pickling a view would send all that it is a view of, and float8 cannot be pickled."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return copy.view(-1).view(torch.uint8), tensor.dtype, tensor.shape
