"""What only a hand-written loop gets wrong: zero_grad, step and the model's mode."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.analysis.modes import eval_mode_findings
from trainkit.analysis.objects import reachable
from trainkit.attach.passes import Pass
from trainkit.findings import Code, Finding

_NON_FINITE = 3  # losses in a row
_SAMPLED = 16  # parameters, at least, and values of each
# Backward passes without an update. An adversarial attack or a GradScaler throws some away, but not this many.
_MAX_DISCARDED = 100


MISSING_ZERO_GRAD = Code(
    "missing-zero-grad",
    severity="warning",
    stage="watch",
    means="each update also applies the gradients of all earlier steps.",
    measured="in three updates in a row, no backward pass began on cleared gradients. Accumulation is fine, and so "
    "is any way of clearing.",
    fix="call `optimizer.zero_grad()` after `optimizer.step()`, or before the first `backward`.",
    limits="a method may carry gradients over on purpose.",
    about_learning=False,
)

MISSING_STEP = Code(
    "missing-step",
    severity="warning",
    stage="watch",
    means="the loop never calls `optimizer.step()`.",
    measured="there has been no update when the `with` block ends, or after 100 backward passes on cleared gradients, "
    "and a sample of the weights is unchanged.",
    fix="call `optimizer.step()` after `backward`.",
    limits="the block may end before its first window of accumulation does.",
    about_learning=False,
)

OTHER_OPTIMIZER = Code(
    "other-optimizer",
    severity="info",
    stage="watch",
    means="the weights change, but not through a watched optimizer, so no update is checked. It is always `info`.",
    measured="no watched optimizer has made an update when the `with` block ends, or after 100 backward passes on "
    "cleared gradients, but a sample of the weights has changed.",
    fix="give `watch` the optimizer whose `step()` the loop calls, or none. Updates by hand cannot be checked.",
    limits="the watched optimizer may be for a later phase.",
    about_learning=False,
)

STEP_WITHOUT_GRADIENT = Code(
    "step-without-gradient",
    severity="warning",
    stage="watch",
    means="`optimizer.step()` has never had a gradient to apply.",
    measured="every update so far had no gradient, or only zeros. It is reported after three such updates that "
    "followed a `backward`, or when the `with` block ends. An optimizer whose parameters no backward pass reaches, as "
    "when they are frozen, is left alone while the model's other weights change.",
    fix="keep the order `zero_grad`, `backward`, `step`, and build the optimizer from this model's parameters.",
    limits="some optimizers need no gradient. A loss of exactly 0, as with a margin, is left alone.",
    about_learning=False,
)

UPDATES_SKIPPED = Code(
    "updates-skipped",
    severity="warning",
    stage="watch",
    means="every update is skipped, as by a `GradScaler`, because the loss or the gradient is not finite.",
    measured="when the `with` block ends, or after 100 backward passes on cleared gradients with no update, the last "
    "three losses were not finite or the scaler's scale is under 1.",
    fix="look for the first NaN. A lower loss scale would not cure it.",
    limits="the loop may end on a few bad batches that it skips on purpose.",
    about_learning=False,
)


class Sample:
    """A few values of some parameters, which are enough to tell whether the weights change."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Tensor] = {}

    def take(self, parameters: Sequence[Tensor]) -> None:
        spread = parameters[:: -max(len(parameters) // _SAMPLED, 1)]
        self._values = {parameter: self._of(parameter) for parameter in spread}

    def has_changed(self) -> bool:
        return not all(torch.equal(old, self._of(p).to(old)) for p, old in self._values.items())

    @staticmethod
    def _of(parameter: Tensor) -> Tensor:
        own = parameter.to_local() if hasattr(parameter, "to_local") else parameter  # this rank's shard
        return own.detach().reshape(-1)[:_SAMPLED].clone()


class Mistakes:
    """Those in the updates of one optimizer. A mistake counts once it is made `patience` times in a row."""

    def __init__(self, models: Sequence[nn.Module], sample: Sample, patience: int) -> None:
        self._models, self._sample, self._patience = models, sample, patience
        self._uncleared = self._in_eval = self._no_gradient = 0  # updates in a row with each mistake
        self.had_gradient = self._was_reached = False

    def on_update(self, step: int, passes: Sequence[Pass], grad_norm: float, are_own: bool) -> Iterator[Finding]:
        """`are_own` is whether the passes are known to have reached the optimizer's parameters."""
        self.had_gradient |= grad_norm > 0 or any(p.loss == 0 for p in passes)  # a zero loss rightly has none
        if not passes:  # the gradients were set by hand, or there are none
            return
        self._was_reached |= are_own
        # One pass on cleared gradients is enough: the others accumulate, or belong to another optimizer.
        self._uncleared = 0 if not are_own or any(p.cleared for p in passes) else self._uncleared + 1
        self._in_eval = 0 if any(p.training for p in passes) else self._in_eval + 1
        self._no_gradient = 0 if self.had_gradient else self._no_gradient + 1
        began = step - self._patience + 1
        if self._uncleared == self._patience:
            yield MISSING_ZERO_GRAD.finding(
                f"Since step {began} the gradients are not cleared with zero_grad after an update, "
                "so each update also applies the gradients of all earlier steps.",
                step=began,
                evidence={"steps_in_a_row": self._patience},
                help="Call optimizer.zero_grad() after optimizer.step(), or before the first backward.",
            )
        if self._in_eval == self._patience:
            hint = "Call model.train() before training, and again after each validation."
            for model in self._models:
                yield from eval_mode_findings(model, began, hint, steps_in_a_row=self._patience)
        if self._no_gradient == self._patience:
            yield from self._without_gradient(step, "backward has run")

    def on_end(self, step: int) -> Iterator[Finding]:
        if not self.had_gradient:
            yield from self._without_gradient(step, "backward has run" if self._no_gradient else "no backward has run")

    def _without_gradient(self, step: int, circumstance: str) -> Iterator[Finding]:
        if self._was_reached or not self._sample.has_changed():  # or else its turn has yet to come
            yield STEP_WITHOUT_GRADIENT.finding(
                f"optimizer.step() has never had a gradient to apply, and {circumstance}.",
                step=1,
                evidence={"steps": step},
                help="The order is zero_grad, backward, step. The optimizer must hold this model's parameters, and "
                "they must not be frozen.",
            )


class Wait:
    """The backward passes since the last update. Accumulation makes many too, but its gradients are not cleared."""

    def __init__(self) -> None:
        self.passes = self.discarded = self._non_finite = 0

    def add(self, passes: Sequence[Pass]) -> None:
        self.passes += len(passes)
        for backward in passes:
            self.discarded += backward.cleared
            self._non_finite = 0 if math.isfinite(backward.loss or 0) else self._non_finite + 1

    @property
    def is_too_long(self) -> bool:
        return self.discarded >= _MAX_DISCARDED

    def explain(
        self, step: int, variables: Mapping[str, Any], sample: Sample | None, strays: bool
    ) -> Iterator[Finding]:
        """`sample` is of the first weights, if there has been no update at all. `strays` is whether an optimizer of
        other parameters was stepped."""
        held = (value for _, value in islice(reachable(variables), 100_000))
        scaler = next((v for v in held if isinstance(v, torch.amp.GradScaler) and v.is_enabled()), None)
        evidence = {"backward_passes": self.passes}
        if self._non_finite >= _NON_FINITE or (scaler and scaler.get_scale() < 1):
            yield UPDATES_SKIPPED.finding(
                f"Step {step} has not come after {self.passes} backward passes: the "
                f"{'loss' if self._non_finite else 'gradient'} is not finite, so every update is skipped.",
                step=step,
                evidence=evidence,
                help="This is no overflow, which a lower scale would cure. Look for the first NaN.",
            )
        elif sample is None or (scaler and scaler.get_scale() < scaler._init_scale):
            return  # the loop does call step(), or the scaler is still searching for its scale
        elif sample.has_changed():
            yield OTHER_OPTIMIZER.finding(
                "The weights change, but not through an optimizer that is watched, so no update is checked.",
                step=step,
                help="Give watch the optimizer whose step() the loop calls, or none.",
            )
        elif strays:
            yield STEP_WITHOUT_GRADIENT.finding(
                "The optimizer that is stepped holds none of this model's parameters, so the weights have not changed "
                f"in {self.passes} backward passes.",
                step=step,
                evidence=evidence,
                help="Build the optimizer from this model's parameters, after the model is complete.",
            )
        else:
            yield MISSING_STEP.finding(
                f"optimizer.step() was not called in {self.passes} backward passes, so the weights have not changed.",
                step=step,
                evidence=evidence,
                help="Call optimizer.step() after backward.",
            )
