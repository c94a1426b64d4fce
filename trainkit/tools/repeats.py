"""Finds the blocks that a deep model repeats, so that each can be shown once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_MAX_BLOCK_LENGTH = 48


class Run(NamedTuple):
    """A block from `start` to `repeat`, then copies of it up to `stop`."""

    start: int
    repeat: int
    stop: int

    @property
    def copies(self) -> int:
        return (self.stop - self.repeat) // (self.repeat - self.start)


def runs(keys: Sequence[Hashable]) -> Iterator[Run]:
    """Covers `keys` from the left with the longest runs. Anything else is a block of one with no copies."""
    start = 0
    while start < len(keys):
        best = Run(start, start + 1, start + 1)
        for length in range(1, _MAX_BLOCK_LENGTH + 1):
            block, stop = keys[start : start + length], start + length
            while keys[stop : stop + length] == block:
                stop += length
            run = Run(start, start + length, stop)
            if run.copies and stop - run.repeat > max(best.stop - best.repeat, 1):
                best = run
        yield best
        start = best.stop
