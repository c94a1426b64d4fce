"""What is known about one failure so far, and the means to learn more."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainkit.analysis.fields import describe
from trainkit.analysis.graph import Op
from trainkit.analysis.places import Locator, Place
from trainkit.data import Batch, Source, file_of, tensors
from trainkit.engine import NonFiniteError, evaluating
from trainkit.failure import blame
from trainkit.failure.attempt import Attempt, Failure
from trainkit.failure.differences import Past, differences
from trainkit.failure.origins import Origin, OriginFinder
from trainkit.findings import Code, Finding

MEND_SAMPLE = "Mend the sample where it is made or read, or leave it out."


class Inquiry:
    def __init__(
        self, attempt: Attempt, batches: Sequence[Batch], source: Source | None, failure: Failure, past: Past
    ) -> None:
        self.attempt, self.step, self.source, self.past = attempt, attempt.step, source, past
        self.batches = batches
        self.batch = failure.batch or (batches[0] if batches else Batch(0, 0, []))  # the one that fails
        self.rows: list[int] = []  # the guilty ones, in that batch
        self.fields: list[str] = []
        self.op: Op | None = None
        self.evidence: dict[str, Any] = {}
        self.take(failure)

    def take(self, failure: Failure) -> None:
        frames = reversed(list(traceback.walk_tb(failure.error.__traceback__)))
        self.failure = failure
        self.place = Place() if failure.is_non_finite else Locator(self.step.program.model).place(frames)

    def trace(self) -> tuple[OriginFinder, Origin | None]:
        """The batch once more. If it raises, the finder knows where; else the bad value's origin is found."""
        finder, batch = self._finder()
        with suppress(Exception):
            return finder, self._run(finder, batch)
        return finder, None

    def error_at_origin(self) -> BaseException:
        """An exception whose traceback ends where the failure began, for a debugger."""
        began_earlier = self.failure.is_non_finite or self.failure.activity == "backward"
        if began_earlier and self.op is not None and self.op.number >= 0:
            try:
                self._run(*self._finder(stop_after=self.op.number))
            except Exception as error:
                return error
        return self.failure.error

    def experiment(self) -> None:
        found = blame.by_experiment(self.attempt, self.batch, self.failure, self.source)
        self.rows, self.evidence["blame"] = found

    @property
    def samples(self) -> list[Any]:
        return [self.batch.indices[row] for row in self.rows] if self.batch.indices else []

    @property
    def guilty(self) -> str:
        """Such as `sample 37`, for a message."""
        names = self.samples or self.rows
        if not names:
            return "the batch"
        listed = ", ".join(map(str, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        plural = "s" * (len(names) > 1)
        if self.batch.indices is None:
            return f"row{plural} {listed} of the stream's batch {self.batch.number}"
        return f"{'validation ' * self.attempt.validating}sample{plural} {listed}"

    @property
    def guilty_have(self) -> str:
        return f"{self.guilty} {'have' if len(self.rows) > 1 else 'has'}"

    def finding(self, code: Code, message: str, hint: str = "") -> Finding:
        source, batch = self.source, self.batch
        files = [file_of(source.dataset, index) for index in self.samples[:8]] if source else []
        evidence: dict[str, Any] = {"file": "\n".join(filter(None, files)), "line": self.place.source}
        if self.op is not None:
            evidence["operation"] = self.op.name
            evidence["inputs"] = "\n".join(map(describe, self.op.tensors[:3]))
        full = source.batch_size if source and batch.data is not None else None
        different = "\n".join(differences(batch.data, blame.size_of(batch), full, self.past))
        evidence |= self.evidence | {"different": different}
        evidence = {name: value for name, value in evidence.items() if value != ""}
        where = [*self.fields, *self.place.where()]
        if not message.startswith(tuple(self.fields)):
            message = message[:1].upper() + message[1:]
        return code.finding(message, where, self.samples, stage="failure", evidence=evidence, help=hint)

    def _finder(self, stop_after: int | None = None) -> tuple[OriginFinder, Batch]:
        self.attempt.reset()
        batch = self.batch.copy()
        return OriginFinder(self.step.program.model, tensors(batch.data), stop_after), batch

    def _run(self, finder: OriginFinder, batch: Batch) -> Origin | None:
        step = self.step
        if self.attempt.validating:
            with evaluating(step.program.model), finder:
                ends: list[Any] = [step.forward(batch, "val/model").loss]
        elif self.failure.activity == "forward":
            with finder:
                ends = [step.forward(batch).loss]
        else:
            with finder, suppress(NonFiniteError):
                step.run([batch], update=False)
            ends = [parameter.grad for parameter in step.program.optimized]
        return next(filter(None, map(finder.origin_of, ends)), None)
