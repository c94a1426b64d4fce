"""Fetches and collates one batch of a map-style dataset, in this process or in a loader's worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from trainkit.data.seeding import reseed
from trainkit.data.source import Batch


@dataclass
class Fetcher:
    """Fills in a Batch's data. An error is stored in the batch, so that it is raised at that batch's step."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    seed: int
    purpose: str

    def __getitem__(self, batch: Batch) -> Batch:
        epoch, number, indices = batch[:3]
        assert indices is not None
        reseed(self.seed, self.purpose, epoch, number)
        dataset, index = self.dataset, None
        if self.batched and (rows := _rows_at_once(dataset, self.collate, indices)):
            return Batch(epoch, number, indices, rows)
        try:
            if self.batched and getattr(dataset, "__getitems__", None):
                samples = dataset.__getitems__(indices)
            else:
                samples = []
                for index in indices:
                    samples.append(dataset[index])
                index = None
            return Batch(epoch, number, indices, self.collate(samples if self.batched else samples[0]))
        except Exception as error:
            worker = get_worker_info()
            carried = ExceptionWrapper(where=f"in DataLoader worker {worker.id}") if worker else error
            return Batch(epoch, number, indices, None, carried, index)


def _rows_at_once(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> list[torch.Tensor]:
    """A fast path for a plain TensorDataset, which offsets our overhead on very short steps. Else empty."""
    if type(dataset) is TensorDataset and collate is default_collate:
        with suppress(Exception):  # the slow path takes any index, and names the one that fails
            if all(type(t) is torch.Tensor and t.is_contiguous() for t in dataset.tensors):
                rows = torch.tensor(indices)
                return [t.index_select(0, rows) for t in dataset.tensors]
    return []
