"""A batch's numeric fields as NumPy arrays, for measurements of the data."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.data import Batch, batches, has_values

Array = np.ndarray[Any, Any]
Fields = dict[str, Array]


class Rows(NamedTuple):
    """A batch's numeric fields, as arrays on the host."""

    batch: Batch
    fields: Fields
    size: int
    ids: list[Any] | None  # the dataset index of each row

    def has_rows(self, array: Array) -> bool:
        return array.ndim > 0 and len(array) == self.size and array.size > 0


def arrays(data: Any) -> Fields:
    found = {}
    for name, leaf in batches.leaves(data):
        if isinstance(leaf, Tensor) and has_values(leaf):
            leaf = leaf.detach().cpu().resolve_conj()
            if leaf.is_complex():
                leaf = torch.view_as_real(leaf)
            # NumPy has no bfloat16 or float8, and float16 overflows in sums.
            found[name] = (leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf).numpy()
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and leaf.size:
            found[name] = leaf
    return found


def rows_of(batch: Batch) -> Rows:
    fields, ids = arrays(batch.data), sample_ids(batch)
    sizes = [len(array) for array in fields.values() if array.ndim]
    if ids is not None and (len(ids) in sizes or not sizes):
        return Rows(batch, fields, len(ids), ids)
    return Rows(batch, fields, sizes[0] if sizes else 1, None)


def sample_ids(batch: Batch) -> list[Any] | None:
    """With batch_size=None, a dataset may take a whole list of indices as its index."""
    indices = batch.indices
    return indices[0] if indices and len(indices) == 1 and isinstance(indices[0], list) else indices
