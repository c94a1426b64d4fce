"""Fetches and collates one batch of a map-style dataset, in this process or in a loader's worker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._utils import ExceptionWrapper
from torch.utils.data import TensorDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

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
            data = _collated(self.collate, samples) if self.batched else self.collate(samples[0])
            return Batch(epoch, number, indices, data)
        except Exception as error:
            worker = get_worker_info()
            carried = ExceptionWrapper(where=f"in DataLoader worker {worker.id}") if worker else error
            return Batch(epoch, number, indices, None, carried, index)


def _collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Stacks tuples directly, which halves `default_collate`'s time. In a worker, that puts them in shared memory."""
    if collate is default_collate and default_collate_fn_map[Tensor] is collate_tensor_fn and not get_worker_info():
        with suppress(Exception):  # torch's own error is the one to show
            if type(samples[0]) is tuple:
                return [
                    torch.stack(field) if type(field[0]) is Tensor and field[0].is_contiguous() else collate(field)
                    for field in zip(*samples, strict=True)
                ]
    return collate(samples)


def _rows_at_once(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> list[Tensor]:
    """A fast path for a plain TensorDataset, which offsets our overhead on very short steps. Else empty."""
    if type(dataset) is TensorDataset and collate is default_collate:
        with suppress(Exception):  # the slow path takes any index, and names the one that fails
            if all(type(t) is Tensor and t.is_contiguous() for t in dataset.tensors):
                rows = torch.tensor(indices)
                return [t.index_select(0, rows) for t in dataset.tensors]
    return []
