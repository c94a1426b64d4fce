"""`weighting=count`: each batch weighs as much as it has targets, so that a step equals one large batch."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from trainkit.data import Batch
from trainkit.engine import targets
from trainkit.engine.counting import sample_count
from trainkit.engine.objective import Objective, Outcome
from trainkit.engine.program import Phase
from trainkit.engine.shadows import Shadows
from trainkit.engine.targets import Count
from trainkit.engine.totals import Totals, Weights, to_floats

if TYPE_CHECKING:
    from trainkit.engine.step import Step

_NO_TARGETS = ""  # in place of "loss", for the batches that have no weight
_OVERFLOWING = 2  # a weight above which fp16's loss scale may be too high


def counted(phase: Phase, model: nn.Module, samples: int) -> Phase:
    """The phase with an objective that also gives a Count, for a batch of this many samples."""

    def objective(callee: Any, data: Any) -> Outcome:
        if torch.is_grad_enabled():
            outcome = phase.objective(callee, data)
            loss = outcome.loss
        else:
            outcome, loss = _with_shadow(phase.objective, callee, data)
        if (given := outcome.metrics.pop(targets.GIVEN, None)) is not None:
            if isinstance(given := targets.number(given), float) and not 0 <= given < math.inf:
                raise ValueError(f'"{targets.GIVEN}" must be a number of targets, not {given}')
            return outcome._replace(loss_count=Count(targets.TARGETS, given))
        count = targets.count_in(loss, samples) or targets.count_of_labels(model, data)
        return outcome._replace(loss_count=count or Count(targets.SAMPLES, samples))

    return phase._replace(objective=cast(Objective, objective))


def _with_shadow(objective: Objective, model: Any, data: Any) -> tuple[Outcome, Tensor]:
    shadows = Shadows()
    with ExitStack() as stack:

        def then_watched(*args: Any, **kwargs: Any) -> Any:
            output = model(*args, **kwargs)
            stack.enter_context(shadows)
            return output

        if objective.loss_fn is None:
            stack.enter_context(shadows)
        outcome = objective(model if objective.loss_fn is None else then_watched, data)
    return outcome, shadows.of(outcome.loss)


class ByCount(Weights):
    """A batch's weight is its count in units of a usual one, so equal batches weigh exactly 1, and fp16 stays in range.

    One process takes a step's first batch as the unit. Ranks must share theirs before they average their gradients,
    so they agree on it in the run's first step, and keep it.
    """

    def __init__(self, step: Step, phase: Phase) -> None:
        super().__init__(step, phase)
        self._units: dict[str, Any] = dict(step.strategy.units.get(phase.prefix, {}))  # by the kind of count
        self._samples = 1
        self._numbers: list[int] = []  # of the batches that were weighed
        self._are_shared = bool(self._units)
        self.is_agreed = self._are_shared or step.strategy.ranks.is_alone

    def phase_for(self, batch: Batch) -> Phase:
        self._samples = sample_count(batch, self._step.program.train)
        return counted(self._phase, self._step.program.model, self._samples)

    def weigh(self, outcome: Outcome, share: float) -> Any:
        # Collectives mix the ranks' gradients during backward, so it would be too late to weigh them after it.
        if not self.is_agreed and self._step.strategy.holds_collectives and not self._units:
            self._agree_beforehand(outcome, share)
        if not share:
            return 0
        assert self._step.batch is not None
        self._numbers.append(self._step.batch.number)
        kind, count = outcome.loss_count
        count = count if kind == targets.SUM else count * share
        weight = self._in_units(kind, count)
        # A metric is taken to be a mean over the loss's targets, if those are plain labels.
        of_metrics = count if kind in (targets.TARGETS, targets.SUM) else self._samples * share
        self.measured += [("loss", outcome.loss, weight), *((n, v, of_metrics) for n, v in outcome.metrics.items())]
        return weight

    def agree(self) -> None:
        """Puts this rank's gradients in the units of all. Every rank must call it."""
        own = dict(zip(self._units, to_floats(list(self._units.values())), strict=True))
        agreed = self._shared_units(own)
        if len(own) == 1 and all(unit < math.inf for unit in agreed.values()):
            self._reweigh(math.prod(own[kind] / agreed[kind] for kind in own))

    def scale_gradients(self, factor: float) -> None:
        """All of them, since a callback's own optimizer may hold some."""
        program = self._step.program
        losses = (part for part in program.forward_objects().values() if isinstance(part, nn.Module))
        parameters = dict.fromkeys([*program.optimized, *(p for part in losses for p in part.parameters())])
        if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            torch._foreach_mul_(gradients, factor)

    def _agree_beforehand(self, outcome: Outcome, share: float) -> None:
        kind, count = outcome.loss_count
        self._units = self._shared_units({kind: max(float(count), 1)} if share else {})
        self.is_agreed = self._are_shared = True

    def _shared_units(self, own: dict[str, float]) -> dict[str, float]:
        everyone = self._step.strategy.ranks.gather(own)
        agreed = {kind: max(units.get(kind, 0) for units in everyone) for units in everyone for kind in units}
        if all(unit < math.inf for unit in agreed.values()):  # or else the step is about to be rejected
            self._step.strategy.units[self._phase.prefix] = dict(agreed)
        return agreed

    def _in_units(self, kind: str, count: Any) -> Any:
        if self._step.scaler:
            count = float(count)
        if isinstance(count, Tensor):
            return count / self._units.setdefault(kind, count.clamp(min=1))
        weight = count and count / self._units.setdefault(kind, max(count, 1))
        if self._step.scaler and weight > _OVERFLOWING and not self._are_shared:  # the first batch had few targets
            self._reweigh(1 / weight)
            self._units = {kind: unit * weight for kind, unit in self._units.items()}
            return 1.0
        return weight

    def _reweigh(self, factor: float) -> None:
        """Changes the weight of all the batches so far."""
        if factor != 1:
            self.scale_gradients(factor)
            self.measured = [(n, value, w * factor if n == "loss" else w) for n, value, w in self.measured]

    def shares(self, norm: Any) -> tuple[list[Totals], float]:
        *numbers, norm = to_floats([*(number for _, *pair in self.measured for number in pair), norm])
        own, batches, self._step.weightless = Totals(), iter(self._numbers), []
        for (name, _, _), value, weight in zip(self.measured, numbers[::2], numbers[1::2], strict=True):
            batch = next(batches, -1) if name == "loss" else None
            if weight:
                own.add(name, value * weight, weight)
            elif batch is not None:
                own.add(_NO_TARGETS, value, 1)
                self._step.weightless.append(batch)
        shares = self._step.strategy.gather(own)
        has_targets = any("loss" in share for share in shares)
        for share in shares:
            if (unweighted := share.pop(_NO_TARGETS, None)) and not has_targets:  # as one large batch has none
                share["loss"] = unweighted
        return shares, norm
