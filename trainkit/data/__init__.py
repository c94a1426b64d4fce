"""Turns the user's loader into numbered, seeded batches, dealt to ranks in windows."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from trainkit.data.indexed import IndexedSource
from trainkit.data.source import Batch, Position, Source, Window
from trainkit.data.stream import StreamSource
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks

__all__ = ["Batch", "IndexedSource", "Position", "Source", "StreamSource", "Window", "open_source"]


def open_source(loader: Any, ranks: Ranks, seed: int, split: str, skip: list[int] | None = None) -> Source:
    if type(loader).__module__.startswith("accelerate."):
        raise SettingsError(f"pass the {split} DataLoader itself, not one that Accelerate has prepared")
    if not hasattr(loader, "__iter__") or isinstance(loader, Tensor):
        raise SettingsError(f"{split}_loader is a {type(loader).__name__}; wrap the dataset in a DataLoader")
    # A subclass with its own __iter__ does something to its batches that we must not bypass.
    if type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset):
        return IndexedSource(loader, ranks, seed, split, skip or [])
    if skip:
        raise SettingsError("skip_samples needs a map-style dataset in a plain DataLoader: a stream has no indices")
    return StreamSource(loader, ranks, seed, split)
