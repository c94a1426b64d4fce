"""What a dataset can say about its samples: their files, and the names of their classes."""

import bisect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from trainkit.data.source import length

_MAX_WRAPPERS = 10


def file_of(dataset: Any, index: Any) -> str | None:
    """The file that a sample comes from. Looks for an attribute that lists one file name for each sample."""
    size = length(dataset)
    if not isinstance(index, int | np.integer) or size is None or not 0 <= index < size:
        return None
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, int(dataset.indices[int(index)]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return file_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    attributes = list(getattr(dataset, "__dict__", {}).values())
    folders = [value for value in attributes if isinstance(value, str | os.PathLike) and os.path.isdir(value)]
    for value in attributes:
        if length(value) != size:
            continue
        if isinstance(value, Dataset) and value is not dataset:  # a wrapper that adds a transform
            found = file_of(value, index)
        else:
            found = _file_in(value[int(index)], folders) if isinstance(value, Sequence | np.ndarray) else None
        if found:
            return found
    return None


def _file_in(entry: Any, folders: list[Any]) -> str | None:
    if isinstance(entry, dict):
        entry = list(entry.values())
    for part in entry if isinstance(entry, tuple | list) else [entry]:
        if isinstance(part, os.PathLike):
            return os.fsdecode(part)
        if isinstance(part, str):
            for path in (part, *(os.path.join(folder, part) for folder in folders)):
                if os.path.isfile(path):
                    return path
    return None


def class_names(dataset: Any) -> list[str]:
    """Its `classes`, looking through Subset, ConcatDataset and other wrappers. Empty if it has none."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(classes := getattr(dataset, "classes", None), list | tuple | np.ndarray):
            return [str(name) for name in classes]
        dataset = dataset.datasets[0] if isinstance(dataset, ConcatDataset) else getattr(dataset, "dataset", None)
    return []
