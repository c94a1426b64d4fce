"""The ranks deal out one map-style dataset, so all must hold the same one."""

import itertools
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from trainkit.data.contents import checksum, glance
from trainkit.data.order import CHUNK
from trainkit.data.source import Source, length
from trainkit.findings import Code, SettingsError

_COMPARED = 64  # entries of each column

DATA_DIFFERS_BY_RANK = Code(
    "data-differs-by-rank",
    severity="warning",
    stage="training",
    means="each rank holds other samples in its map-style dataset. trainkit deals out the batches, so a rank uses only "
    "a part of what it holds.",
    measured="no sample is fetched. The ranks compare 64 entries of each tensor, array or list in the dataset that has "
    "an entry for every sample, and all of those that vary must differ. A file is compared by its name alone.",
    fix="give every rank the whole dataset, or wrap each rank's loader in an iterable, which is taken for its shard.",
    limits="data that each rank draws at random may be meant to differ. A dataset with no such column is not compared.",
    about_learning=False,
)


def agreed_order(source: Source, order: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """`order` itself, once its start has proved the same on all ranks."""
    head = list(itertools.islice(order, CHUNK))
    subset = source.dataset.indices if isinstance(source.dataset, Subset) else ()
    if source.ranks.differ(lambda: digest((head, list(itertools.islice(subset, CHUNK)), length(source.dataset)))):
        raise SettingsError(
            f"the {source.split} loader's dataset or sampler differs between ranks; trainkit deals out "
            "batches itself, so give every rank the same loader (a DistributedSampler is fine)"
        )
    return itertools.chain(head, order)


def compare_samples(source: Source) -> None:
    """Every rank must call it. Fetching would be surer, but may open files or move a generator of the dataset's."""
    if source.ranks.is_alone:
        return
    by_rank = source.ranks.gather([checksum(entries) for entries in _varying_entries(source.dataset)])
    columns = list(zip(*by_rank, strict=False))
    if columns and all(len(set(column)) > 1 for column in columns) and source.ranks.is_main:
        source.report_once(
            DATA_DIFFERS_BY_RANK.finding(
                f"The {source.split} dataset holds other samples on each rank. trainkit deals out its batches, so each "
                f"rank uses only 1/{source.ranks.size} of its own in an epoch.",
                help="Give every rank the whole dataset.",
            )
        )


def digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _varying_entries(dataset: Any, within: tuple[Any, ...] = ()) -> Iterator[tuple[int, ...]]:
    """For each column whose entries are not all alike, the checksums of some of them."""
    size = length(dataset)
    held = dataset.tensors if isinstance(dataset, TensorDataset) else getattr(dataset, "__dict__", {}).values()
    for value in (dataset, *held):
        if isinstance(value, Tensor | np.ndarray | list | tuple) and size and length(value) == size:
            if isinstance(dataset, Subset):  # its indices, which agreed_order has compared
                continue
            rows = [_fields(value[row]) for row in range(0, size, -(-size // _COMPARED))]
            yield from (column for column in zip(*rows, strict=False) if len(set(column)) > 1)
        elif isinstance(value, Dataset) and not any(value is outer for outer in (dataset, *within)):
            yield from _varying_entries(value, (*within, dataset))


def _fields(entry: Any) -> list[int]:
    fields = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, tuple) else [entry]
    # Each node may keep its copy of the files in a folder of its own.
    named = (os.path.basename(field) if isinstance(field, str | os.PathLike) else field for field in fields)
    return list(map(glance, itertools.islice(named, _COMPARED)))
