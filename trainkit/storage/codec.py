"""A tree of Python values as JSON and tensors. `encoder.py` splits it, and `decoder.py` joins it again."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from trainkit.parallel.sharding import spread_like
from trainkit.storage.decoder import Decoder, Unsaved
from trainkit.storage.encoder import Encoded, Encoder

__all__ = ["Decoder", "Encoded", "Encoder", "Stored", "Unsaved", "decode"]


def decode(node: Any, tensors: Any) -> Any:
    """The tree again. `tensors` gives a stored tensor by its key."""
    return Decoder(tensors)(node)


class Stored(Mapping[str, Any]):
    """A stored dictionary. An entry is decoded each time that it is asked for, so the rest takes no memory."""

    def __init__(self, nodes: dict[str, Any], tensors: Any) -> None:
        self.nodes, self.tensors = nodes, tensors

    @classmethod
    def of(cls, tree: Mapping[str, Any]) -> "Stored":
        """`tree` as it would be read back from a file. A tensor is copied only when it is read."""
        if isinstance(tree, Stored):
            return tree
        encoder = Encoder()
        return cls(encoder(dict(tree)), _InMemory(encoder.tensors))

    def __getitem__(self, key: str) -> Any:
        return decode(self.nodes[key], self.tensors)

    def __contains__(self, key: object) -> bool:
        return key in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)


class _InMemory:
    """Reads as `shards.Reader` does."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def __call__(self, key: str, into: Tensor | None = None) -> Tensor:
        return self._tensors[int(key)].clone()

    def spread(self, key: str, like: Tensor) -> Tensor:
        return spread_like(self(key), like)

    def shape(self, key: str) -> list[int]:
        return list(self._tensors[int(key)].shape)
