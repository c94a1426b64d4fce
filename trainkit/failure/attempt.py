"""Runs a step again from the same state, and says how it failed."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from trainkit.data import Batch, non_finite
from trainkit.engine import LoadError, NonFiniteError, Step, evaluate, evaluating
from trainkit.findings import first_line


class Failure(NamedTuple):
    error: Exception
    activity: str  # load, forward, backward or update; or else it came between steps
    batch: Batch | None = None

    @classmethod
    def of(cls, error: Exception, step: Step) -> Failure:
        """Of an error that `step` has just raised."""
        return cls(
            step.batch.error if step.batch and isinstance(error, LoadError) else error, step.activity, step.batch
        )

    @property
    def headline(self) -> str:
        return first_line(self.error)

    @property
    def is_non_finite(self) -> bool:
        return isinstance(self.error, NonFiniteError)

    @property
    def is_skippable(self) -> bool:
        """Any other exception is a bug, which would come again."""
        return self.is_non_finite or self.activity == "load"

    @property
    def is_dead_worker(self) -> bool:
        """torch says so if it notices in time. Otherwise the connection to the worker breaks first."""
        if isinstance(self.error, RuntimeError) and str(self.error).startswith("DataLoader worker (pid"):
            return True
        in_transfer = any("multiprocessing" in frame.f_code.co_filename for frame, _ in self._frames())
        return self.activity == "load" and in_transfer and isinstance(self.error, OSError | EOFError)

    def is_like(self, other: Failure | None) -> bool:
        return other is not None and self._kind() == other._kind()

    def _kind(self) -> tuple[Any, ...]:
        lines = [(frame.f_code, line) for frame, line in self._frames()]
        return type(self.error), self.activity, None if self.is_non_finite else lines[-1:]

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
            self.run([batch.copy() for batch in batches], update)
        except Exception as error:
            return Failure.of(error, self.step)
        return None

    def run(self, batches: Sequence[Batch], update: bool = False) -> None:
        model = self.step.program.model
        if self.validating:
            with evaluating(model):
                for batch in batches:
                    evaluate(self.step, batch)
        elif not update:
            self.step.run(batches, update=False)
        else:
            masks: list[str] = []  # these hold an infinity on purpose
            updated = self.step.run(batches, before_update=lambda: masks.extend(non_finite(model.state_dict().items())))
            if updated and (spoiled := [name for name in non_finite(model.state_dict().items()) if name not in masks]):
                raise NonFiniteError(f"{spoiled[0]} turned non-finite")
