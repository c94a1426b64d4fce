"""What the trainer sees of the data, whichever kind of dataset is behind it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from trainkit.data.batches import clone
from trainkit.data.epochs import Epoch, left_alone
from trainkit.data.workers import WorkerInit
from trainkit.findings import Finding
from trainkit.parallel.ranks import Ranks


class Position(NamedTuple):
    """The next batch to train on. Batches are numbered over all ranks, from 0 in each epoch."""

    epoch: int = 0
    batch: int = 0
    mark: Any = None  # for a resume: the previous batch's indices, or a stream's state


class Batch(NamedTuple):
    epoch: int
    number: int
    indices: list[Any] | None  # None for a stream
    data: Any = None
    error: Any = None  # in place of data; an ExceptionWrapper on its way from a worker
    failed_index: Any = None  # the sample that was being loaded, where that is known

    def copy(self) -> Batch:
        """A copy whose data a step may change in place."""
        return self._replace(data=clone(self.data))


class Window(NamedTuple):
    """One rank's share of the batches of one update."""

    batches: list[Batch]
    size: int  # batches on all ranks together
    after: Position


class Source(ABC):
    def __init__(self, loader: Any, ranks: Ranks, seed: int, split: str) -> None:
        self.loader, self.ranks, self.seed, self.split = loader, ranks, seed, split
        self.dataset: Any = getattr(loader, "dataset", loader)
        self.worker_init = WorkerInit(getattr(loader, "worker_init_fn", None))
        self.epoch = Epoch(self.dataset, seed, getattr(loader, "persistent_workers", False))
        self.training: Source | None = None  # of a validation source: the one whose data it must not move
        self.report_once: Callable[[Finding], None] = lambda finding: None  # set while it trains
        self.sample_axis: tuple[str, int] | None = None  # in a validation stream's batches: a field and its dimension
        batcher = getattr(loader, "batch_sampler", None)
        self.batch_size: int | None = getattr(loader if batcher is None else batcher, "batch_size", None)

    @abstractmethod
    def windows(self, start: Position, accumulate: int) -> Generator[Window, None, None]:
        """The rest of the epoch. Every rank must iterate it."""

    @abstractmethod
    def peek(self, count: int) -> list[Batch]:
        """Copies of up to `count` batches from the start of the first epoch. Needs no other rank."""

    def batches_per_epoch(self) -> int | None:
        return length(self.loader)

    def objects(self) -> dict[str, Any]:
        """The user's objects that reading may change, by name. A stream has none, since it cannot be rewound."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Ends any workers."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch.set(epoch)

    def sparing(self) -> AbstractContextManager[None]:
        """Surrounds a pass over the data, and puts back whatever it shares with the training data."""
        if self.training is None:
            return nullcontext()
        return left_alone(self.loader, self.training.loader, self.training.epoch)


def length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # some loaders have a length only while they are being read
        return None
