"""Fetches numbered batches in worker processes, with the settings of the user's own loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader

from trainkit.data.source import Batch
from trainkit.data.workers import WorkerInit


class _Tickets:
    """The sampler of the workers' loader. It outlives an epoch, so that persistent workers do."""

    pending: Iterator[Batch] = iter(())

    def __iter__(self) -> Iterator[Batch]:
        return self.pending


class WorkerPool:
    def __init__(self, loader: DataLoader[Any], fetcher: Any, init: WorkerInit, pin_memory: bool) -> None:
        self._tickets, self._seeds = _Tickets(), torch.Generator()
        self._loader: DataLoader[Batch] = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            generator=self._seeds,
            worker_init_fn=init,
            num_workers=loader.num_workers,
            pin_memory=pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def load(self, tickets: Iterable[Batch], seed: int) -> Iterator[Batch]:
        self._tickets.pending = iter(tickets)
        self._seeds.manual_seed(seed)
        return map(_unwrap_error, self._loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _unwrap_error(batch: Batch) -> Batch:
    if isinstance(batch.error, ExceptionWrapper):
        try:
            batch.error.reraise()
        except Exception as error:
            return batch._replace(error=error)
    return batch
