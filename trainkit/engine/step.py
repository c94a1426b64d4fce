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
from trainkit.engine import loss_scale, stand_ins
from trainkit.engine.counting import Axis
from trainkit.engine.errors import rejection
from trainkit.engine.objective import Outcome
from trainkit.engine.program import Phase, Program
from trainkit.engine.schedules import follows_validation
from trainkit.engine.totals import Totals, to_floats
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
        self.report_once: Callable[[Finding], None] = lambda finding: None  # set while it trains
        self.val_axis: Axis | None = None  # where the samples lie in a validation stream's batches
        self._optimizers = program.optimizers
        self._held: list[int] | None = None
        self._schedulers = [scheduler for scheduler in program.schedulers if not follows_validation(scheduler)]

    def run(
        self,
        batches: Sequence[Batch],
        size: int | None = None,
        before_update: Callable[[], bool | None] = lambda: None,
        update: bool = True,
        ends_epoch: bool = False,
    ) -> dict[str, float]:
        """Trains on this rank's `batches`, out of `size` batches on all ranks, and returns the metrics.

        After an fp16 overflow there are none, and nothing was updated. Anything else that is unsound raises BadStep.
        `before_update` returns whether it may have changed the gradients.
        """
        metrics: dict[str, float] = {}
        size = size or len(batches)
        for phase in self.program.phases:
            own, norm = self._backward(phase, batches, size, ends_epoch)
            shares = self.strategy.gather(own)
            totals = Totals.merged(shares)
            loss, count = totals["loss"]
            if math.isfinite(loss + norm):
                if count not in (0, size) and norm:  # the mean is over the counts, which only now are known
                    torch._foreach_mul_(_gradients(phase), size / count)
                    norm *= size / count
                changed = before_update()
                rate = float(phase.optimizers[0].param_groups[0].get("lr") or 0)
                metrics |= totals.means(phase.prefix) | {f"{phase.prefix}lr": rate, f"{phase.prefix}grad_norm": norm}
                if update:
                    self._update(phase, self._norm(phase) if changed and self.clip_norm else norm)
            # In fp16, a finite loss with an infinite gradient only means that the loss scale is too high.
            elif not (self.scaler and math.isfinite(loss) and self.scaler.get_scale() > 1):
                raise rejection(self, batches, shares, norm)
            if self.scaler:  # after an overflow, this lowers the scale
                self.scaler.update()
        if metrics and update:
            for scheduler in self._schedulers:
                scheduler.step()
        return metrics

    def forward(
        self, batch: Batch, purpose: str = "train/model", phase: Phase | None = None, last: bool = True
    ) -> Outcome:
        """The loss of one batch. Seeding the generators from its position is what makes a step repeatable."""
        self.batch, self.activity = batch, "load"
        if batch.error is not None:
            raise batch.error
        self.activity = "forward"
        reseed(self.seed, purpose, batch.epoch, batch.number, self.device)
        program = self.program
        model = program.model if program.compiled is None else program.compiled
        return self.strategy.forward((phase or program.phases[0]).objective, model, batch.data, last)

    def zero_grad(self) -> None:
        held = [id(p) for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        if held != self._held:  # a callback may add or replace some
            self._parameters, self._held = self.program.parameters, held
        for parameter in self._parameters:
            parameter.grad = None

    def alone(self, **changes: Any) -> Step:
        """The same step for experiments: uncompiled, and in this process only. `changes` are to its program."""
        program = replace(self.program, compiled=None, **changes)
        return Step(program, self.config, Strategy(Ranks(self.device)), self.scaler)

    def _backward(self, phase: Phase, batches: Sequence[Batch], size: int, ends_epoch: bool) -> tuple[Totals, float]:
        """Leaves the gradients unscaled. Returns this rank's losses and metrics, and the gradients' norm."""
        self.zero_grad()
        totals, measured = Totals(), []
        if any(batch.error is not None for batch in batches):
            totals["loss"], batches = (math.nan, 1), ()  # a NaN loss makes every rank drop the step
        for batch, share, last in self._turns(batches, size, ends_epoch):
            try:
                loss, metrics, count, *_ = self.forward(batch, phase=phase, last=last)
            except stand_ins.Again:
                continue
            self.activity, count = "backward", count if share else 0
            weight = count * self.strategy.ranks.size / size  # the strategy then averages over the ranks
            self._scaled(loss if weight == 1 else loss * weight).backward()
            measured += [(name, value, count) for name, value in (("loss", loss), *metrics.items())]
        self.strategy.end_backward()
        if self.scaler:
            loss_scale.unscale(self.scaler, phase.optimizers, self.device)
        # The step's one wait for the accelerator.
        *numbers, norm = to_floats([*(value for _, value, _ in measured), self.strategy.grad_norm(_gradients(phase))])
        for (name, _, count), number in zip(measured, numbers, strict=True):
            totals.add(name, number * count, count)
        return totals, self._norm(phase) if norm == math.inf else norm

    def _turns(self, batches: Sequence[Batch], size: int, ends_epoch: bool) -> Iterable[tuple[Batch, float, bool]]:
        """Each batch to run, how much of it is real, and whether it is the last."""
        if self.strategy.begin_step(size, self.config.accumulate, ends_epoch):
            return stand_ins.turns(self, batches, self.program.train, listen=not self.strategy.holds_collectives)
        return [(batch, 1, batch is batches[-1]) for batch in batches]

    def _norm(self, phase: Phase) -> float:
        norm = float(self.strategy.grad_norm(grads := _gradients(phase)))
        # Perhaps only the sum of squares overflowed.
        return float(self.strategy.grad_norm(grads, exact=True)) if norm == math.inf else norm

    def _update(self, phase: Phase, norm: float) -> None:
        self.activity = "update"
        if self.clip_norm is not None and norm > self.clip_norm:
            torch._foreach_mul_(_gradients(phase), self.clip_norm / (norm + 1e-6))
        for optimizer in phase.optimizers:
            optimizer.step()

    def _scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss


def _gradients(phase: Phase) -> list[Tensor]:
    groups = (group for optimizer in phase.optimizers for group in optimizer.param_groups)
    return [grad for group in groups for parameter in group["params"] if (grad := parameter.grad) is not None]
