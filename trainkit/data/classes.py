"""Finds the names of a dataset's classes."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

_MOST_WRAPPERS = 10


def class_names(dataset: Any) -> list[str]:
    """Its `classes`, looking through Subset, ConcatDataset and other wrappers. Empty if it has none."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(classes := getattr(dataset, "classes", None), list | tuple | np.ndarray):
            return [str(name) for name in classes]
        dataset = dataset.datasets[0] if isinstance(dataset, ConcatDataset) else getattr(dataset, "dataset", None)
    return []
