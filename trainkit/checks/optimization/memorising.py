"""One run of the overfit sweep: training on a few samples, at a learning rate that is found on the way."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainkit.analysis.observation import Observation
from trainkit.checks.optimization.strides import change_since, sample_weights, typical_stride
from trainkit.data import Batch
from trainkit.engine import accuracy, evaluating, to_floats
from trainkit.findings import SettingsError, listed
from trainkit.preflight import Fit, Goal, Lab, Row, Verdict, fit

_QUICK_STEP = 1 / 1200  # of the budget; a model with a slower step gets only the runs that decide


@dataclass
class Run:
    batches: Sequence[Batch]
    sizes: list[int]
    fit: Fit
    factors: list[float]  # the learning rate of each epoch, as a multiple of the user's
    curve: list[float]  # the chosen metric after each epoch
    stride: float  # of the first update; see `typical_stride`
    ignores_input: bool = False

    @property
    def samples(self) -> int:
        return sum(self.sizes)

    @property
    def batch_size(self) -> int:
        return max(self.sizes)

    @property
    def succeeded(self) -> bool:
        """A custom loss that fell and then levelled off may have reached its unknown floor."""
        return self.fit.succeeded or (self.fit.verdict == "levels off" and not self.fit.goal.known)


@dataclass
class Steering:
    """Raises the rate while the loss falls slowly, and lowers it when the loss rises."""

    lab: Lab
    factor: float
    hurried: bool = False  # then the trend decides, ahead of the fit
    wary: bool = False  # then it gives up if the first updates raise the loss
    ceiling: float = 1e6
    used: list[float] = field(default_factory=list)
    has_risen: bool = False

    def judge(self, so_far: Fit) -> Verdict | None:
        goal, losses = so_far.goal, so_far.losses
        self.used.append(self.factor)
        if self.hurried and so_far.is_learning:
            return "learns"
        if len(losses) < 2:
            return None
        limit = 1.1 if self.wary and len(losses) <= 4 else 4
        if losses[-1] - goal.floor > limit * (goal.initial - goal.floor):
            return "diverges"
        if losses[-1] == losses[-2] and not has_gradient(self.lab):
            return "levels off" if goal.progress(losses[-1]) >= 0.1 else "stuck"
        fall = (losses[-2] - losses[-1]) / (losses[-2] - goal.floor)
        moved = abs(losses[0] - losses[-1]) / (goal.initial - goal.floor)
        if fall < -0.01:
            self.factor, self.has_risen = self.factor / 2, True
        elif not self.has_risen and moved < 0.005:  # a loss shows a new rate only two steps later, hence the care
            self.factor *= 10 if moved < 0.0005 else 2
        elif 0 < fall < 0.1:
            self.factor *= 1.03 if self.has_risen else 1.5 if fall < 0.04 else 1.2
        self.factor = min(self.factor, self.ceiling)
        return None


def memorise(lab: Lab, batches: Sequence[Batch], goal: Goal, epochs: int, rate: Steering | float) -> Run:
    """`rate` is a multiple of the user's, which is fixed or steered. Weight decay would grow with a steered one."""
    windows, metric, curve = [[batch] for batch in batches], lab.options.get("metric", "loss"), list[float]()
    if isinstance(rate, Steering):
        steps, factors = lab.train_on(windows, lambda: rate.factor, weight_decay=0.0), rate.used
    else:
        steps, factors = lab.train_on(windows, rate), [rate]
    before, strides = sample_weights(lab.program.optimized), list[float]()
    if metric != "loss":
        steps = _with_metric(lab, steps, batches, metric, curve)

    def judge(so_far: Fit) -> Verdict | None:
        if not strides:
            strides.append(typical_stride(before, change_since(before)))
        return rate.judge(so_far) if isinstance(rate, Steering) else None

    result = fit(steps, goal, len(batches), epochs, judge=judge)
    if isinstance(result.error, SettingsError):
        raise result.error
    sizes, curve = [lab.sampler.size(batch) for batch in batches], result.losses if metric == "loss" else curve
    return Run(batches, sizes, result, factors or [1.0], curve, max(strides, default=0.0))


def step_seconds(lab: Lab) -> float:
    """What an update on real batches should take. Scaling up a small batch's time also scales its fixed cost."""
    step, forward = (lab.budget.estimate(f"{kind}{lab.prefix}", lab.batch_size) for kind in ("step", "forward"))
    return min(step or math.inf, 4 * forward) * lab.config.accumulate


def is_quick(lab: Lab) -> bool:
    return step_seconds(lab) <= _QUICK_STEP * lab.config.checks.budget


def has_gradient(lab: Lab) -> bool:
    grads = (parameter.grad for parameter in lab.program.optimized if parameter.grad is not None)
    return any(grad.is_sparse or bool(grad.any()) for grad in grads)


def ignores_input(lab: Lab, batches: Sequence[Batch], tolerance: float = 0.0, seen: Observation | None = None) -> bool:
    """Whether the model, as it is now, gives the same output when other samples take the places of these.

    A falling loss cannot tell: positions, or dropout's masks, are enough to memorise a few targets.
    `seen` is a pass on the first batch that has been made already.
    """
    first, size = batches[0], lab.sampler.size(batches[0])
    if len(batches) > 1:
        other = batches[1]
    elif size > 1 and lab.sampler.has_rows(lab.first.batch):
        (other,) = lab.sampler.group([[Row(first, (row + 1) % size) for row in range(size)]])
    else:
        return False
    other = other._replace(epoch=first.epoch, number=first.number)  # for the same random numbers
    one, two = seen or lab.observe_as_is(first, whole=True), lab.observe_as_is(other, whole=True)
    outputs = _outputs(one), _outputs(two)
    if one.error or two.error or not outputs[0] or [t.shape for t in outputs[0]] != [t.shape for t in outputs[1]]:
        return False
    if one.main and two.main and torch.equal(one.main.target, two.main.target):
        return False  # the same output is then right
    return all((a - b).abs().max() <= tolerance * a.abs().max() for a, b in zip(*outputs, strict=True))


def _outputs(trace: Observation) -> list[Tensor]:
    found = [term.prediction for term in trace.terms] or ([trace.output[1]] if trace.output else [])
    return [tensor.float() for tensor in found if tensor.numel()]


def _with_metric(
    lab: Lab, steps: Iterator[float], batches: Sequence[Batch], metric: str, curve: list[float]
) -> Iterator[float]:
    for number, loss in enumerate(steps, 1):
        if number % len(batches) == 0:
            with evaluating(lab.model):
                curve.append(statistics.fmean(_metric(lab, batch, metric) for batch in map(Batch.copy, batches)))
        yield loss


def _metric(lab: Lab, batch: Batch, metric: str) -> float:
    outcome = lab.step.forward(batch)
    if metric in outcome.metrics:
        return to_floats([outcome.metrics[metric]])[0]
    answers = accuracy(lab.program.phases[0].objective, outcome)
    if metric != "accuracy" or answers is None:
        known = ["loss", *(["accuracy"] if answers else []), *outcome.metrics]
        raise SettingsError(f"metric={metric!r}: this step gives only {listed(known, 10)}")
    right, total = to_floats(answers)
    return right / total if total else math.nan
