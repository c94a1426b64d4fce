"""Which DataLoaders a foreign loop reads, which of them it trains on, and so which epoch it is in."""

from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.attach.taps import tap
from trainkit.data import length


@dataclass(eq=False)
class Reading:
    """One trip through a loader. It holds neither the loader nor its data."""

    loader: Hashable  # equal for all trips through the same loader
    samples: Hashable  # and this for all loaders of the same samples
    length: int | None
    fetched: int = 0
    is_epoch: bool = False

    @property
    def is_under_way(self) -> bool:
        """Whether this is more than a look at one batch, as `next(iter(loader))` takes."""
        return self.fetched >= min(2, self.length or 2)


class Epochs:
    def __init__(self) -> None:
        self.latest: Reading | None = None  # the one that gave the last batch, until a backward pass
        self.current: Reading | None = None  # the one that gave the last batch to train on
        self._readings: WeakKeyDictionary[Any, Reading] = WeakKeyDictionary()
        self._epochs: Counter[Hashable] = Counter()  # by loader
        self._trained_on: set[Hashable] = set()
        self.number = 0  # from 1, and 0 if no DataLoader is trained on

    def listening(self) -> AbstractContextManager[None]:
        return tap(_BaseDataLoaderIter, "__next__", self._on_batch)

    def is_held_out(self, reading: Reading) -> bool:
        return reading.samples not in self._trained_on

    def on_pass(self) -> None:
        reading, self.latest = self.latest, None
        if reading is None:
            return
        self.current = reading
        self._trained_on.add(reading.samples)
        if reading.is_under_way and not reading.is_epoch:
            reading.is_epoch = True
            self._epochs[reading.loader] += 1
            self.number = max(self.number, self._epochs[reading.loader])

    def _on_batch(self, batch: Any, iterator: Any) -> None:
        # Persistent workers use their iterator again.
        if iterator._num_yielded == 1 or iterator not in self._readings:
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            subset = id(sampler) if hasattr(sampler, "indices") else None  # splits may share one dataset
            samples = id(iterator._dataset), subset
            size = length(iterator) if _is_stock(iterator._index_sampler) else None
            self._readings[iterator] = Reading((samples, id(sampler)), samples, size)
        self.latest = self._readings[iterator]
        self.latest.fetched += 1


def _is_stock(sampler: Any) -> bool:
    """A sampler of the user's may draw a whole epoch to learn its length, and that would change the run."""
    parts = (vars(sampler).get(name) for name in ("sampler", "batch_sampler") if hasattr(sampler, "__dict__"))
    is_known = type(sampler).__module__.partition(".")[0] in ("builtins", "torch", "accelerate")
    return is_known and all(map(_is_stock, parts))
