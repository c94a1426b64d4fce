"""What only a hand-written loop gets wrong: zero_grad, step and the model's mode."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from trainkit.analysis.modes import eval_mode_findings
from trainkit.analysis.objects import reachable
from trainkit.attach.passes import Pass
from trainkit.babysitter.records import trainable
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_IN_A_ROW = 3  # steps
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
    means="the weights change, but not through the watched optimizer, so no update is checked. It is always `info`.",
    measured="the watched optimizer has made no update when the `with` block ends, or after 100 backward passes on "
    "cleared gradients, but a sample of the weights has changed.",
    fix="give `watch` the optimizer whose `step()` the loop calls.",
    limits="the watched optimizer may be for a later phase.",
    about_learning=False,
)

STEP_WITHOUT_GRADIENT = Code(
    "step-without-gradient",
    severity="warning",
    stage="watch",
    means="`optimizer.step()` has never had a gradient to apply.",
    measured="every update so far had no gradient, or only zeros. It is reported after three such updates that "
    "followed a `backward`, or when the `with` block ends.",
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


class Mistakes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._uncleared = self._in_eval = self._no_gradient = 0  # updates in a row with each mistake
        self._had_gradient = False
        self._passes = self._discarded = self._non_finite = 0  # since the last update
        self._first_weights = self._sample_weights()

    def on_update(self, passes: Sequence[Pass], grad_norm: float) -> Iterator[Finding]:
        step, cleared = self._run.step, self._discarded or any(p.cleared for p in passes)
        self._passes = self._discarded = self._non_finite = 0
        self._had_gradient |= grad_norm > 0 or any(p.loss == 0 for p in passes)  # a zero loss rightly has none
        if not passes:  # the gradients were set by hand, or there are none
            return
        # One pass on cleared gradients is enough: the others accumulate, or belong to another optimizer.
        self._uncleared = 0 if cleared else self._uncleared + 1
        self._in_eval = 0 if any(p.training for p in passes) else self._in_eval + 1
        self._no_gradient = 0 if self._had_gradient else self._no_gradient + 1
        began = step - _IN_A_ROW + 1
        if self._uncleared == _IN_A_ROW:
            yield MISSING_ZERO_GRAD.finding(
                f"Since step {began} the gradients are not cleared with zero_grad after an update, "
                "so each update also applies the gradients of all earlier steps.",
                step=began,
                evidence={"steps_in_a_row": _IN_A_ROW},
                help="Call optimizer.zero_grad() after optimizer.step(), or before the first backward.",
            )
        if self._in_eval == _IN_A_ROW:
            hint = "Call model.train() before training, and again after each validation."
            yield from eval_mode_findings(self._run.model, began, hint, steps_in_a_row=_IN_A_ROW)
        if self._no_gradient == _IN_A_ROW:
            yield self._without_gradient("backward has run")

    def on_no_update(self, passes: Sequence[Pass], ended: bool = False) -> Iterator[Finding]:
        """`passes` went by without an update. Accumulation does that too, but its gradients are not cleared."""
        self._passes += len(passes)
        for backward in passes:
            self._discarded += backward.cleared
            self._non_finite = 0 if math.isfinite(backward.loss or 0) else self._non_finite + 1
        if ended and self._run.step > 0 and not self._had_gradient:
            yield self._without_gradient("no backward has run")
        elif self._passes and (ended or self._discarded >= _MAX_DISCARDED):
            yield from self._explain_missing_update()

    def _explain_missing_update(self) -> Iterator[Finding]:
        began = self._run.step + 1
        held = (value for _, value in islice(reachable(self._run.objects()), 100_000))
        scaler = next((v for v in held if isinstance(v, torch.amp.GradScaler) and v.is_enabled()), None)
        if self._non_finite >= _IN_A_ROW or (scaler and scaler.get_scale() < 1):
            yield UPDATES_SKIPPED.finding(
                f"Step {began} has not come after {self._passes} backward passes: the "
                f"{'loss' if self._non_finite else 'gradient'} is not finite, so every update is skipped.",
                step=began,
                evidence={"backward_passes": self._passes},
                help="This is no overflow, which a lower scale would cure. Look for the first NaN.",
            )
        elif self._run.step > 0 or (scaler and scaler.get_scale() < scaler._init_scale):
            return  # the loop does call step(), or the scaler is still searching for its scale
        elif all(map(torch.equal, self._first_weights, self._sample_weights())):
            yield MISSING_STEP.finding(
                f"optimizer.step() was not called in {self._passes} backward passes, so the weights have not changed.",
                step=began,
                evidence={"backward_passes": self._passes},
                help="Call optimizer.step() after backward.",
            )
        else:
            yield OTHER_OPTIMIZER.finding(
                "The weights change, but not through the optimizer that was given to watch, so no update is checked.",
                step=began,
                help="Give watch the optimizer whose step() the loop calls.",
            )

    def _without_gradient(self, circumstance: str) -> Finding:
        return STEP_WITHOUT_GRADIENT.finding(
            f"optimizer.step() has never had a gradient to apply, and {circumstance}.",
            step=1,
            evidence={"steps": self._run.step},
            help="The order is zero_grad, backward, step. The optimizer must hold this model's parameters.",
        )

    def _sample_weights(self) -> list[torch.Tensor]:
        # A few values are enough to tell whether the weights change. Any dtype converts to complex64.
        last = list(trainable(self._run.model, self._run.optimizer).values())[-3:]
        return [p.detach().reshape(-1)[:64].to("cpu", copy=True).to(torch.complex64) for p in last]
