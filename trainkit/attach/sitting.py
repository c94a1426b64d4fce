"""Tells the Babysitter of a foreign loop's updates, as the trainer would: in steps, each of one phase or several."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from torch.optim import Optimizer

from trainkit.attach.drift import Drift
from trainkit.attach.followed import Update
from trainkit.attach.records import Records
from trainkit.attach.stack import Stack
from trainkit.babysitter.callback import Babysitter, internal_error_finding
from trainkit.babysitter.notices import STAGE
from trainkit.babysitter.records import groups_by_parameter, trainable
from trainkit.callbacks import Run
from trainkit.data import non_finite
from trainkit.engine import learning_rates
from trainkit.failure.numerics import NON_FINITE_GRADIENT, NON_FINITE_LOSS
from trainkit.findings import Finding, TrainingFailure, grouped, listed

_SETTLED = 10  # steps, after which the Babysitter has formed an idea of the loss


class Sitting:
    """A step ends when every optimizer has made its update, or when one makes its next.

    The first optimizer's loss is the run's. Once another follows a loss of its own, as in a GAN, none is.
    """

    def __init__(self, records: Records, expected: int = 0) -> None:
        """`expected` is the number of optimizers, if that is known."""
        self.run, self.babysitter, self._records, self._expected = records.run, Babysitter(), records, expected
        self._stack = Stack()
        self._began: int | None = None  # the step after which this Babysitter started
        self._drift: Drift | None = None
        self._lead: set[int] = set()  # the ids of the parameters that the run's loss trains
        self._has_phases = False
        self._done: list[tuple[int, float | None]] = []  # this step's updates: the optimizer's id, and its loss
        self._row: dict[str, Any] = {}
        self._grad_scale = 1.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            self.end_step()
            if kind is None and self._drift is not None:
                self.report(self._drift.on_end())
        except Exception as error:
            self.run.report(internal_error_finding(self.run.step, error))

    def before_update(self, update: Update) -> None:
        run, optimizer = self.run, update.optimizer
        if any(key == id(optimizer) for key, _ in self._done):
            self.end_step()
        if not math.isfinite(update.grad_norm + (update.loss or 0)):
            self._stop_unless_finite(optimizer, update.loss or 0)
        run.optimizer = optimizer
        if optimizer not in run.known:
            self._meet(optimizer)
        if update.loss is not None and any(loss not in (None, update.loss) for _, loss in self._done):
            self._has_phases = True
        if not self._done:
            run.step += 1
        name = run.known[optimizer] = run.known[optimizer] or (self._name(optimizer) if self._has_phases else "")
        self._done.append((id(optimizer), update.loss))
        values = {"loss": update.loss, "lr": learning_rates(optimizer.param_groups)[0], "grad_norm": update.grad_norm}
        self._row |= {f"{name}/{key}".lstrip("/"): value for key, value in values.items() if value is not None}
        self._grad_scale, run.phase, run.updating = update.grad_scale, name or None, True
        self.babysitter.before_update(run)
        run.phase, run.updating = None, False

    def after_update(self, update: Update) -> None:
        # In the first step, it cannot be known whether another optimizer follows.
        is_first = not self._expected and self.run.step == (self._began or 0) + 1
        if len(self._done) >= max(self._expected, len(self.run.known)) and not is_first:
            self.end_step()

    def end_step(self) -> None:
        if not self._done:
            return
        run = self.run
        row, self._row, self._done = {"step": run.step} | self._row, {}, []
        self._records.on_step(row)
        self.babysitter.on_step(run, row | {"grad_scale": self._grad_scale})
        self._drift = self._drift or Drift(run.model)
        self.report(self._drift.on_step(run.step))

    def on_validation(self, measure: Callable[[], Mapping[str, float]]) -> None:
        try:
            self.end_step()
            if self._began is not None and (metrics := dict(measure())):
                self._records.on_validation(metrics)
                self.babysitter.on_validation(self.run, metrics)
        except Exception as error:
            self.report(internal_error_finding(self.run.step, error))

    def report(self, finding: Finding | None) -> None:
        self.babysitter.notices.report(self.run, finding)

    def _meet(self, optimizer: Optimizer) -> None:
        run, held = self.run, groups_by_parameter([optimizer]).keys()
        succeeds = not self._has_phases and not self._done and not self._lead.isdisjoint(held)
        if succeeds:
            run.known.pop(next((old for old, name in run.known.items() if not name), optimizer), None)
        is_lead = succeeds or self._began is None
        run.known[optimizer] = "" if is_lead else self._name(optimizer)
        self._lead = set(held) if is_lead else self._lead
        if self._began is None:
            self._start(run)
        elif succeeds and run.step - self._began >= _SETTLED:
            # A new stage or fold may have another loss, so the earlier rows of the log must not count.
            self._start(replace(run, run_dir=None))

    def _start(self, run: Run) -> None:
        notices, self.babysitter, self._began = self.babysitter.notices, Babysitter(), run.step
        self.babysitter.on_start(run)
        own = self.babysitter.notices
        own.given += notices.given
        own.preflight += [code for code in notices.preflight if code not in own.preflight]

    def _name(self, optimizer: Optimizer) -> str:
        """The part of the model that it trains, or else its class."""
        held, named = groups_by_parameter([optimizer]), dict(self.run.model.named_parameters())
        parts = grouped([name for name, parameter in named.items() if id(parameter) in held], named)
        name = parts[0] if len(parts) == 1 and parts[0] not in ("val", "ema") else type(optimizer).__name__
        return _unique(name, self.run.known.values())

    def _stop_unless_finite(self, optimizer: Optimizer, loss: float) -> None:
        """The norm of finite gradients can overflow, so this looks at the values."""
        step, named = self.run.step + (not self._done), trainable(self.run.model, optimizer)
        bad_grads = non_finite((name, parameter.grad) for name, parameter in reversed(named.items()))
        if math.isfinite(loss) and not bad_grads:
            return
        code, what = NON_FINITE_LOSS, f"the loss is {loss}"
        if math.isfinite(loss):
            code, what = NON_FINITE_GRADIENT, f"the gradient of {listed(bad_grads)} is NaN or infinite"
        finding = code.finding(
            f"In step {step} {what}, so the update was not made and the weights are as they were.",
            [*bad_grads, *self._stack.place().where()],
            [index for batch in self.run.batches for index in batch.indices or ()],
            step=step,
            stage=STAGE,
            help="Look at the batch with trainkit.inspect_batch, and rerun it under detect_anomaly.",
        )
        self.run.report(finding)
        raise TrainingFailure(self._records.journal.findings)


def _unique(name: str, taken: Iterable[str]) -> str:
    same = [other for other in taken if other.partition("-")[0] == name]
    return f"{name}-{len(same) + 1}" if same else name
