"""Sees what the script's DataLoaders hand out, and ends a long epoch early."""

import dis
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.analysis.places import is_users
from trainkit.attach.script.calls import Calls
from trainkit.attach.script.frames import script_frames
from trainkit.data import batches, length

# An epoch with no more than this left runs to its end, since the code after it may count on a whole one.
_SHORT_SECONDS, _SHORT_BATCHES = 2.0, 300
_MOST_REPEATS = 64  # in one step, so that a loop over what is left of a loader comes to an end


@dataclass(eq=False)
class Reading:
    """One iteration over a loader."""

    loader: DataLoader[Any]
    iterator: Callable[[], Any] = lambda: None  # a weak reference
    count: int = 0  # of the batches that it has handed out
    began: float = 0.0  # when it handed out the first
    has_ended: bool = False
    can_be_cut: bool = False
    indices: deque[Any] = field(default_factory=deque)  # of the batches that have been ordered, and not yet handed out
    first_batches: list[Any] = field(default_factory=list)
    name: str = ""  # of the loader, in the script
    passes_before: int = 0  # the backward passes that had been made when it began
    passes_after: int | None = None  # and when it handed out its latest

    def is_long(self) -> bool:
        left = (length(self.loader) or 2 * _SHORT_BATCHES + self.count) - self.count
        return left > _SHORT_BATCHES or left * (time.monotonic() - self.began) / self.count > _SHORT_SECONDS


class Fetch(NamedTuple):
    reading: Reading
    indices: Any
    data: Any = None
    error: Exception | None = None


class Listener(Protocol):
    @property
    def calls(self) -> Calls: ...
    @property
    def progress(self) -> Any: ...
    def on_reading(self, reading: Reading) -> None: ...
    def on_fetch(self, fetch: Fetch | None) -> None: ...


@contextmanager
def fetches_seen(listener: Listener) -> Iterator[None]:
    readings: weakref.WeakKeyDictionary[Any, Reading] = weakref.WeakKeyDictionary()
    opening: list[Reading] = []  # workers are sent their first orders before there is an iterator to file them under
    real_iter, real_next, real_index = (
        DataLoader.__iter__,
        _BaseDataLoaderIter.__next__,
        _BaseDataLoaderIter._next_index,
    )
    owner = os.getpid(), threading.get_ident()

    def begin(loader: DataLoader[Any]) -> Any:
        if owner != (os.getpid(), threading.get_ident()):
            return real_iter(loader)
        opening.append(reading := Reading(loader))
        try:
            readings[iterator := real_iter(loader)] = reading
        finally:
            opening.pop()
        reading.iterator = weakref.ref(iterator)
        listener.on_reading(reading)
        return iterator

    def next_index(iterator: Any) -> Any:
        indices = real_index(iterator)
        if reading := opening[-1] if opening else readings.get(iterator):
            reading.indices.append(indices)
        return indices

    def fetch(iterator: Any) -> Any:
        if (reading := readings.get(iterator)) is None or owner != (os.getpid(), threading.get_ident()):
            return real_next(iterator)
        reading.can_be_cut = _is_for_loop()
        if reading.count and reading.can_be_cut and listener.progress.has_seen_enough_of(reading) and reading.is_long():
            reading.has_ended = listener.progress.has_cut = True
        data, error = None, None
        try:
            with listener.calls.paused():  # what the dataset computes is no part of the step
                data = None if reading.has_ended else real_next(iterator)
        except StopIteration:
            reading.has_ended = True
        except Exception as raised:
            error = raised
        if reading.has_ended:
            listener.on_fetch(None)  # a wrapper that reads ahead has yet to hand out the last batch
            raise StopIteration
        reading.count, reading.began = reading.count + 1, reading.began or time.monotonic()
        listener.on_fetch(Fetch(reading, reading.indices.popleft() if reading.indices else None, data, error))
        if error is not None:
            raise error
        return data

    with (
        patch.object(DataLoader, "__iter__", begin),
        patch.object(_BaseDataLoaderIter, "__next__", fetch),
        patch.object(_BaseDataLoaderIter, "_next_index", next_index),
    ):
        yield


@contextmanager
def fetches_repeated(readings: Iterable[Reading]) -> Iterator[None]:
    """A step may fetch from a second loader by itself. It gets an old batch, so that the loader is not used up."""
    real_next, left = _BaseDataLoaderIter.__next__, iter(range(_MOST_REPEATS))

    def fetch(iterator: Any) -> Any:
        kept = next((each.first_batches for each in readings if each.iterator() is iterator), None)
        return batches.clone(kept[0]) if kept and next(left, None) is not None else real_next(iterator)

    with patch.object(_BaseDataLoaderIter, "__next__", fetch):
        yield


def _is_for_loop() -> bool:
    """Whether it is a `for` of the script's that asks. A bare `next` does not expect the end to come early."""
    frame = next((frame for frame in script_frames() if is_users(frame.f_code.co_filename)), None)
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("FOR_ITER", "SEND")
