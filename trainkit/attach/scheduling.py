"""A scheduler that a foreign loop never steps, or steps at another rate than its periods are counted in."""

import copy
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from weakref import ref

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit.analysis.sandbox import sandbox
from trainkit.attach.epochs import Epochs
from trainkit.attach.stack import Stack
from trainkit.config import Config
from trainkit.engine import Schedules, learning_rates, plateau_in
from trainkit.findings import Code, Finding, counted

_WRONG_RATE = ("schedule-too-slow", "schedule-decays-early", "schedule-rebounds")
_SECONDS = 1.0  # for playing a schedule to the run's end


SCHEDULER_NEVER_STEPPED = Code(
    "scheduler-never-stepped",
    severity="warning",
    stage="watch",
    means="the optimizer has a scheduler, but the loop never steps it, so the learning rate stays where it began.",
    measured="in the second epoch, none of the optimizer's `torch.optim` schedulers has been stepped, and its rates "
    "are unchanged. A `step()` in the source that is yet to come clears the loop: one in an outer loop, or under a "
    "count such as `if epoch >= 10`. With no DataLoader to tell the epochs, and for a plateau schedule, the source "
    "must have no `step()` of a scheduler at all.",
    fix="call `scheduler.step()` after each epoch, or after each update if its periods are counted in updates.",
    limits="another file may step it later in the run.",
    about_learning=False,
)


class _Moment(NamedTuple):
    """Just before an update."""

    ticks: tuple[int, ...]  # each scheduler's steps
    rates: list[float]
    epoch: int
    fetched: int  # batches in this epoch


class Scheduling:
    """The schedulers of one optimizer. Make it just before that one's first update."""

    def __init__(self, optimizer: Optimizer, found: Iterable[LRScheduler], epochs: Epochs, stack: Stack) -> None:
        own = [s for s in found if getattr(getattr(s, "optimizer", None), "param_groups", 0) is optimizer.param_groups]
        parts = {id(part) for scheduler in own for part in getattr(scheduler, "_schedulers", ())}
        outermost = [scheduler for scheduler in own if id(scheduler) not in parts]
        self._schedulers, self._epochs = [ref(scheduler) for scheduler in own], epochs
        self._names = [type(scheduler).__name__ for scheduler in outermost]
        self._follows_metric = any(map(plateau_in, own))
        self._calls = stack.scheduler_calls() if own else []
        self._place = stack.place()
        self._moments: list[_Moment] = []  # the first three, and the latest
        self._twin = None
        if len(outermost) == 1 and not self._follows_metric and getattr(outermost[0], "last_epoch", 0) <= 1:
            self._twin = _twin(outermost[0])
        # The codes that are still to be decided.
        self.open = {SCHEDULER_NEVER_STEPPED.name} if own else set()
        if self._twin is not None and not self._is_occasional_by_epoch():
            self.open.add(_WRONG_RATE[0])

    def on_update(self, optimizer: Optimizer, step: int, planned_epochs: int | None) -> Iterator[Finding]:
        if not self.open:
            return
        ticks = tuple(getattr(scheduler(), "last_epoch", 0) for scheduler in self._schedulers)
        reading = self._epochs.current
        epoch = self._epochs.number + (reading is not None and not reading.is_epoch)  # it counts from the second batch
        now = _Moment(ticks, learning_rates(optimizer.param_groups), epoch, reading.fetched if reading else 0)
        self._moments[3:] = [now]
        first = self._moments[0]
        if now[:2] != first[:2]:
            self.open.discard(SCHEDULER_NEVER_STEPPED.name)
        if self._epochs.number > first.epoch > 0 and SCHEDULER_NEVER_STEPPED.name in self.open:
            self.open.clear()
            if not any(call.is_occasional or call.is_coming or self._follows_metric for call in self._calls):
                yield self._never_stepped("a whole epoch")
        elif _WRONG_RATE[0] in self.open and planned_epochs and reading and reading.length and len(self._moments) > 2:
            yield from self._judge_rate(step, planned_epochs, reading.length)

    def on_end(self, updates: int) -> Iterator[Finding]:
        if SCHEDULER_NEVER_STEPPED.name in self.open and len(self._moments) > 2 and not self._calls:
            self.open.clear()
            yield self._never_stepped(counted(updates, "update"))

    def _is_occasional_by_epoch(self) -> bool:
        """With several calls, of which some wait, the rate of stepping may change later, as after a warm-up."""
        return len(self._calls) > 1 and any(call.is_occasional for call in self._calls)

    def _never_stepped(self, span: str) -> Finding:
        return SCHEDULER_NEVER_STEPPED.finding(
            f"The scheduler {self._names[0]} was not stepped in {span}, so the learning rate stays at "
            f"{max(self._moments[0].rates):.3g}.",
            ["scheduler", self._names[0], *self._place.where()],
            step=1,
            help="Call scheduler.step() after each epoch, or after each update if its periods count updates.",
        )

    def _judge_rate(self, step: int, epochs: int, batches: int) -> Iterator[Finding]:
        first, second, third = self._moments[:3]
        now = self._moments[-1]
        ticks, per_update = max(second.ticks) - max(first.ticks), second.fetched - first.fetched
        is_regular = first.epoch == third.epoch and per_update > 0 and max(third.ticks) - max(second.ticks) == ticks
        if is_regular and not ticks and self._epochs.number <= first.epoch:
            return  # it may step when the epoch ends
        self.open.discard(_WRONG_RATE[0])
        if not is_regular or (not ticks and max(now.ticks) - max(first.ticks) != 1):
            return
        with sandbox({"scheduler": self._twin}, traceable=False), warnings.catch_warnings(action="ignore"):
            finding = _wrong_rate(self._twin, epochs, math.ceil(batches / per_update), ticks)
        if finding is not None:
            place = self._calls[0].place if len(self._calls) == 1 else self._place
            yield replace(finding, where=[*finding.where, *place.where()], step=step, stage="watch")


