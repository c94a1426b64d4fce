"""Map-style datasets: every batch knows its indices and can be fetched on its own."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainkit.data.agreement import agreed_order, compare_samples
from trainkit.data.fetching import Fetcher
from trainkit.data.order import Order
from trainkit.data.seeding import derive
from trainkit.data.source import Batch, Position, Source, Window, length
from trainkit.data.workers import WorkerPool
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks


class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], ranks: Ranks, seed: int, split: str, skip: list[int]) -> None:
        super().__init__(loader, ranks, seed, split)
        self.order = Order(loader, seed, split, shared=not ranks.is_alone)
        self.skip = frozenset(skip)
        self._fetcher = Fetcher(self.dataset, loader.collate_fn, self.order.batched, seed, f"{split}/fetch")
        self.worker_init.dataset = self.dataset
        self._workers: WorkerPool | None = None
        self._compared = False
        samples = length(self.dataset)
        if skip and samples is not None and max(skip) >= samples:
            raise SettingsError(f"skip_samples has {max(skip)}, but the dataset has {samples} samples")

    def batches_per_epoch(self) -> int | None:
        return length(self.order.sampler)

    def fetch(self, indices: list[Any], epoch: int = 0, number: int = 0) -> Batch:
        """These samples, fetched in this process with the seeds of batch `number`."""
        return self._fetcher[Batch(epoch, number, indices)]

    def tickets(self, epoch: int) -> Iterator[Batch]:
        """The epoch's batches on all ranks. A ticket is a batch with its indices, whose data is not loaded yet."""
        for number, indices in enumerate(self.order.draw(epoch)):
            if kept := self._kept(indices):
                yield Batch(epoch, number, kept)

    def load(self, tickets: Iterable[Batch], epoch: int = 0) -> Iterator[Batch]:
        """The batches with their data, through the loader's workers if it has any."""
        pin_memory = self.loader.pin_memory and self.ranks.device.type not in ("cpu", "mps")
        if not self.loader.num_workers and not pin_memory:
            return map(self._fetcher.__getitem__, tickets)
        self._workers = self._workers or WorkerPool(self, self._fetcher, pin_memory)
        return self._workers.load(tickets, derive(self.seed, f"{self.split}/workers", epoch, self.ranks.rank)[3])

    def objects(self) -> dict[str, Any]:
        prefix = "" if self.split == "train" else f"{self.split}_"
        held = {"dataset": self.dataset, "sampler": self.order.sampler, "collate_fn": self.loader.collate_fn}
        return {prefix + name: value for name, value in held.items()}

    def peek(self, count: int) -> list[Batch]:
        self.set_epoch(0)
        try:
            return list(self.load(itertools.islice(self.tickets(0), count)))
        finally:
            self.close()

    def windows(self, start: Position, accumulate: int) -> Generator[Window, None, None]:
        with self.sparing():
            self.set_epoch(start.epoch)
            self._fetcher.collate = self.loader.collate_fn  # a callback may have changed it
            order = agreed_order(self, self.order.draw(start.epoch))
            if not self._compared:
                self._compared = True
                compare_samples(self)
            plans, ahead = itertools.tee(self._plan(start, order, accumulate))
            loaded = self.load((ticket for plan in ahead for ticket in plan.batches), start.epoch)
            for tickets, size, after in plans:
                yield Window([next(loaded) for _ in tickets], size, after)

    def close(self) -> None:
        self._workers = None

    def has_skipped_samples(self, batch: Batch) -> bool:
        return bool(self.skip) and not self.skip.isdisjoint(self.order.batch(batch.epoch, batch.number) or ())

    def _plan(self, start: Position, order: Iterator[list[Any]], accumulate: int) -> Iterator[Window]:
        epoch, number = start.epoch, start.batch
        rank, ranks = self.ranks.rank, self.ranks.size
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
