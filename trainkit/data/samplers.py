"""We deal batches to ranks ourselves, so a sampler that gives each rank a shard must cover everything, unpadded."""

import copy
import itertools
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from trainkit.data.generators import generators_kept
from trainkit.data.source import length
from trainkit.findings import SettingsError

_RANK = ("rank", "global_rank", "process_index")
_RANK_COUNT = ("num_replicas", "world_size", "num_processes", "dp_size")
_SIZES = ("num_samples", "total_size")


def unsharded(sampler: Any, dataset: Any) -> Any:
    """A copy that covers all ranks' shards, or the sampler itself if there is none to make."""
    if isinstance(sampler, DistributedSampler):
        return _whole_distributed(sampler, dataset)
    inner = getattr(sampler, "sampler", None)
    if inner is not None and (whole_inner := unsharded(inner, dataset)) is not inner:
        whole = copy.copy(sampler)
        whole.sampler = whole_inner
        return whole
    counts = [getattr(sampler, name, None) for name in _RANK_COUNT]
    if any(isinstance(count, int) and count > 1 for count in counts) and (size := length(dataset)):
        # The names are only a convention, so the copy must prove itself. If it fails, the ranks' orders differ.
        with suppress(Exception):
            whole = _for_one_rank(sampler, size)
            shard, drawn = _draw(sampler, size), _draw(whole, size)
            if sorted(itertools.chain(*drawn)) == list(range(size)) and len(drawn) > len(shard):
                return whole
    return sampler


def _whole_distributed(sampler: Any, dataset: Any) -> Any:
    # Transformers' DistributedLengthGroupedSampler keeps the samples' lengths in place of the dataset.
    size = length(getattr(sampler, "dataset", getattr(sampler, "lengths", dataset))) or 0
    whole = _for_one_rank(sampler, size)
    if any(kind.__name__ == "DistributedSamplerWithLoop" for kind in type(sampler).__mro__):
        whole.batch_size = 1  # it repeats samples to fill the last batch of this size
    if type(sampler).__iter__ is not DistributedSampler.__iter__ and getattr(sampler, "num_replicas", 2) > 1:
        drawn = len(_draw(whole, size))
        if 1 < drawn < size and drawn <= len(_draw(sampler, size)) + 1:
            raise SettingsError(
                f"{type(sampler).__name__} gives one shard even with num_replicas=1. trainkit deals out batches "
                "itself, so give every rank the same sampler, over the whole dataset"
            )
    return whole


def _for_one_rank(sampler: Any, size: int) -> Any:
    whole = copy.copy(sampler)
    for names, value in ((_RANK, 0), (_RANK_COUNT, 1), (_SIZES, size)):
        vars(whole).update({name: value for name in names if name in vars(whole)})
    return whole


def _draw(sampler: Any, size: int) -> list[list[Any]]:
    """Just over `size` items at most, each as a list of indices. Draws from a copy, which may count the epochs."""
    with generators_kept(torch.device("cpu")):
        items = itertools.islice(copy.copy(sampler), size + 1)
        return [list(item) if length(item) is not None else [item] for item in items]
