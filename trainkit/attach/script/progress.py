"""Decides when enough has been seen: of one epoch, of a validation, and of the script."""

import time
from collections import Counter
from typing import Any

import torch

from trainkit.attach.script.fetches import Reading
from trainkit.attach.script.lines import Lines
from trainkit.attach.script.rounds import Pass
from trainkit.data import length

_UPDATES, _LATER_UPDATES = 4, 3  # that the loop's rules need in the first epoch, and in the second
_ROUNDS, _FEWEST_ROUNDS = 12, 3  # the first has room for a phase that comes only now and then
_ROUNDS_OF_DATA = 64  # with no DataLoader, their batches are all the data that preflight gets
_ROUNDS_WITHOUT_UPDATE = 32  # a GradScaler skips fewer while it looks for its scale
_MOST_PASSES = 300  # in the hope of a second epoch, where the first cannot be cut short
_VALIDATION_BATCHES = 3  # a wrapper may read one ahead
_MOST_ERRORS, _MOST_FORWARDS = 20, 200  # with no backward at all
_LATE_SECONDS = 8  # from the first forward pass; after them, only what is needed is waited for
_LEAST_SECONDS = 60  # or the budget, if that is more; after them, nothing is


class Progress:
    """Each `on_` method returns whether the script should now be stopped."""

    def __init__(self, passes: list[Pass], lines: Lines, seconds: float) -> None:
        self.has_cut = False  # an epoch or a validation, so that the script's totals are not what it expects
        self.is_framework = False  # its loop is sound, and it should not reach the saving at an epoch's end
        self.rates: dict[Any, list[list[float]]] = {}  # of each optimizer's groups, at each update
        self.trained_on: list[Reading] = []
        self.passes, self._lines, self._seconds = passes, lines, max(seconds, _LEAST_SECONDS)
        self._began: float | None = None
        self._updates, self._sites = Counter[Any](), Counter[Any]()
        self._first_epoch_updates = self._errors = self._forwards = 0

    @property
    def wants_details(self) -> bool:
        """Later passes are only counted."""
        return len(self.passes) < _ROUNDS_OF_DATA

    @property
    def updates(self) -> int:
        return max(self._updates.values(), default=0)

    @property
    def rounds(self) -> int:
        return max(self._sites.values(), default=0)

    @property
    def epoch(self) -> int:
        """From 0: how often the loader was begun again or, with none, the outermost loop."""
        return len(self.trained_on) - 1 if self._reads_loader else self._lines.laps

    @property
    def never_updates(self) -> bool:
        """Whether it is sure. Gradients that pile up may be on their way to an update."""
        clears = self.rounds >= _ROUNDS_WITHOUT_UPDATE and all(each.cleared for each in self.passes[-2:])
        return not self.updates and (clears or len(self.passes) >= _MOST_PASSES)

    def on_forward(self) -> bool:
        self._began, self._forwards = self._began or time.monotonic(), self._forwards + 1
        return not self.passes and self._forwards >= _MOST_FORWARDS and self._elapsed > self._seconds

    def on_step_error(self) -> bool:
        """A loop that catches every error would otherwise go through all its epochs."""
        self._errors += 1
        return not self.passes and self._errors >= _MOST_ERRORS

    def on_update(self, optimizer: Any) -> bool:
        """None is an update by hand."""
        self._updates[optimizer] += 1
        if optimizer is not None:
            self.rates.setdefault(optimizer, []).append([float(g.get("lr") or 0) for g in optimizer.param_groups])
        return (not self.passes and self.updates >= _ROUNDS) or self._elapsed > _FEWEST_ROUNDS * self._seconds

    def on_pass(self, reading: Reading | None) -> bool:
        self._began = self._began or time.monotonic()
        self._sites[self.passes[-1].site] += 1
        is_known = not self.trained_on or (reading and reading.loader.dataset is self.trained_on[0].loader.dataset)
        if reading is not None and is_known and reading not in self.trained_on:
            self.trained_on.append(reading)
        self.passes[-1].epoch = self.epoch
        if not self.epoch:
            self._first_epoch_updates = self.updates
        if self.is_framework:
            batches = length(self.trained_on[0].loader) if self.trained_on else None
            return self.rounds >= max(2, min(_UPDATES, batches or _UPDATES))
        if self.never_updates or (self._elapsed > self._seconds and self.rounds >= _FEWEST_ROUNDS):
            return True
        if not self._has_enough:
            return False
        has_second_epoch = self.epoch > 0 and self.updates - self._first_epoch_updates >= _LATER_UPDATES
        if self._reads_loader and (self.epoch or self.trained_on[0].can_be_cut):
            return has_second_epoch
        has_data = has_second_epoch and self.rounds >= _ROUNDS_OF_DATA
        return has_data or len(self.passes) >= _MOST_PASSES or self._is_late

    def has_seen_enough_of(self, reading: Reading) -> bool:
        if not self.passes or self.is_framework:  # what comes before the training is left as it is
            return False
        if reading.passes_before < len(self.passes):
            return self._has_enough and not self.epoch
        may_train = torch.is_grad_enabled() and any(reading.loader is each.loader for each in self.trained_on)
        return reading.count >= (_ROUNDS_OF_DATA if may_train else _VALIDATION_BATCHES)

    @property
    def _reads_loader(self) -> bool:
        """Not if the script has only peeked at a batch."""
        return sum(reading.count for reading in self.trained_on) > 1

    @property
    def _has_enough(self) -> bool:
        return self.updates >= _UPDATES and (self.rounds >= _ROUNDS or self._is_late)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - (self._began or time.monotonic())

    @property
    def _is_late(self) -> bool:
        return self._elapsed > _LATE_SECONDS
