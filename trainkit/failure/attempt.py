"""Runs a step again from the same state, and says how it failed."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from trainkit.data import Batch
from trainkit.data.inspection import spoiled
from trainkit.engine import LoadError, NonFiniteError, Step, evaluate, evaluating
from trainkit.findings import first_line

_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__")


class Failure(NamedTuple):
    error: Exception
    activity: str  # load, forward, backward or update; outside a step, callback or between
    batch: Batch | None = None

    @classmethod
    def of(cls, error: Exception, step: Step) -> Failure:
        """Describes an error that `step` has just raised. A LoadError is replaced by the loader's own error."""
        if step.batch and isinstance(error, LoadError):
            error = step.batch.error
        return cls(error, step.activity, step.batch)

    @property
    def frames(self) -> list[tuple[FrameType, int]]:
        """The traceback's frames and line numbers, outermost first."""
        return list(traceback.walk_tb(self.error.__traceback__))

    @property
    def headline(self) -> str:
        return first_line(self.error)

    @property
    def is_non_finite(self) -> bool:
        return isinstance(self.error, NonFiniteError)

    @property
    def is_skippable(self) -> bool:
        """Bad data can be skipped. Any other exception is a bug in the code, and would happen again."""
        return self.is_non_finite or self.activity == "load"

    @property
    def is_dead_worker(self) -> bool:
        """torch names a dead worker if it notices in time. Otherwise all we see is a broken connection."""
        if isinstance(self.error, RuntimeError) and str(self.error).startswith("DataLoader worker (pid"):
            return True
        in_transfer = any("multiprocessing" in frame.f_code.co_filename for frame, _ in self.frames)
        return self.activity == "load" and in_transfer and isinstance(self.error, OSError | EOFError)

    def is_like(self, other: Failure | None) -> bool:
        return other is not None and self._kind() == other._kind()

    def _kind(self) -> tuple[Any, ...]:
        # A second run may be under a torch function mode, or on borrowed weights, whose frame then comes last.
        lines = [(frame.f_code, line) for frame, line in self.frames if frame.f_code.co_name not in _INTERCEPTORS]
        return type(self.error), self.activity, None if self.is_non_finite else lines[-1:]


@dataclass
class Attempt:
    step: Step
    reset: Callable[[], Any]  # restores the state from before the step
    validating: bool = False
    number: int = field(default=1, kw_only=True)  # of the update
    done: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # the metrics of the phases to pass over

    def __call__(self, batches: Sequence[Batch], update: bool = False) -> Failure | None:
        self.reset()
        try:
            self._run([batch.copy() for batch in batches], update)
        except Exception as error:
            return Failure.of(error, self.step)
        return None

    def _run(self, batches: Sequence[Batch], update: bool) -> None:
        model = self.step.program.model
        if self.validating:
            with evaluating(model):
                for batch in batches:
                    evaluate(self.step, batch)
        elif not update:
            self.step.run(batches, update=False)
        else:
            masks: list[str] = []  # non-finite before the update, so on purpose
            note_masks, done = lambda: masks.extend(spoiled(model)), dict(self.done)
            updated = self.step.run(batches, before_update=note_masks, number=self.number, metrics=done)
            if updated and (broken := [name for name in spoiled(model) if name not in masks]):
                raise NonFiniteError(f"{broken[0]} turned non-finite")
