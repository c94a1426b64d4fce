"""Map-style datasets: every batch knows its indices and can be fetched on its own."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from trainkit.cluster import Cluster
from trainkit.data.order import CHUNK, Order
from trainkit.data.source import Batch, Position, Source, Window, length
from trainkit.findings import SettingsError
from trainkit.seeding import derive, reseed


@dataclass
class _Fetcher:
    """Fills in a Batch's data. An error travels in the batch, to be raised at the batch's own step."""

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
    """A plain TensorDataset's batch. Where a step is so short that our own costs show, this repays them."""
    if type(dataset) is TensorDataset and collate is default_collate:
        with suppress(Exception):  # the ordinary way takes any index, and names the one that fails
            if all(type(t) is torch.Tensor and t.is_contiguous() for t in dataset.tensors):
                rows = torch.tensor(indices)
                return [t.index_select(0, rows) for t in dataset.tensors]
    return []


class _Tickets:
    """The sampler of the workers' loader. It outlives an epoch, so that persistent workers do."""

    pending: Iterator[Batch] = iter(())

    def __iter__(self) -> Iterator[Batch]:
        return self.pending


class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], cluster: Cluster, seed: int, split: str, skip: list[int]) -> None:
        super().__init__(loader, cluster, seed, split)
        self.order = Order(loader, seed, split, cluster.size)
        self.skip = frozenset(skip)
        self._fetcher = _Fetcher(self.dataset, loader.collate_fn, self.order.batched, seed, f"{split}/fetch")
        self.worker_init.dataset = self.dataset
        self._tickets = _Tickets()
        self._worker_seeds = torch.Generator()
        self._workers: DataLoader[Batch] | None = None
        samples = length(self.dataset)
        if skip and samples is not None and max(skip) >= samples:
            raise SettingsError(f"skip_samples has {max(skip)}, but the dataset has {samples} samples")

    def batches_per_epoch(self) -> int | None:
        return length(self.order.sampler)

    def fetch(self, indices: list[Any], epoch: int = 0, number: int = 0) -> Batch:
        """These samples, fetched in this process with the seeds of batch `number`."""
        return self._fetcher[Batch(epoch, number, indices)]

    def tickets(self, epoch: int) -> Iterator[Batch]:
        """The epoch's batches on all ranks, without their data."""
        for number, indices in enumerate(self.order.draw(epoch)):
            if kept := self._kept(indices):
                yield Batch(epoch, number, kept)

    def load(self, tickets: Iterable[Batch], epoch: int = 0) -> Iterator[Batch]:
        """The batches with their data, through the loader's workers if it has any."""
        if not self.loader.num_workers and not (self.loader.pin_memory and self.cluster.device.type == "cuda"):
            return map(self._fetcher.__getitem__, tickets)
        self._tickets.pending = iter(tickets)
        self._worker_seeds.manual_seed(derive(self.seed, f"{self.split}/workers", epoch, self.cluster.rank)[3])
        if self._workers is None:
            self._workers = self._worker_loader()
        return map(_unwrap_error, self._workers)

    def peek(self, count: int) -> list[Batch]:
        self._set_epoch(0, self.dataset)
        try:
            return list(self.load(itertools.islice(self.tickets(0), count)))
        finally:
            self.close()

    def windows(self, start: Position, accumulate: int) -> Generator[Window, None, None]:
        self._set_epoch(start.epoch, self.dataset)
        plans, ahead = itertools.tee(self._plan(start, self._agreed_order(start.epoch), accumulate))
        loaded = self.load((ticket for plan in ahead for ticket in plan.batches), start.epoch)
        for tickets, size, after in plans:
            yield Window([next(loaded) for _ in tickets], size, after)

    def close(self) -> None:
        self._workers = None

    def order_matches(self, position: Position) -> bool:
        """Whether today's order has the same batch just before `position` as when that was saved."""
        return not position.batch or _digest(self._drawn(position.epoch, position.batch - 1)) == _digest(position.mark)

    def lost_samples(self, batch: Batch) -> bool:
        """Whether skip_samples took any out of this batch."""
        return bool(self.skip) and not self.skip.isdisjoint(self._drawn(batch.epoch, batch.number) or ())

    def _drawn(self, epoch: int, number: int) -> list[Any] | None:
        return next(itertools.islice(self.order.draw(epoch), number, None), None)

    def _plan(self, start: Position, order: Iterator[list[Any]], accumulate: int) -> Iterator[Window]:
        epoch, number = start.epoch, start.batch
        rank, ranks = self.cluster.rank, self.cluster.size
        order = itertools.islice(order, number, None)
        following = list(itertools.islice(order, accumulate * ranks))
        while group := following:
            following = list(itertools.islice(order, accumulate * ranks))
            tickets = [
                Batch(epoch, n, kept) for n, indices in enumerate(group, number) if (kept := self._kept(indices))
            ]
            number += len(group)
            after = Position(epoch, number, group[-1]) if following else Position(epoch + 1)
            yield Window(tickets[rank::ranks], len(tickets), after)

    def _kept(self, indices: list[Any]) -> list[Any]:
        return [index for index in indices if index not in self.skip] if self.skip else indices

    def _agreed_order(self, epoch: int) -> Iterator[list[Any]]:
        order = self.order.draw(epoch)
        if self.cluster.size == 1:
            return order
        head = list(itertools.islice(order, CHUNK))
        subset = list(self.dataset.indices[:CHUNK]) if isinstance(self.dataset, Subset) else None
        if len(set(self.cluster.gather(_digest((head, subset, length(self.dataset)))))) > 1:
            raise SettingsError(
                f"the {self.split} loader's dataset or sampler differs between ranks; trainkit deals out "
                "batches itself, so give every rank the same loader (a DistributedSampler is fine)"
            )
        return itertools.chain(head, order)

    def _worker_loader(self) -> DataLoader[Batch]:
        loader = self.loader
        return DataLoader(
            self._fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            generator=self._worker_seeds,
            worker_init_fn=self.worker_init,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory and self.cluster.device.type == "cuda",
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )


def _unchanged(batch: Any) -> Any:
    return batch


def _unwrap_error(batch: Batch) -> Batch:
    if isinstance(batch.error, ExceptionWrapper):
        try:
            batch.error.reraise()
        except Exception as error:
            return batch._replace(error=error)
    return batch


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
