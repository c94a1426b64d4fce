"""A loss that jumps or climbs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from trainkit.babysitter.alert import Alert
from trainkit.babysitter.curve import BLOCK, Curve, last_below
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_PATIENCE = 50  # steps that a loss is given to come back
_LOWER_RATE = "Lower the learning rate or warm it up, and clip the gradient."


LOSS_DIVERGED = Code(
    "loss-diverged",
    severity="warning",
    stage="babysitter",
    means="the loss has climbed far above the untrained model's, or has jumped and lost all that was learned.",
    measured="in any of three ways. Three rising losses more than double and exceed the first loss by 1,000 times its "
    "size, while the gradient's norm is over ten times its recent lowest. Or 50 losses in a row exceed the start by "
    "twice its size (or twice the gain), and are not halfway back. Or 50 steps after a jump, 90% of the gain is still "
    "lost, and the loss is hardly falling or a rate jump came with it.",
    fix="lower the learning rate or warm it up, and clip the gradient. If the loss climbs at any rate, check its sign.",
    limits="when the task gets harder or a term joins the loss on purpose.",
)

LOSS_SPIKE = Code(
    "loss-spike",
    severity="warning",
    stage="babysitter",
    means="the loss made a jump that no hard batch explains.",
    measured="a jump as in `loss-jumped`, after the first epoch and out of a calm stretch. It goes over 5 times as "
    "far above the usual loss as any earlier loss did, or 20 times if more than three steps were high. A jump that "
    "comes with a rate jump and peaks above the start also counts.",
    fix="if one batch did it, look at `samples`, which a run on one rank fills in. Otherwise lower the learning rate "
    "or warm it up, and clip the gradient.",
    limits="random augmentation may make a rare, very hard sample. The run may recover unharmed.",
)

LOSS_JUMPED = Code(
    "loss-jumped",
    severity="info",
    stage="babysitter",
    means="the loss left its usual range. It is always `info`.",
    measured="a loss exceeds the median of the last 50 by the largest of: three times their highest's distance from "
    "it, a quarter of the gain, and a quarter of that median. It is reported when the median of five losses is back, "
    "or after 50 steps.",
    fix="none if it came back. If one batch did it, look at `samples`.",
    limits="a hard batch, a warm restart and a change of task all make such jumps.",
)


@dataclass
class Jumps:
    """Follows the loss from the step at which it leaves its usual range until it is back, or is not."""

    ceiling: float = math.inf
    record: float = -math.inf  # the highest loss before the jump
    began: int = 0  # 0 between jumps
    usual: float = 0.0
    gain: float = 0.0
    calm: bool = False
    length: int = 0
    samples: list[Any] = field(default_factory=list)

    def on_step(self, run: Run, curve: Curve, loss: float) -> Finding | None:
        if self.began:
            return self._follow(run, curve)
        if loss > self.ceiling:
            self.began, self.length = run.step, 1
            if run.world_size == 1:  # otherwise, the batch may be another rank's
                self.samples = [index for batch in run.batches for index in batch.indices or ()][:256]
        elif curve.steps % BLOCK == 0 and len(curve.losses) >= 2 * BLOCK:
            recent = curve.losses[-_PATIENCE:]
            self.usual, self.gain, self.record = median(recent), curve.gain, curve.highest
            reach = max(recent) - self.usual
            self.ceiling = self.usual + max(3 * reach, curve.gain / 4, abs(self.usual) / 4)
            self.calm = reach < max(10 * curve.noise, curve.gain)
        return None

    def _follow(self, run: Run, curve: Curve) -> Finding | None:
        self.length += 1
        back = self.length > 5 and median(curve.losses[-5:]) <= self.ceiling
        if not back and self.length < _PATIENCE:
            return None
        finding = self._judge(run, curve, back)
        self.began, self.ceiling = 0, math.inf
        return finding

    def _judge(self, run: Run, curve: Curve, back: bool) -> Finding:
        during, began, cause = curve.losses[-self.length :], self.began, curve.jump_before(self.began)
        peak, now, midway = max(during), median(during[-BLOCK:]), median(during[-3 * BLOCK :][:BLOCK])
        undone = now > curve.start - self.gain / 10 and curve.has_learned
        if not back and undone and (cause or midway - now < (now - self.usual) / 10):
            return LOSS_DIVERGED.finding(
                f"The loss jumped from {self.usual:.3g} to {peak:.3g} at step {began}, and "
                f"{self.length} steps later it is {now:.3g}: all that was learned is lost.{cause}",
                step=began,
                evidence={"loss": now, "first_loss": curve.start},
                help=_LOWER_RATE if cause else f"See what changed in the data at that step. {_LOWER_RATE}",
            )
        above = sum(loss > self.ceiling for loss in during)
        one_batch = above == 1
        ending = "came back" if back else f"is {now:.3g} after {self.length} steps"
        # After an epoch every sample has been seen, so a rare hard one no longer explains a record.
        seen_all = began > (run.steps_per_epoch or math.inf)
        factor = 5 if above <= 3 else 20  # a change of task also jumps, and then falls slowly
        unheard_of = seen_all and self.calm and peak - self.usual > factor * (self.record - self.usual)
        return (LOSS_SPIKE if unheard_of or (cause and peak > curve.start) else LOSS_JUMPED).finding(
            f"The loss spiked from {self.usual:.3g} to {peak:.3g} at step {began}"
            f"{', for one batch,' if one_batch else ''} and {ending}.{cause}",
            samples=self.samples if one_batch else [],
            step=began,
            evidence={"peak": peak, "usual_range_up_to": self.ceiling},
            help="Look at the samples of that step." if one_batch and not cause else _LOWER_RATE,
        )


@dataclass
class Divergence(Alert):
    """A loss far above that of the untrained model."""

    def on_step(self, run: Run, curve: Curve, loss: float) -> Finding | None:
        """An explosion reaches NaN within a few steps, so it cannot wait for the next look."""
        if loss <= curve.first or len(curve.losses) < 4:
            return None
        a, b, c = curve.losses[-3:]
        if not (a < b < c and c - a > abs(a) and c > 1000 * abs(curve.first)):
            return None
        low = sorted(curve.losses)[len(curve.losses) // 4]  # the first loss may have been a lucky one
        line = curve.first + 1000 * max(abs(curve.first), abs(low), curve.gain)
        exploding = a > line and curve.norms[-1] > 10 * min(curve.norms)
        return self._diverged(run, curve, c, line) if exploding else None

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        recent, line = curve.losses[-_PATIENCE:], curve.start + 2 * max(abs(curve.start), curve.gain)
        if len(recent) < _PATIENCE or min(recent) <= line:
            return None
        recovering = median(recent[-BLOCK:]) - line < (median(recent[:BLOCK]) - line) / 2
        return None if recovering or curve.wanders else self._diverged(run, curve, curve.level, line)

    def _diverged(self, run: Run, curve: Curve, now: float, line: float) -> Finding:
        low = min(curve.first, curve.best) + max(curve.gain / 4, 3 * curve.noise_at_best * curve.has_learned)
        ago = next((i for i, loss in enumerate(reversed(curve.losses)) if loss <= low), None)
        began = last_below(curve.levels, low) + 1 if ago is None else run.step - ago + 1
        cause = curve.jump_before(began) or f" The learning rate is {curve.rates[-1]:.3g}."
        return LOSS_DIVERGED.finding(
            f"The loss has diverged since step {began}: it is {now:.3g}, and was {curve.first:.3g} "
            f"before training.{cause}",
            step=began,
            evidence={"loss": now, "threshold": line},
            help=f"{_LOWER_RATE} If it climbs at any rate, check the sign of the loss.",
        )
