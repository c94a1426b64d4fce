"""The Lab, which every check gets: it runs experiments with the user's real step on real batches."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.analysis.precision import real_precision
from trainkit.data import Batch, fingerprint
from trainkit.engine import NonFiniteError, Step, evaluating
from trainkit.failure.attempt import Attempt
from trainkit.failure.explain import explain
from trainkit.findings import Code, Finding, Rule, grouped
from trainkit.preflight.budget import Budget, OutOfTime
from trainkit.preflight.counting import passes_beside
from trainkit.preflight.precision import Precision
from trainkit.preflight.rates import Rates, Span, dry_run, own_warm_up
from trainkit.preflight.results import Results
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
    """A check may change the model and optimizer freely: `reset` puts back the state that training starts from.

    If the program has several phases, most checks get a Lab for each, whose `program` has only that one.
    """

    def __init__(self, step: Step, span: Span, reset: Callable[[], Any], budget: Budget) -> None:
        self.step, self.program, self.model, self.config = step, step.program, step.program.model, step.config
        self.span, self.steps_per_epoch, self.total_steps = span, span.steps_per_epoch, span.total_steps
        self.whole: Lab = self  # the Lab of all phases together
        self.phases: list[Lab] = [self]
        self.prefix = step.program.phases[-1].prefix  # of the phase that an experiment ends with
        self.foreign: set[Tensor] = set()  # the parameters that only other phases train; `names` leaves them out
        self.reset, self.budget, self.sampler = reset, budget, Sampler(step.program.train)
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        self.initial_fingerprints = {parameter: fingerprint(parameter) for parameter in step.program.parameters}
        self.scratch = step.alone(schedulers=())  # for experiments, which set the learning rate themselves
        self.precision = Precision(step)
        self.noise: float | None = None  # how far two equal passes differ; see influence.py
        self.warnings: list[warnings.WarningMessage] = []  # those of real steps, not of experiments
        self.has_callbacks = False  # the user's own, which no check runs
        self.adds_metrics = False  # whether one of those may add a metric to a validation
        self.options: dict[str, Any] = {}  # the arguments of a tool that runs one stage
        self.blocks: Mapping[str, nn.Module] = {}  # by path, those that FSDP gathers one at a time
        self.blocker: str | None = None  # why no check can run the step
        self.uncovered: list[Finding] = []  # bad settings that showed only after another bug was undone
        self._main_at: tuple[int, int] | None = None  # so that all passes are compared by the same term
        self.learns: bool | None = None  # the overfit sweep's verdict, which sets the severity of some findings

    @property
    def phase_name(self) -> str:
        """Empty unless this is one phase of several."""
        return "" if self.program is self.whole.program else self.prefix.removesuffix("/")

    @cached_property
    def sampled(self) -> tuple[list[Batch], Batch | None]:
        """Batches from across the epoch, and its short last batch."""
        return self.sampler.spread(max(_MIN_BATCHES, _MIN_SAMPLES // (self.program.train.batch_size or _MIN_SAMPLES)))

    @cached_property
    def _tried(self) -> list[Observation]:
        """A forward pass on each sampled batch. For a slow model it stops at the first pass that works."""
        if len(self.phases) > 1:
            return [trace for phase in self.phases for trace in phase._tried]
        found: list[Observation] = []
        with suppress(OutOfTime):
            for batch in self.sampled[0]:
                seconds = self.budget.estimate(f"forward{self.prefix}", self.sampler.size(batch))
                if seconds > self.config.checks.budget / 100 and any(trace.error is None for trace in found):
                    break
                found.append(self._try(batch, essential=not found))
        return found

    def _try(self, batch: Batch, essential: bool) -> Observation:
        """The real precision decides whether a batch works. If it does, the checks read a pass in float32."""
        with self.precision.full(False), self.recording_warnings():
            trace = self.observe(batch, essential=essential)
        with self.precision.full():
            return self.observe(batch, essential=essential) if self.precision.adds_to(trace) else trace

    @cached_property
    def passes(self) -> list[Observation]:
        """Those passes, less the ones whose loss is 0/0 for want of targets, if training can take that."""
        sound = next((trace.batch for trace in self._tried if trace.error is None), None)

        def is_harmless(trace: Observation) -> bool:
            if sound is None or not isinstance(trace.error, NonFiniteError):
                return False
            self.reset()
            with self.precision.full(False):
                return passes_beside(self.scratch, trace.batch, sound)

        return [trace for trace in self._tried if not is_harmless(trace)]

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
        failed = {id(trace.batch) for trace in self._tried if trace.error is not None}
        usable = [batch for batch in self.sampled[0] if batch.error is None and id(batch) not in failed]
        if self.budget.estimate(f"forward{self.prefix}", self.batch_size) < self.config.checks.budget / 100:
            return usable
        small = [self.sampler.head(batch, 2) for batch in usable]
        return small if self.observe(small[0], essential=True).error is None else usable

    @cached_property
    def rates(self) -> Rates:
        self.reset()
        rates = dry_run(self.step, self.span, self.config.checks.budget / 20)
        self.reset()
        return rates

    def run(self, rule: Rule) -> Results:
        """Runs a check, in the precision that it asks for."""
        self.precision.begin_check()
        with self.precision.full(not rule.real_precision):
            yield from rule.function(self)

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
        names = self.whole.names
        return grouped({names[p]: None for p in parameters if p in names}, names.values())

    def is_foreign(self, op: Op) -> bool:
        """Whether this operation's weights are another phase's to train."""
        return not self.foreign.isdisjoint(op.weights)

    def lead_up(self, window: Sequence[Batch], in_eval: bool = False, update: bool = False) -> None:
        """Runs the phases before this one."""

    def finish_step(self, window: Sequence[Batch]) -> None:
        """Runs the phases after this one."""

    def observe(self, batch: Batch, in_eval: bool = False, essential: bool = False, **keep: bool) -> Observation:
        """A traced forward pass from the starting state."""
        phase = self.phases[-1]
        # A loss that is written by hand is known only by its gradient.
        by_hand = in_eval and keep.get("whole") and any(term.by_hand for term in self.first.terms)

        def run() -> Observation:
            self.reset()
            phase.lead_up([batch], in_eval)
            with (
                evaluating(self.model) if in_eval else nullcontext(),
                torch.enable_grad() if by_hand else nullcontext(),
            ):
                return Observation(phase.step, batch, **keep).run()

        with self.budget.spend(self.precision.timed_as(f"forward{self.prefix}"), self.sampler.size(batch), essential):
            trace = self.precision.trace(run, in_eval)
        if phase._main_at is None and trace.error is None and trace.main:
            phase._main_at = len(trace.terms), trace.terms.index(trace.main)
        trace.main_at = phase._main_at
        return trace

    def observe_as_is(self, batch: Batch, **keep: bool) -> Observation:
        """A traced forward pass, from the state that the model is in now."""
        with self.budget.spend(f"forward{self.prefix}", self.sampler.size(batch)):
            return self.precision.trace(lambda: Observation(self.step, batch, **keep).run())

    def take_step(
        self, window: Sequence[Batch], step: Step | None = None, essential: bool = False, update: bool = True
    ) -> float:
        """Returns the last phase's loss, and leaves its gradients. By default, the step is that of all phases."""
        step, grads = step or self.whole.step, dict[Tensor, Tensor | None]()
        last, parameters = step.program.phases[-1], step.program.parameters

        def keep_gradients() -> None:  # an optimizer with a closure computes others, or clears them
            if step.phase is last:
                grads.update((parameter, parameter.grad) for parameter in parameters)

        def run() -> None:
            while f"{last.prefix}loss" not in metrics:  # or else fp16 overflowed, and the scale is now lower
                copies = [batch.copy() for batch in window]
                step.run(copies, before_update=keep_gradients, update=update, metrics=metrics)

        metrics: dict[str, float] = {}
        rows = sum(map(self.sampler.size, window))
        with self.budget.spend(self.precision.timed_as(f"step{last.prefix}"), rows, essential):
            self.precision.step(run)
        for parameter, grad in grads.items():
            if grad is not parameter.grad:
                parameter.grad = grad
        return metrics[f"{last.prefix}loss"]

    def train_on(
        self,
        windows: Sequence[Sequence[Batch]],
        factor: float | Callable[[], float] = 1.0,
        essential: bool = False,
        only: Any = None,
        **settings: float,
    ) -> Iterator[float]:
        """Trains from the starting state for ever, and yields each loss.

        The learning rate is `factor` times the schedule's peak, so that neither warm-up nor decay hides
        what the model can do. A function is asked for the factor before each step, and gets no warm-up at all.
        With `only`, the factor is for that optimizer alone. `settings` override the optimizer's.
        """
        peaks, ramp = self.rates.peaks, min(self.rates.warm_up, LONGEST_WARM_UP) + 1
        self.reset()

        def take(number: int, window: Sequence[Batch]) -> float:
            if number > 1:
                self.finish_step(windows[(number - 2) % len(windows)])
            if callable(factor) or number <= ramp:
                scale, warmth = (factor(), 1.0) if callable(factor) else (factor, number / ramp)
                for group, peak in zip(self.whole.program.param_groups, peaks, strict=False):
                    is_scaled = only is None or any(group is own for own in only.param_groups)
                    group.update(settings | ({"lr": peak * (scale if is_scaled else 1) * warmth} if peak else {}))
                    group.update({"warmup_steps": 0} if own_warm_up(group) else {})  # the ramp takes its place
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

    @real_precision()
    def explain_failure(
        self,
        window: Sequence[Batch],
        error: Exception,
        reset: Callable[[], Any] | None = None,
        validating: bool = False,
    ) -> Finding:
        """Why a real step failed. `reset` goes back to the state in which it did."""
        whole, phase = self.whole, self.phases[-1]

        def restore() -> None:
            (reset or self.reset)()
            if scaler := whole.step.scaler:  # at a higher scale, a gradient that is not finite passes for an overflow
                scaler.load_state_dict(scaler.state_dict() | {"scale": 1.0})

        if len(whole.phases) > 1 and Attempt(whole.step, restore, validating)(window, update=True):
            phase = next(each for each in whole.phases if each.prefix == whole.step.phase.prefix)

        def start() -> None:
            restore()
            phase.lead_up(window, validating, update=True)

        phase.step.val = whole.step.val
        source = whole.step.val if validating else self.program.train
        return explain(phase.step, window, source, start, validating) or STEP_FAILS.finding(
            f"A step raised {type(error).__name__}: {error}",
            samples=[index for batch in window for index in batch.indices or ()],
            help="It did not happen again on the same batch, so look for state outside the model.",
        )

    def downgrade_if_skipped(self, finding: Finding) -> Finding:
        """With on_failure=skip, a failure of only some batches does not stop the run, so it is only a warning."""
        return replace(finding, severity="warning") if self.config.on_failure == "skip" else finding
