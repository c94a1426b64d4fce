"""How many samples a batch holds. Its first tensor may hold points or time steps, so the loader is asked first."""

from collections.abc import Sequence
from typing import Any

from trainkit.data import Batch, IndexedSource, Source, leaves, row_count, tensors

Axis = tuple[str, int]  # a field of the batch, and the dimension in which it has an entry for each sample


def sample_count(batch: Batch, source: Source | None) -> int:
    axis = source and source.sample_axis
    shapes = {name: tensor.shape for name, tensor in tensors(batch.data).items()}
    if source is not None and source.batch_size == 1:
        # A collate_fn may unwrap an item that is a whole batch.
        if any(shape[:1] in ((), (1,)) for shape in shapes.values()):
            return 1
    elif isinstance(source, IndexedSource) and source.order.batched and batch.indices:
        if not _has_lost_samples([shape for shape in shapes.values() if shape], len(batch.indices)):
            return len(batch.indices)
    elif axis and len(shape := shapes.get(axis[0], ())) > axis[1]:
        return max(shape[axis[1]], 1)
    return max(row_count(batch.data) if shapes else _rows_without_tensors(batch.data), 1)


def sample_axis(first: Batch, source: Source) -> Axis | None:
    """Where a stream's samples lie, if its first batch shows it. That one is full, unless it is the only one."""
    if isinstance(source, IndexedSource) or source.batch_size in (None, 1):
        return None
    shapes, full = {name: t.shape for name, t in tensors(first.data).items() if t.ndim}, (source.batch_size,)
    by_row = next(((name, 0) for name, shape in shapes.items() if shape[:1] == full), None)
    by_column = shapes and all(shape[1:2] == full for shape in shapes.values())
    return by_row or ((next(iter(shapes)), 1) if by_column else None)


def _rows_without_tensors(data: Any) -> int:
    """The length of its first column of texts or array, or else of the batch as a list of samples."""
    columns = (leaf for _, leaf in leaves(data) if isinstance(leaf, list | tuple) or getattr(leaf, "ndim", None))
    return len(next(columns, data if isinstance(data, list) else ()))


def _has_lost_samples(shapes: Sequence[Sequence[int]], fetched: int) -> bool:
    """Whether a collate_fn has dropped some: all tensors have the same rows, and too few."""
    if len({shape[0] for shape in shapes}) != 1 or (rows := shapes[0][0]) >= fetched:
        return False
    time_first = all(fetched in shape[1:] for shape in shapes)
    joined = rows == 1 and all(len(shape) > 1 for shape in shapes)  # as when sequences are packed into one
    return not (time_first or joined)
