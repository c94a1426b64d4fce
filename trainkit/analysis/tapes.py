"""Lets experiments read an iterator that cannot be rewound, such as a second loader inside the step.

A tape takes the iterator's place. It keeps what experiments draw, and gives it to training when that asks. A draw may
also use random numbers or move a counter. The sandbox undoes that, so the tape does it again when it hands the item on.
"""

import gc
import itertools
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainkit.analysis.holders import Holder, RandomState
from trainkit.data import batches

_WATCHED_DRAWS = 64  # after so many, only the places that a draw has changed before are watched
_MOST_REPEATS = 10_000  # a step may be drawing until it gets something new


class _Draw(NamedTuple):
    item: Any
    error: Exception | None  # StopIteration included
    effects: list[tuple[Holder, list[Any], list[Any]]]  # each place that it changed, before and after


class Tape:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.ahead: list[_Draw] = []  # drawn by experiments, and not yet by training
        self.position = 0  # an experiment's, in `ahead`
        self.watched: Sequence[Holder] | None = None  # None outside a sandbox
        self.thread = 0  # the sandbox's; what another draws is no experiment
        self.looping = False  # experiments go round what is there, and draw no more
        self.foreseen = False  # experiments are drawing just as training will
        self.spoiled = False  # a draw has used other random numbers than it would have in training
        self._last: list[_Draw] = []  # training's

    def __iter__(self) -> "Tape":
        return self

    def __next__(self) -> Any:
        if self.watched is not None and threading.get_ident() == self.thread:
            draw = self._for_experiment()
            return batches.clone(_outcome(draw)) if batches.tensors(draw.item) else _outcome(draw)
        draw = _repeated(self.ahead.pop(0)) if self.ahead else _Draw(next(self.iterator), None, [])
        self._last = [draw._replace(effects=[])]
        return _outcome(draw)

    def __len__(self) -> int:
        return len(self.iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return itertools.chain, ([draw.item for draw in self.ahead if draw.error is None], self.iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)

    @property
    def is_needed(self) -> bool:
        return bool(self.ahead or self._last)

    def _for_experiment(self) -> _Draw:
        number, self.position = self.position, self.position + 1
        if number < len(self.ahead):
            return _repeated(self.ahead[number])
        known = self.ahead or self._last
        if known and (self.looping or self._last) and number < _MOST_REPEATS and not _is_harmless(self.iterator):
            return known[number % len(known)]
        self.ahead.append(self._draw())
        return self.ahead[-1]

    def _draw(self) -> _Draw:
        shared = [RandomState(g) for g in (torch.default_generator, random._inst, np.random.mtrand._rand)]
        own = self.watched or ()
        if len(self.ahead) >= _WATCHED_DRAWS:
            changed = {holder for draw in self.ahead[:_WATCHED_DRAWS] for holder, _, _ in draw.effects}
            own = [holder for holder in own if holder in changed or isinstance(holder, RandomState)]
        before = [(holder, holder.read()) for holder in (*shared, *own)]
        item, error = None, None
        try:
            item = next(self.iterator)
        except Exception as raised:
            error = raised
        states = ((holder, old, holder.read()) for holder, old in before)
        effects = [(holder, old, new) for holder, old, new in states if not holder.same(old, new)]
        self.spoiled |= not self.foreseen and any(holder in shared for holder, _, _ in effects)
        return _Draw(item, error, effects)


def is_sealed_iterator(value: Any) -> bool:
    """Whether it is an iterator whose position is not in attributes, where a snapshot would find it."""
    kind = type(value)
    is_plain = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")  # generators too
    return is_plain or issubclass(kind, Tape | _BaseDataLoaderIter)


def _is_harmless(iterator: Any) -> bool:
    """Whether it is endless and runs none of the user's code, so that drawing far ahead changes nothing."""
    inner = (type(part) for part in gc.get_referents(iterator) if isinstance(part, Iterator))
    plain = all(kind.__module__ == "builtins" and kind.__name__.endswith("iterator") for kind in inner)
    return plain and isinstance(iterator, itertools.count | itertools.cycle)


def _repeated(draw: _Draw) -> _Draw:
    for holder, before, after in draw.effects:
        holder.repeat(before, after)
    return draw


def _outcome(draw: _Draw) -> Any:
    if draw.error is not None:
        raise draw.error.with_traceback(None)
    return draw.item
