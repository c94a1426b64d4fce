"""Reads one rank's stream with each batch's seeds, from the start of an epoch or from a saved state."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from trainkit.data.batches import leaves
from trainkit.data.endings import StreamDied, Watched, worker_of
from trainkit.data.generators import generator_state, is_seedable, set_generator_state
from trainkit.data.order import nested
from trainkit.data.seeding import derive, reseed
from trainkit.data.source import Batch, Source, length
from trainkit.data.stream_workers import has_state, with_own_workers

_OF_DATASET = re.compile("'dataset_state'|'dataset_iter_state'")  # keys in a StatefulDataLoader's state
_OPENING = "sampler generators"  # the key of a state that has only those, as they were when the epoch began


class Read(NamedTuple):
    batch: Batch
    state: Any = None  # the stream's, just after the batch
    before: Any = None  # and just before it, if known
    is_death: bool = False  # this is no batch: `batch.error` has ended the stream


class Reader:
    def __init__(self, source: Source) -> None:
        self._loader, self._epoch, self._seed, self._split = source.loader, source.epoch, source.seed, source.split
        in_workers = isinstance(source.loader, DataLoader) and source.loader.num_workers > 0
        self._in_workers = in_workers
        if in_workers:
            self._loader = with_own_workers(source.loader, source.worker_init, source.epoch)
        # Each worker has its own copy of the dataset, whose state this process cannot read.
        owners = [self._loader] if in_workers else [self._loader, source.dataset]
        self._stateful: Any = next(filter(has_state, owners), None)
        held = (getattr(self._loader, name, None) for name in ("sampler", "batch_sampler"))
        self._samplers = list({id(sampler): sampler for outer in held for sampler in nested(outer)}.values())
        self._generators: list[Any] = []
        if _forgets_order(source.loader, self._samplers):
            self._stateful = None
            attributes = (value for sampler in self._samplers for value in getattr(sampler, "__dict__", {}).values())
            self._generators = list(filter(is_seedable, attributes))

    def takes(self, state: Any) -> bool:
        """Whether the stream can be put back with this state."""
        if state is None or (self._stateful is None and not self._generators):
            return False
        if _is_torchdatas(self._loader) and isinstance(self._loader.dataset, IterableDataset):
            # With no state of the dataset's, it would read its own way forward: with other seeds, and miscounting.
            return any(leaf is not None and _OF_DATASET.search(name) for name, leaf in leaves(state))
        return True

    def close(self) -> None:
        """A loader with a state holds on to its workers, though it can do without them."""
        if self._in_workers and has_state(self._loader):
            self._loader._iterator = None

    def read(self, epoch: int, first: int = 0, state: Any = None) -> Iterator[Read]:
        """The epoch from batch `first` on. Without the `state` that came before that batch, it reads its way there."""
        reads = self._read(epoch, first if state is not None and self._stateful is not None else 0, state)
        return starting_at(first, reads)

    def finish(self, epoch: int, count: int, state: Any, before: Any) -> None:
        """Leaves the stream as the end of an epoch of `count` batches left it.

        Loading the last state would not do: some streams then start the next epoch, and others give an empty one.
        So it reads the last batch again, and runs into the end as it did then.
        """
        if not self.takes(state):
            return
        left = 0 if before is None else 1
        reads = self.read(epoch, count - left, before if left else state)
        if next(itertools.islice(reads, left, None), None) is not None:  # it had rewound itself already
            self._load(state)

    def _read(self, epoch: int, first: int, state: Any) -> Iterator[Read]:
        seed, split = self._seed, self._split
        self._prepare(epoch, state)
        opening = {_OPENING: list(map(generator_state, self._generators))} if self._generators else None
        expected = None if getattr(self._loader, "num_workers", 0) else length(self._loader)
        batches = Watched(self._loader, (expected or 0) - first)
        errors: dict[str | None, Exception] = {}  # the latest of each worker
        for number in itertools.count(first):
            reseed(seed, f"{split}/fetch", epoch, number)
            try:
                batch = Batch(epoch, number, None, next(batches))
            except StopIteration:
                return
            except StreamDied as death:
                cause = errors.get(worker_of(death)) or next(reversed(errors.values()), death)
                if self._in_workers and hasattr(
                    batches.inner, "_shutdown_workers"
                ):  # the error's traceback would keep them alive
                    batches.inner._shutdown_workers()
                    self._loader._iterator = None
                yield Read(Batch(epoch, number, None, None, cause), is_death=True)
                return
            except Exception as error:
                batch = Batch(epoch, number, None, None, error)
                errors[worker_of(error)] = error
            before, state = state, opening if self._stateful is None else copy.deepcopy(self._stateful.state_dict())
            yield Read(batch, state, before)

    def _prepare(self, epoch: int, state: Any) -> None:
        seed, purpose = self._seed, f"{self._split}/order"
        self._epoch.set(epoch)
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        if state is not None:
            self._load(state)
        reseed(seed, purpose, epoch)
        if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
            generator.manual_seed(derive(seed, purpose, epoch)[3])

    def _load(self, state: Any) -> None:
        if self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))
        else:
            for generator, saved in zip(self._generators, state.get(_OPENING, ()), strict=False):
                set_generator_state(generator, saved)


def starting_at(number: int, reads: Iterator[Read]) -> Iterator[Read]:
    return (read for read in reads if read.batch.number >= number or read.is_death)


def _is_torchdatas(loader: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)


def _forgets_order(loader: Any, samplers: list[Any]) -> bool:
    """Whether this is a StatefulDataLoader whose state has its place in the order, but not the order itself."""
    if not _is_torchdatas(loader):
        return False
    if isinstance(loader.dataset, IterableDataset) or any(map(has_state, (loader.dataset, *samplers))):
        return False
    fixed = BatchSampler | SequentialSampler | DistributedSampler | list | range | None
    return not all(isinstance(s, fixed) or type(s).__module__.startswith("torchdata.") for s in samplers)