def _wrong_rate(scheduler: Any, epochs: int, updates: int, ticks: int) -> Finding | None:
    """`updates` are an epoch's, and `ticks` the scheduler's steps in each: 0 if it steps by epochs.

    A schedule that only fits the run badly is left alone, since the loop may break off long before its last epoch.
    """
    course, finding = _play(scheduler, epochs, updates * ticks or updates, by_epoch=not ticks)
    if finding is None:
        return None
    if not ticks:
        hint = "Call scheduler.step() after each update, or give its periods in epochs."
        return replace(finding, help=hint) if finding.code == "schedule-too-slow" else None
    if ticks > 1 and _play(scheduler, epochs, updates, by_epoch=False)[1] is None:
        cause = f"The scheduler is stepped {ticks} times for each update, but its periods count updates."
        return replace(finding, message=cause, help="Call scheduler.step() only where optimizer.step() is called.")
    if min(course.curve[course.warm_up : 3 * epochs] or [course.peak]) > course.peak / 2:
        return None
    return replace(finding, help="Call scheduler.step() once after each epoch, or give its periods in updates.")


def _play(scheduler: Any, epochs: int, steps: int, by_epoch: bool) -> tuple[Any, Finding | None]:
    """The rates of a run with so many `steps` in an epoch, and what preflight's rules would say of them."""
    # Imported here, since they load preflight.
    from trainkit.checks.optimization.curves import judge_shape
    from trainkit.preflight.rates import Span, play

    twin, config = _twin(scheduler), Config(epochs=epochs)
    schedules = Schedules([twin], "epoch" if by_epoch else "step")
    span = Span(steps, epochs * steps)
    course = play(schedules, twin.optimizer.param_groups, span, config.limits(), time.monotonic() + _SECONDS)
    if not (course.total and course.peak) or len(course.curve) < 2:
        return course, None
    run = cast(Any, SimpleNamespace(config=config, **span._asdict()))  # all that the rules read of a Lab
    found = judge_shape(run, course, course.total, ["scheduler", type(scheduler).__name__])
    return course, next((f for f in found if f.code in _WRONG_RATE and f.severity != "info"), None)


def _twin(scheduler: Any, optimizer: Any = None) -> Any:
    """A copy that sets the rates of a stand-in with no parameters."""
    if optimizer is None:
        groups = [group | {"params": []} for group in scheduler.optimizer.param_groups]
        optimizer = SimpleNamespace(param_groups=copy.deepcopy(groups), step=None, _opt_called=True)

    def copied(value: Any) -> Any:
        if isinstance(value, LRScheduler):
            return _twin(value, optimizer)
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return optimizer if hasattr(value, "param_groups") else value

    twin = object.__new__(type(scheduler))
    # Some libraries put a wrapper of `step`, bound to the original, on the instance.
    vars(twin).update({name: copied(value) for name, value in vars(scheduler).items() if name != "step"})
    return twin
