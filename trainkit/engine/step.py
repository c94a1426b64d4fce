"""The one step: forward, backward, check, clip and update. Training, experiments and replay all run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainkit.config import Config
from trainkit.data import Batch, reseed
from trainkit.engine import closures, loss_scale, stand_ins
from trainkit.engine.errors import rejection
from trainkit.engine.objective import Outcome
from trainkit.engine.program import Phase, Program
from trainkit.engine.schedules import Schedules
from trainkit.engine.totals import Totals, Weights
from trainkit.engine.updates import step_optimizer
from trainkit.engine.weighting import ByCount
from trainkit.findings import Finding
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy


class Step:
    """Runs the program's phases in order. The strategy does whatever depends on the number of ranks."""

    def __init__(self, program: Program, config: Config, strategy: Strategy, scaler: Any = None) -> None:
        assert config.seed is not None
        self.program, self.config, self.strategy = program, config, strategy
        self.seed, self.clip_norm, self.device = config.seed, config.clip_norm, strategy.ranks.device
        self.scaler = (scaler or torch.amp.GradScaler(self.device.type)) if config.precision == "fp16" else None
        self.activity = "forward"  # what it is doing, or was when it raised: load, forward, backward or update
        self.batch: Batch | None = None  # the batch that it is, or was, working on
        self.phase = program.phases[0]  # likewise the phase, and the validation data
        self.val = next(iter(program.vals.values()), None)
        self.weightless: list[int] = []  # the numbers of the batches that had no targets, in the last weighted step
        self.report_once: Callable[[Finding], None] = lambda finding: None  # set while it trains
        self.by_count, self.schedules = (
            config.weighting != "batch",
            Schedules(program.schedulers, config.schedule_every),
        )
        self._optimizers = program.optimizers
        self.with_modes: list[Any] = [o for o in self._optimizers if hasattr(o, "train") and hasattr(o, "eval")]
        self._held: list[int] | None = None

    def run(
        self,
        batches: Sequence[Batch],
        size: int | None = None,
        before_update: Callable[[], bool | None] = lambda: None,
        update: bool = True,
        ends_epoch: bool = False,
        number: int = 1,
        metrics: dict[str, float] | None = None,
    ) -> dict[str, float]:
        """Makes update `number` with this rank's `batches`, out of `size` on all ranks, and returns the metrics.

        After an fp16 overflow there are none, and nothing was updated. Anything else that is unsound raises BadStep.
        `before_update` returns whether it may have changed the gradients. `metrics` is filled phase by phase, and a
        phase that is in it already is not run: so a step that failed goes on where it stopped.
        """
        metrics, size = {} if metrics is None else metrics, size or len(batches)
        for optimizer in self.with_modes:  # as schedule-free ones have
            optimizer.train()
        for phase in self.program.phases:
            if f"{phase.prefix}loss" in metrics:
                continue
            self.phase, prefix = phase, phase.prefix
            shares, means, norm = self.backward(batches, size, ends_epoch)
            loss = means[f"{prefix}loss"]
            if math.isfinite(loss + norm):
                changed = before_update()
                rate = float(phase.optimizers[0].param_groups[0].get("lr") or 0)
                if update:
                    self.clip(self._norm() if changed and self.clip_norm else norm)
                    self._update(loss, batches)
                metrics |= means | {f"{prefix}lr": rate, f"{prefix}grad_norm": norm}
            # In fp16, a finite loss with an infinite gradient only means that the loss scale is too high.
            elif not (self.scaler and math.isfinite(loss) and self.scaler.get_scale() > 1):
                raise rejection(self, batches, shares, norm)
            if self.scaler:  # after an overflow, this lowers the scale
                self.scaler.update()
        for schedule in self.schedules.after_update if metrics and update else ():
            schedule(number)
        return metrics

    def forward(
        self, batch: Batch, purpose: str = "train/model", phase: Phase | None = None, last: bool = True
    ) -> Outcome:
        """The loss of one batch. Seeding the generators from its position is what makes a step repeatable."""
        self.batch, self.activity = batch, "load"
        if batch.error is not None:
            raise batch.error
        self.activity, phase, program = "forward", phase or self.phase, self.program
        reseed(self.seed, purpose + phase.prefix, batch.epoch, batch.number, self.device)
        model = program.model if program.compiled is None else program.compiled
        return self.strategy.forward(phase.objective, model, batch.data, last)

    def zero_grad(self) -> None:
        held = [id(p) for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        if held != self._held:  # a callback may add or replace some
            self._parameters, self._held = self.program.parameters, held
        for parameter in self._parameters:
            parameter.grad = None

    def alone(self, **changes: Any) -> Step:
        """The same step for experiments: uncompiled, and in this process only. `changes` are to its program."""
        program = replace(self.program, compiled=None, **changes)
        step = Step(program, self.config, Strategy(Ranks(self.device)), self.scaler)
        step.val = self.val
        return step

    def backward(self, batches: Sequence[Batch], size: int, ends_epoch: bool) -> tuple[list[Totals], Any, float]:
        """Leaves the mean gradients, unscaled. Returns the totals, by rank if unsound, their means and the norm."""
        self.zero_grad()
        weights = (ByCount if size > 1 and self.by_count else Weights)(self, self.phase)
        if any(batch.error is not None for batch in batches):
            weights.reject()
            batches = ()
        for batch, share, last in self._turns(batches, size, ends_epoch):
            try:
                outcome = self.forward(batch, phase=weights.phase_for(batch), last=last and weights.is_agreed)
            except stand_ins.Again:
                continue
            # The strategy then averages over the ranks.
            loss, weight = outcome.loss, weights.weigh(outcome, share) * self.strategy.ranks.size / size
            self.activity, loss = "backward", loss if type(weight) is float and weight == 1 else loss * weight
            del outcome  # the model's output may be large
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        if isinstance(weights, ByCount) and not weights.is_agreed:
            weights.agree()
        sums, norm = self.strategy.average(weights.measured, self._unscaled_norm)
        shares, norm = weights.shares(norm) if sums is None else ([Totals(sums)], norm)
        totals, norm = Totals.merged(shares), self._norm() if norm == math.inf else norm
        if isinstance(weights, ByCount) and (count := totals["loss"][1]) != size:  # which only now is known
            weights.scale_gradients(size / count)
            norm *= size / count
        return shares, totals.means(self.phase.prefix), norm

    def clip(self, norm: float) -> None:
        if self.clip_norm is not None and norm > self.clip_norm:
            torch._foreach_mul_(self._gradients(), self.clip_norm / (norm + 1e-6))

    def _turns(self, batches: Sequence[Batch], size: int, ends_epoch: bool) -> Iterable[tuple[Batch, float, bool]]:
        """Each batch to run, how much of it is real, and whether it is the last."""
        if self.strategy.begin_step(size, self.config.accumulate, ends_epoch):
            return stand_ins.turns(self, batches, self.program.train, listen=not self.strategy.holds_collectives)
        return [(batch, 1, batch is batches[-1]) for batch in batches]

    def _gradients(self) -> list[Tensor]:
        groups = (group for optimizer in self.phase.optimizers for group in optimizer.param_groups)
        return [grad for group in groups for parameter in group["params"] if (grad := parameter.grad) is not None]

    def _unscaled_norm(self) -> Tensor | float:
        if self.scaler:
            loss_scale.unscale(self.scaler, self.phase.optimizers, self.device)
        return self.strategy.grad_norm(self._gradients())

    def _norm(self) -> float:
        norm = float(self.strategy.grad_norm(grads := self._gradients()))
        # Perhaps only the sum of squares overflowed.
        return float(self.strategy.grad_norm(grads, exact=True)) if norm == math.inf else norm

    def _update(self, loss: float, batches: Sequence[Batch]) -> None:
        self.activity = "update"
        for optimizer in self.phase.optimizers:
            try:
                step_optimizer(optimizer)
                continue
            except Exception as error:
                if "closure" not in str(error).lower():  # some declare it optional, and only then ask for it
                    raise
            closures.update(self, optimizer, loss, batches)
