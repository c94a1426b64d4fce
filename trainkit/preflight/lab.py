"""The Lab, which every check gets: it runs experiments with the user's real step on real batches."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from trainkit.analysis.observation import Observation
from trainkit.data import Batch, fingerprint
from trainkit.engine import Step, evaluating
from trainkit.failure.explain import explain
from trainkit.findings import Code, Finding, grouped
from trainkit.preflight.budget import Budget, OutOfTime
from trainkit.preflight.rates import Rates, dry_run
from trainkit.preflight.sampling import Sampler

LONGEST_WARM_UP = 30  # steps; experiments shorten a longer warm-up to this
_MIN_BATCHES, _MIN_SAMPLES = 8, 32


STEP_FAILS = Code(
    "step-fails",
    severity="error",
    stage="batch inspection",
    means="a step raised, but passed when it was run again to find the cause. In the overfit sweep it is only a "
    "warning.",
    measured="the same batches are run from the same state. `samples` has all of their indices.",
    fix="look for state outside the model, such as a file or a device that others use.",
    limits="the cause may have passed.",
)


class Lab:
    """A check may change the model and optimizer freely: `reset` puts back the state that training starts from."""

    def __init__(
        self, step: Step, planned: tuple[int | None, int | None], reset: Callable[[], Any], budget: Budget
    ) -> None:
        self.step, self.program, self.model, self.config = step, step.program, step.program.model, step.config
        self.steps_per_epoch, self.total_steps = planned
        self.reset, self.budget, self.sampler = reset, budget, Sampler(step.program.train)
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        self.initial_fingerprints = {parameter: fingerprint(parameter) for parameter in step.program.parameters}
        self.scratch = step.alone(schedulers=())  # for experiments, which set the learning rate themselves
        self.warnings: list[warnings.WarningMessage] = []  # those of real steps, not of experiments
        self.has_callbacks = False  # the user's own, which no check runs
        self.options: dict[str, Any] = {}  # the arguments of a tool that runs one stage
        self.blocker: str | None = None  # why no check can run the step
        self.uncovered: list[Finding] = []  # bad settings that showed only after another bug was undone
        self.learns: bool | None = None  # the overfit sweep's verdict, which sets the severity of some findings

    @cached_property
    def sampled(self) -> tuple[list[Batch], Batch | None]:
        """Batches from across the epoch, and its short last batch."""
        return self.sampler.spread(max(_MIN_BATCHES, _MIN_SAMPLES // (self.program.train.batch_size or _MIN_SAMPLES)))

    @cached_property
    def passes(self) -> list[Observation]:
        """A forward pass on each sampled batch. For a slow model it stops at the first pass that works."""
        found: list[Observation] = []
        with suppress(OutOfTime):
            for batch in self.sampled[0]:
                seconds = self.budget.estimate("forward", self.sampler.size(batch))
                if seconds > self.config.checks.budget / 100 and any(trace.error is None for trace in found):
                    break
                with self.recording_warnings():
                    found.append(self.observe(batch, essential=not found))
        return found

    @property
    def observations(self) -> list[Observation]:
        return [trace for trace in self.passes if trace.error is None]

    @property
    def first(self) -> Observation:
        """The first forward pass that worked, or failing that the first."""
        return (self.observations or self.passes)[0]

    @property
    def batch_size(self) -> int:
        return self.sampler.size(self.first.batch)

    @cached_property
    def probe_batches(self) -> list[Batch]:
        """The batches for experiments: the sampled ones, less any that failed. A slow model gets two rows of each."""
        failed = {id(trace.batch) for trace in self.passes if trace.error is not None}
        usable = [batch for batch in self.sampled[0] if batch.error is None and id(batch) not in failed]
        if self.budget.estimate("forward", self.batch_size) < self.config.checks.budget / 100:
            return usable
        small = [self.sampler.head(batch, 2) for batch in usable]
        return small if self.observe(small[0], essential=True).error is None else usable

    @cached_property
    def rates(self) -> Rates:
        self.reset()
        done = max(0, getattr(next(iter(self.program.schedulers), None), "last_epoch", 0))
        rates = dry_run(self.program, self.total_steps and self.total_steps - done, self.config.checks.budget / 20)
        self.reset()
        return rates

    @contextmanager
    def recording_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        self.warnings += caught

    def owners(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        wanted = set(parameters)
        return [m for m in self.model.modules() if not wanted.isdisjoint(m.parameters(recurse=False))]

    def paths(self, parameters: Iterable[Tensor]) -> list[str]:
        """The fewest module paths that cover these parameters."""
        return grouped({self.names[p]: None for p in parameters if p in self.names}, self.names.values())

    def observe(self, batch: Batch, in_eval: bool = False, essential: bool = False, **keep: bool) -> Observation:
        """A traced forward pass from the starting state."""
        with self.budget.spend("forward", self.sampler.size(batch), essential):
            self.reset()
            with evaluating(self.model) if in_eval else nullcontext():
                return Observation(self.step, batch, **keep).run()

    def take_step(self, window: Sequence[Batch], step: Step | None = None, essential: bool = False) -> float:
        with self.budget.spend("step", sum(map(self.sampler.size, window)), essential):
            while not (metrics := (step or self.step).run([batch.copy() for batch in window])):
                pass  # fp16 overflowed, and the scale is now lower
        return metrics[f"{self.program.phases[0].prefix}loss"]

    def train_on(
        self, windows: Sequence[Sequence[Batch]], factor: float = 1.0, essential: bool = False, **settings: float
    ) -> Iterator[float]:
        """Trains from the starting state for ever, and yields each loss.

        The learning rate is `factor` times the schedule's peak, so that neither warm-up nor decay hides
        what the model can do. `settings` override the optimizer's.
        """
        peaks, ramp = self.rates.peaks, min(self.rates.warm_up, LONGEST_WARM_UP) + 1
        self.reset()

        def take(number: int, window: Sequence[Batch]) -> float:
            for group, peak in zip(self.program.param_groups, peaks, strict=False):
                if number <= ramp:
                    group.update(settings | ({"lr": peak * factor * number / ramp} if peak else {}))
            return self.take_step(window, self.scratch, essential)

        return itertools.starmap(take, enumerate(itertools.cycle(windows), 1))

    def attempt(self, window: Sequence[Batch]) -> Exception | None:
        """A whole step from the starting state. Returns what it raised."""
        self.reset()
        try:
            self.take_step(window)
        except Exception as error:
            return error.with_traceback(None)
        return None

    def explain_failure(
        self,
        window: Sequence[Batch],
        error: Exception,
        reset: Callable[[], Any] | None = None,
        validating: bool = False,
    ) -> Finding:
        """Why a real step failed. `reset` goes back to the state in which it did."""
        source = self.step.val if validating else self.program.train
        return explain(self.step, window, source, reset or self.reset, validating) or STEP_FAILS.finding(
            f"A step raised {type(error).__name__}: {error}",
            samples=[index for batch in window for index in batch.indices or ()],
            help="It did not happen again on the same batch, so look for state outside the model.",
        )

    def downgrade_if_skipped(self, finding: Finding) -> Finding:
        """With on_failure=skip, a failure of only some batches does not stop the run, so it is only a warning."""
        return replace(finding, severity="warning") if self.config.on_failure == "skip" else finding
