"""Iterable datasets and any other iterable of batches: read in order, with no indices."""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainkit.data import batches
from trainkit.data.seeding import derive, reseed
from trainkit.data.source import Batch, Position, Source, Window
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks

_Read = tuple[Batch, Any]  # a batch, and the stream's state just after it


class StreamSource(Source):
    """Every rank reads the whole stream and keeps its share, unless the stream shards itself."""

    def __init__(self, loader: Any, ranks: Ranks, seed: int, split: str) -> None:
        super().__init__(loader, ranks, seed, split)
        in_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        if in_workers:
            self.loader = copy.copy(loader)
            self.loader.worker_init_fn = self.worker_init
        # Each worker has its own copy of the dataset, whose state this process cannot read.
        owners = [self.loader] if in_workers else [self.loader, self.dataset]
        self.stateful = next((o for o in owners if hasattr(o, "state_dict") and hasattr(o, "load_state_dict")), None)
        self._peeked: deque[_Read] = deque()
        self._after_peeked: Iterator[_Read] | None = None

    def peek(self, count: int) -> list[Batch]:
        known = [batch.copy() for batch, _ in itertools.islice(self._peeked, count)]
        return [*known, *itertools.islice(self.ahead(), count - len(known))]

    def ahead(self) -> Iterator[Batch]:
        """Copies of the next batches. The originals are kept for training, since a stream may not restart."""
        if self._after_peeked is None:
            self._after_peeked = self._read(0, 0)
        for read in self._after_peeked:
            self._peeked.append(read)
            yield read[0].copy()

    def reread(self, epoch: int, number: int) -> Batch:
        for batch, _ in itertools.islice(self._read(epoch, 0), number, None):
            return batch
        raise SettingsError(f"the {self.split} stream now ends before batch {number}")

    def windows(self, start: Position, accumulate: int) -> Generator[Window, None, None]:
        rank, ranks = self.ranks.rank, self.ranks.size
        reads, number = self._open(start), start.batch
        following = next(reads, None)
        # If the ranks' first batches differ, the stream already gives each rank its own shard.
        sharded = self.ranks.differ(lambda: following and batches.digest(following[0].data))
        share = accumulate if sharded else accumulate * ranks
        while True:
            group = [following, *itertools.islice(reads, share - 1)] if following else []
            following = next(reads, None) if len(group) == share else None
            mine = [batch for batch, _ in group]
            marks = [(mine[-1].number + 1, group[-1][1]) if group else None]
            size, more = len(group), following is not None
            if sharded:
                sizes, has_more, marks = map(list, zip(*self.ranks.gather((size, more, marks[0])), strict=True))
                size, more = sum(sizes), any(has_more)
                mine = [batch._replace(number=batch.number * ranks + rank) for batch in mine]
            else:
                mine = mine[rank::ranks]
            if not size:
                return
            number += size
            yield Window(mine, size, Position(start.epoch, number, marks) if more else Position(start.epoch + 1))
            if not more:
                return

    def close(self) -> None:
        self._peeked.clear()
        self._after_peeked = None

    def _open(self, start: Position) -> Iterator[_Read]:
        """`start.mark` has (batches read, state) for the stream, or for each rank's shard of it."""
        peeked, rest = self._peeked, self._after_peeked
        self._peeked, self._after_peeked = deque(), None
        mark = start.mark[self.ranks.rank % len(start.mark)] if start.mark else (0, None)
        if mark is None:  # this rank's shard had ended
            return iter(())
        done, state = mark
        if state is not None and self.stateful is not None:
            return self._read(start.epoch, done, state)
        if rest is not None and start.epoch == 0:
            return itertools.islice(itertools.chain(_drain(peeked), rest), done, None)
        return itertools.islice(self._read(start.epoch, 0), done, None)

    def _read(self, epoch: int, first: int, state: Any = None) -> Iterator[_Read]:
        self.set_epoch(epoch)
        if hasattr(getattr(self.loader, "sampler", None), "set_epoch"):
            self.loader.sampler.set_epoch(epoch)
        if state is not None:
            self.stateful.load_state_dict(copy.deepcopy(state))  # type: ignore[union-attr]
        reseed(self.seed, f"{self.split}/order", epoch)
        if isinstance(generator := getattr(self.loader, "generator", None), torch.Generator):
            generator.manual_seed(derive(self.seed, f"{self.split}/order", epoch)[3])
        iterator = None
        for number in itertools.count(first):
            try:
                iterator = iter(self.loader) if iterator is None else iterator
                reseed(self.seed, f"{self.split}/fetch", epoch, number)
                batch = Batch(epoch, number, None, next(iterator))
            except StopIteration:
                return
            except Exception as error:
                batch = Batch(epoch, number, None, None, error)
            yield batch, copy.deepcopy(self.stateful.state_dict()) if self.stateful is not None else None


def _drain(queue: deque[_Read]) -> Iterator[_Read]:
    while queue:
        yield queue.popleft()
