"""Reads one rank's stream with each batch's seeds, from the start of an epoch or from a saved state."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from trainkit.data.endings import StreamDied, Watched, worker_of
from trainkit.data.generators import generator_state, is_seedable, set_generator_state
from trainkit.data.order import nested
from trainkit.data.repeats import FirstBatch
from trainkit.data.seeding import derive, reseed
from trainkit.data.source import Batch, Source, length
from trainkit.data.states import (
    Bookmark,
    has_state,
    is_torchdatas,
    lacks_buffer,
    lacks_dataset,
    lacks_order,
    starts_when_asked,
)
from trainkit.data.stream_workers import with_own_workers

_MAX_REREAD = 10_000  # batches; further into an epoch, a state that is nearly right is better than the wait
_OPENING = "sampler generators"  # the key of a state that has only those, as they were when the epoch began


class Read(NamedTuple):
    batch: Batch
    state: Any = None  # the stream's, just after the batch
    before: Any = None  # and just before it, if known
    is_death: bool = False  # this is no batch: `batch.error` has ended the stream


class Reader:
    def __init__(self, source: Source, first_batch: FirstBatch) -> None:
        self._loader, self._epoch, self._seed, self._split = source.loader, source.epoch, source.seed, source.split
        in_workers = isinstance(source.loader, DataLoader) and source.loader.num_workers > 0
        self._in_workers, self._first_batch, self._is_main = in_workers, first_batch, source.ranks.is_main
        if in_workers:
            self._loader = with_own_workers(source.loader, source.worker_init, source.epoch)
        # Each worker has its own copy of the dataset, whose state this process cannot read.
        owners = [self._loader] if in_workers else [self._loader, source.dataset]
        self._stateful: Any = next(filter(has_state, owners), None)
        held = (getattr(self._loader, name, None) for name in ("sampler", "batch_sampler"))
        self._samplers = list({id(sampler): sampler for outer in held for sampler in nested(outer)}.values())
        self._generators: list[Any] = []
        self._dataset, self._was_loaded = source.dataset, False
        self._bookmark: Bookmark | None = None
        self.final_state: Any = None  # once the stream has run into its end
        if lacks_order(source.loader, self._samplers):
            self._stateful = None
            attributes = (value for sampler in self._samplers for value in getattr(sampler, "__dict__", {}).values())
            self._generators = list(filter(is_seedable, attributes))

    def takes(self, state: Any, done: int) -> bool:
        """Whether to put the stream back with this state, which followed `done` batches."""
        if state is None or (self._stateful is None and not self._generators):
            return False
        return not lacks_dataset(self._loader, state) and not (done <= _MAX_REREAD and lacks_buffer(self._dataset))

    def close(self) -> None:
        """A loader with a state holds on to its workers, though it can do without them."""
        if self._in_workers and has_state(self._loader):
            self._loader._iterator = None

    def read(self, epoch: int, first: int = 0, state: Any = None) -> Iterator[Read]:
        """The epoch from batch `first` on. Without the `state` that came before that batch, it reads its way there."""
        reads = self._read(epoch, first if state is not None and self._stateful is not None else 0, state)
        return starting_at(first, reads)

    def begin(self, epoch: int) -> Iterator[Read]:
        """A whole epoch. A state that was loaded in the one before must not reach into it."""
        was_loaded, self._was_loaded = self._was_loaded, False
        reads = self.read(epoch)
        if not was_loaded or self._bookmark is None:
            return reads
        if (first := next(reads, None)) is None:  # some streams apply a state only when they are next read
            first = next(reads := self.read(epoch), None)
        if first is not None and not self._bookmark.is_stuck():
            return itertools.chain([first], reads)
        self._bookmark.remove()
        return self.read(epoch)

    def finish(self, epoch: int, count: int, state: Any, before: Any) -> None:
        """Leaves the stream as the end of an epoch of `count` batches left it.

        Loading the last state would not do: some streams then start the next epoch, and others give an empty one.
        So it reads the last batch again, and runs into the end as it did then.
        """
        if not self.takes(state, 0):
            return
        left = 0 if before is None else 1
        reads = self.read(epoch, count - left, before if left else state)
        # With more than that, it had rewound itself already, or its state has only the epoch.
        if sum(1 for _ in itertools.islice(reads, count + 1)) > left:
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
                with suppress(Exception):  # there is no state, or it needs a file that is closed by now
                    self.final_state = copy.deepcopy(self._stateful.state_dict())
                return
            except StreamDied as death:
                cause = errors.get(worker_of(death)) or next(reversed(errors.values()), death)
                # The error's traceback would keep the workers alive.
                if self._in_workers and hasattr(batches.inner, "_shutdown_workers"):
                    batches.inner._shutdown_workers()
                    self._loader._iterator = None
                yield Read(Batch(epoch, number, None, None, cause), is_death=True)
                return
            except Exception as error:
                batch = Batch(epoch, number, None, None, error)
                errors[worker_of(error)] = error
            if number == 0 and self._is_main:  # the other ranks' shards are not saved
                self._first_batch.note(batch)
            if number == first and state is not None and self._bookmark is not None:
                self._bookmark.note()
            before, state = state, opening if self._stateful is None else copy.deepcopy(self._stateful.state_dict())
            yield Read(batch, state, before)

    def _prepare(self, epoch: int, state: Any) -> None:
        seed, purpose = self._seed, f"{self._split}/order"
        self.final_state = None
        self._epoch.set(epoch)
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        if self._bookmark is None and self._stateful is not None:
            reseed(seed, purpose, epoch)  # asking for a loader's state may start it
            owner = self._dataset if is_torchdatas(self._loader) else self._stateful
            self._bookmark = Bookmark(None if self._in_workers or starts_when_asked(owner) else owner)
        if state is not None:
            self._load(state)
        reseed(seed, purpose, epoch)
        if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
            generator.manual_seed(derive(seed, purpose, epoch)[3])

    def _load(self, state: Any) -> None:
        self._was_loaded = True
        if self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(state))
        else:
            for generator, saved in zip(self._generators, state.get(_OPENING, ()), strict=False):
                set_generator_state(generator, saved)


def starting_at(number: int, reads: Iterator[Read]) -> Iterator[Read]:
    return (read for read in reads if read.batch.number >= number or read.is_death)
