"""The dataset indices of the batches that another library's trainer fetches. A loader does not tell them."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.attach.taps import tap

_MAX_LOADERS, _MAX_AHEAD = 16, 10_000  # the latter in batches; nobody takes those of a validation loader


class Indices:
    """Batches arrive in the order in which their indices were drawn, however far workers or the trainer read ahead."""

    def __init__(self) -> None:
        # By the sampler's id, for the latest trip through it: its iterator, and what that has given.
        self._drawn: dict[int, tuple[Any, deque[Any]]] = {}

    def listening(self) -> AbstractContextManager[None]:
        """It must begin before the trainer first iterates its loader."""
        return tap(_BaseDataLoaderIter, "_next_index", self._on_draw)

    def take(self, loader: Any, count: int = 1) -> list[Any] | None:
        """Those of the last of the next `count` batches, if they can be known."""
        if not is_indexed(loader) or not loader.in_order:
            return None
        _, waiting = self._drawn.get(id(loader._index_sampler), (None, deque()))
        if not 0 < count <= len(waiting) < _MAX_AHEAD:
            return None
        taken = [waiting.popleft() for _ in range(count)][-1]
        return taken if loader.batch_sampler is not None else [taken]

    def _on_draw(self, drawn: Any, iterator: Any) -> None:
        key, trip = id(iterator._index_sampler), iterator._sampler_iter
        known, waiting = self._drawn.pop(key, (None, deque()))
        if known is not trip:
            # If another trip came in between, this one's place is lost, and it keeps nothing.
            waiting = deque(maxlen=0 if iterator._num_yielded else _MAX_AHEAD)
        self._drawn[key] = trip, waiting
        if len(self._drawn) > _MAX_LOADERS:
            del self._drawn[next(iter(self._drawn))]
        # A copy, since a sampler may reuse the list that it yields.
        waiting.append(drawn.tolist() if hasattr(drawn, "tolist") else list(drawn) if type(drawn) is list else drawn)


def is_indexed(loader: Any) -> bool:
    """Whether it is a plain DataLoader of a map-style dataset."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)
