"""When a scheduler steps: after every update, after every epoch, or after a validation."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

Cadence = Literal["step", "epoch", "validation"]


class Schedules:
    """Some schedulers, each stepped when it expects to be. `every` is the cadence of those that do not say."""

    def __init__(self, schedulers: Sequence[Any], every: Literal["step", "epoch"]) -> None:
        self.cadences = [(scheduler, cadence(scheduler, every)) for scheduler in schedulers]
        self.after_update = self._calls("step")  # each takes the number of updates made
        self.after_epoch = self._calls("epoch")  # and these the number of epochs

    def at(self, when: Cadence) -> list[Any]:
        return [scheduler for scheduler, own in self.cadences if own == when]

    def end_epoch(self, epochs: int) -> None:
        for call in self.after_epoch:
            call(epochs)

    def play(self, steps: int, epochs: int) -> None:
        """Steps them from the start of a run to this point, without training."""
        for scheduler, _ in self.cadences:
            if (optimizer := getattr(scheduler, "optimizer", None)) is not None:
                optimizer._opt_called = True  # or torch warns about the order
        for calls, count in ((self.after_update, steps), (self.after_epoch, epochs)):
            for number in range(1, count + 1):
                for call in calls:
                    call(number)

    def _calls(self, when: Cadence) -> list[Callable[[int], Any]]:
        def call_for(scheduler: Any) -> Callable[[int], Any]:
            if is_timms(scheduler):
                return scheduler.step_update if when == "step" else scheduler.step
            return lambda _: scheduler.step()

        return [call_for(scheduler) for scheduler in self.at(when)]


def cadence(scheduler: Any, every: Literal["step", "epoch"]) -> Cadence:
    if plateau_in(scheduler) is not None:
        return "validation"
    if is_timms(scheduler):
        return "epoch" if getattr(scheduler, "t_in_epochs", every == "epoch") else "step"
    return every


def is_timms(scheduler: Any) -> bool:
    """Whether it is told the time, by `step(epoch)` and `step_update(updates)`, as timm's schedulers are."""
    return hasattr(scheduler, "step_update") and bool(required_arguments(scheduler.step))


def required_arguments(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # one that is built in may have no signature
        return []
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty and p.name != "self"]  # which a wrapper may leave in


def plateau_in(scheduler: Any) -> ReduceLROnPlateau | None:
    """The scheduler itself if it follows a metric, or the one that timm's wraps."""
    inner = getattr(scheduler, "lr_scheduler", None) if is_timms(scheduler) else scheduler
    return inner if isinstance(inner, ReduceLROnPlateau) else None


def step_on_metric(scheduler: Any, value: float, epochs: int) -> None:
    scheduler.step(epochs, value) if is_timms(scheduler) else scheduler.step(value)


def optimizer_of(scheduler: Any, optimizers: Sequence[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    """The one whose rates it sets, or the first if it does not say."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return next((optimizer for optimizer in optimizers if optimizer.param_groups is groups), optimizers[0])


def learning_rates(groups: Iterable[Mapping[str, Any]]) -> list[float]:
    """Some optimizers have no rate, which counts as 0."""
    return [float(group.get("lr") or 0) for group in groups]
