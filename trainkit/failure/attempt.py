"""Runs a step again from the same state, and says how it failed."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from trainkit import validation
from trainkit.batches import clone
from trainkit.data import Batch
from trainkit.state.training import non_finite
from trainkit.step import NonFiniteError, Step


class Failure(NamedTuple):
    error: Exception
    phase: str  # load, forward, backward or update; or else it came between steps
    batch: Batch | None = None

    @property
    def headline(self) -> str:
        """The error in one line. A worker's error ends with it, after the worker's traceback."""
        lines = str(self.error).strip().splitlines() or [""]
        if lines[0].startswith("Caught ") and "worker" in lines[0]:
            return lines[-1][:300]
        return f"{type(self.error).__name__}: {lines[0][:300]}".removesuffix(": ")

    @property
    def is_non_finite(self) -> bool:
        return isinstance(self.error, NonFiniteError)

    @property
    def is_skippable(self) -> bool:
        """Any other exception is a bug, which would come again."""
        return self.is_non_finite or self.phase == "load"

    @property
    def is_dead_worker(self) -> bool:
        """torch says so if it notices in time. Otherwise the connection to the worker breaks first."""
        if isinstance(self.error, RuntimeError) and str(self.error).startswith("DataLoader worker (pid"):
            return True
        in_transfer = any("multiprocessing" in frame.f_code.co_filename for frame, _ in self._frames())
        return self.phase == "load" and in_transfer and isinstance(self.error, OSError | EOFError)

    def is_like(self, other: Failure | None) -> bool:
        return other is not None and self._kind() == other._kind()

    def _kind(self) -> tuple[Any, ...]:
        lines = [(frame.f_code, line) for frame, line in self._frames()]
        return type(self.error), self.phase, None if self.is_non_finite else lines[-1:]

    def _frames(self) -> Iterator[tuple[FrameType, int]]:
        return traceback.walk_tb(self.error.__traceback__)


@dataclass
class Attempt:
    step: Step
    reset: Callable[[], Any]
    validating: bool = False

    def __call__(self, batches: Sequence[Batch], update: bool = False) -> Failure | None:
        self.reset()
        try:
            self.run([batch._replace(data=clone(batch.data)) for batch in batches], update)
        except Exception as error:
            return Failure(error, self.step.phase, self.step.batch)
        return None

    def run(self, batches: Sequence[Batch], update: bool = False) -> None:
        step = self.step
        if self.validating:
            with step.evaluating():
                for batch in batches:
                    validation.evaluate(step, batch)
            return
        sums, _, grad_norm = step.backward(batches)
        if step.overflowed(sums["loss"], grad_norm):
            step.lower_scale()
        elif update:
            masks = set(non_finite(step.model.state_dict().items()))
            step.update(grad_norm)
            if spoiled := [name for name in non_finite(step.model.state_dict().items()) if name not in masks]:
                raise NonFiniteError(f"{spoiled[0]} turned non-finite")
