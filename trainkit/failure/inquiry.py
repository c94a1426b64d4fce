"""Collects the evidence about one failure, by running its batch again, and turns that into a finding."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainkit.analysis.fields import describe
from trainkit.analysis.graph import Op
from trainkit.analysis.places import Locator, Place
from trainkit.data import Batch, Source, file_of, tensors
from trainkit.engine import NonFiniteError, evaluating
from trainkit.failure import blame
from trainkit.failure.attempt import Failure
from trainkit.failure.differences import RecentSteps, differences
from trainkit.failure.leftovers import LeanAttempt
from trainkit.failure.origins import Origin, OriginFinder
from trainkit.findings import Code, Finding

FIX_SAMPLE_HINT = "Mend the sample where it is made or read, or leave it out."


class Inquiry:
    def __init__(
        self, attempt: LeanAttempt, batches: Sequence[Batch], source: Source | None, failure: Failure, past: RecentSteps
    ) -> None:
        self.attempt, self.step, self.source, self.past = attempt, attempt.step, source, past
        self.batches = batches
        self.batch = failure.batch or (batches[0] if batches else Batch(0, 0, []))  # the one that fails
        self.rows: list[int] = []  # the rows of that batch that cause the failure
        self.fields: list[str] = []  # the batch fields or weights that are at fault
        self.op: Op | None = None  # the operation that raised, or that made the bad value
        self.evidence: dict[str, Any] = {}
        self.set_failure(failure)

    def set_failure(self, failure: Failure) -> None:
        self.failure = failure
        self.place = Place() if failure.is_non_finite else Locator(self.step.program.model).place(failure.frames[::-1])

    def trace(self) -> tuple[OriginFinder, Origin | None]:
        """Runs the batch again. If it raises, the finder knows where. Otherwise it gives the bad value's origin."""
        self.attempt.release()
        finder, origin = self._trace()
        op = finder.current if origin is None else origin.op
        if op is not None and any(tensor.is_meta for tensor in op.tensors):  # only now is it known whose values count
            return self._trace(keep=op.number)
        return finder, origin

    def error_at_origin(self) -> BaseException:
        """An exception whose traceback ends where the failure began, for a debugger."""
        began_earlier = self.failure.is_non_finite or self.failure.activity == "backward"
        if began_earlier and self.op is not None and self.op.number >= 0:
            try:
                self._run(*self._finder(stop_after=self.op.number))
            except Exception as error:
                return error
        return self.failure.error

    def search_for_samples(self) -> None:
        self.rows, self.evidence["blame"] = blame.by_experiment(self.attempt, self.batch, self.failure, self.source)

    @property
    def samples(self) -> list[Any]:
        return [self.batch.indices[row] for row in self.rows] if self.batch.indices else []

    @property
    def sample_names(self) -> str:
        """Such as `sample 37`, for a message."""
        names = self.samples or self.rows
        if not names:
            return "the batch"
        listed = ", ".join(map(str, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        plural = "s" if len(names) > 1 else ""
        if self.batch.indices is None:
            return f"row{plural} {listed} of the stream's batch {self.batch.number}"
        return f"{'validation ' if self.attempt.validating else ''}sample{plural} {listed}"

    @property
    def samples_have(self) -> str:
        return f"{self.sample_names} {'have' if len(self.rows) > 1 else 'has'}"

    def finding(self, code: Code, message: str, hint: str = "") -> Finding:
        source, batch = self.source, self.batch
        files = [file_of(source.dataset, index) for index in self.samples[:8]] if source else []
        evidence: dict[str, Any] = {"file": "\n".join(filter(None, files)), "line": self.place.source}
        evidence["phase"] = self.step.phase.prefix.removesuffix("/")
        if self.op is not None:
            evidence["operation"] = self.op.name
            evidence["inputs"] = "\n".join(describe(t) for t in self.op.tensors[:3] if not t.is_meta)
        full = source.batch_size if source and batch.data is not None else None
        different = "\n".join(differences(batch.data, blame.size_of(batch), full, self.past))
        evidence |= self.evidence | {"different": different}
        evidence = {name: value for name, value in evidence.items() if value != ""}
        where = [*self.fields, *self.place.where()]
        if not message.startswith(tuple(self.fields)):  # a field's name keeps its case
            message = message[:1].upper() + message[1:]
        return code.finding(message, where, self.samples, stage="failure", evidence=evidence, help=hint)

    def _trace(self, keep: int | None = None) -> tuple[OriginFinder, Origin | None]:
        finder, batch = self._finder(keep=keep)
        origin = None
        with suppress(Exception):
            origin = self._run(finder, batch)
        finder.drop_graph()
        return finder, origin

    def _finder(self, stop_after: int | None = None, keep: int | None = None) -> tuple[OriginFinder, Batch]:
        self.attempt.reset()
        batch = self.batch.copy()
        return OriginFinder(self.step.program.model, tensors(batch.data), stop_after, keep), batch

    def _run(self, finder: OriginFinder, batch: Batch) -> Origin | None:
        step = self.step
        if self.attempt.validating:
            with evaluating(step.program.model), finder:
                results: list[Any] = [step.forward(batch, "val/model").loss]
        elif self.failure.activity == "forward":
            with finder:
                results = [step.forward(batch).loss]
        else:
            with finder, suppress(NonFiniteError):
                step.run([batch], update=False)
            results = [parameter.grad for parameter in step.program.optimized]
        return next(filter(None, map(finder.origin_of, results)), None)
