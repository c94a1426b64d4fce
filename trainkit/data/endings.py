"""Tells a stream that goes on after an error from one that the error has ended, as it ends a generator."""

import inspect
import itertools
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

_PLUMBING = ("torch.utils.data.", "torchdata.", "trainkit.data.")


class StreamDied(RuntimeError):
    """Comes in place of the item after the error, so that the error itself is handled as any other is."""


class Watched:
    """An iterator that raises StreamDied where the one inside would drop its remaining items in silence."""

    def __init__(self, iterable: Iterable[Any], expected: int = 0) -> None:
        self._left = expected  # items, where the length is known
        try:
            self.inner = iter(iterable)
        except Exception as error:
            self.inner = _raising(error)
        self.ended = False
        self._dead = self._may_be_dead = False

    def __iter__(self) -> "Watched":
        return self

    def __next__(self) -> Any:
        if self._dead:
            raise StreamDied("an error has ended the stream")
        self._left -= 1
        try:
            item = next(self.inner)
        except StopIteration:
            if self._may_be_dead:
                raise StreamDied("an error has ended the stream") from None
            self.ended = True
            raise
        except Exception as error:
            self._note(error)
            raise
        self._may_be_dead = False
        return item

    def _note(self, error: Exception) -> None:
        """An error ends each generator and islice that it passes through. The outermost is the stream itself."""
        samples = getattr(getattr(self.inner, "_dataset_fetcher", None), "dataset_iter", self.inner)  # in a DataLoader
        self._may_be_dead, outermost = self._left > 0 or isinstance(samples, itertools.islice), True
        self._dead = str(error).startswith("DataLoader worker (pid")  # torch would go on without that worker
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_flags & inspect.CO_GENERATOR:
                self._dead = self._dead or outermost
                # Deeper down it may have served one record only. The next read shows that.
                self._may_be_dead = True
            outermost = outermost and frame.f_globals.get("__name__", "").startswith(_PLUMBING)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def worker_of(error: Exception) -> str | None:
    """The worker that an error comes from, which torch gives only in its message."""
    found = re.search(r"in DataLoader worker process (\d+)", str(error))
    return found[1] if found else None
