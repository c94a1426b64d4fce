"""A loss that jumps or climbs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from trainkit.babysitter.curve import BLOCK, Curve, last_below
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_PATIENCE = 50  # steps that a loss is given to come back
_LOWER_RATE_HELP = "Lower the learning rate or warm it up, and clip the gradient."


LOSS_DIVERGED = Code(
    "loss-diverged",
    severity="warning",
    stage="babysitter",
    means="the loss has climbed far above the untrained model's, or has jumped and lost all that was learned.",
    measured="in any of three ways. Three rising losses more than double and exceed the first loss by 1,000 times its "
    "size, while the gradient's norm is over ten times its recent lowest. Or 50 losses in a row exceed the starting "
    "loss by twice its size (or twice the most that it has fallen), and are not halfway back. Or 50 steps after a "
    "jump, 90% of the progress is still lost, and the loss is hardly falling or the learning rate jumped with it.",
    fix="lower the learning rate or warm it up, and clip the gradient. If the loss climbs at any rate, check its sign.",
    limits="when the task gets harder or a term joins the loss on purpose.",
)

LOSS_SPIKE = Code(
    "loss-spike",
    severity="warning",
    stage="babysitter",
    means="the loss made a jump that no hard batch explains.",
    measured="after the first epoch, a steady loss leaves its usual range. It goes over 5 times as far above the "
    "usual loss as any earlier loss did, or 20 times if more than three steps were high. A jump also counts if the "
    "learning rate jumped with it and it peaks above the starting loss.",
    fix="if one batch did it, look at `samples`, which a run on one rank fills in. Otherwise lower the learning rate "
    "or warm it up, and clip the gradient.",
    limits="random augmentation may make a rare, very hard sample. The run may recover unharmed.",
)

LOSS_JUMPED = Code(
    "loss-jumped",
    severity="info",
    stage="babysitter",
    means="the loss left its usual range. It is always `info`.",
    measured="a loss exceeds the median of the last 50 by the largest of: three times the distance from that median "
    "to their highest, a quarter of the most that the loss has fallen, and a quarter of that median. It is reported "
    "when the median of five losses is back, or after 50 steps.",
    fix="none if the loss came back. If one batch did it, look at `samples`.",
    limits="a hard batch, a warm restart and a change of task all make such jumps.",
)


@dataclass
class Jumps:
    """Follows the loss from the step at which it leaves its usual range until it is back, or for 50 steps."""

    ceiling: float = math.inf  # the top of the usual range
    record: float = -math.inf  # the highest loss before the jump
    began: int = 0  # the step of the jump, or 0 between jumps
    usual: float = 0.0  # the median loss before the jump
    gain: float = 0.0  # how far the loss had fallen by then
    calm: bool = False  # whether the loss was steady then
    length: int = 0  # of the jump, in steps
    samples: list[Any] = field(default_factory=list)  # the dataset indices of the step that jumped

    def on_step(self, run: Run, curve: Curve, loss: float) -> Finding | None:
        if self.began:
            return self._track_jump(run, curve)
        if loss > self.ceiling:
            self.began, self.length = run.step, 1
            if run.world_size == 1:  # otherwise, the batch may be another rank's
                self.samples = [index for batch in run.batches for index in batch.indices or ()][:256]
        elif curve.steps % BLOCK == 0 and len(curve.losses) >= 2 * BLOCK:
            recent = curve.losses[-_PATIENCE:]
            self.usual, self.gain, self.record = median(recent), curve.gain, curve.highest
            spread = max(recent) - self.usual
            self.ceiling = self.usual + max(3 * spread, curve.gain / 4, abs(self.usual) / 4)
            self.calm = spread < max(10 * curve.noise, curve.gain)
        return None

    def _track_jump(self, run: Run, curve: Curve) -> Finding | None:
        self.length += 1
        recovered = self.length > 5 and median(curve.losses[-5:]) <= self.ceiling
        if not recovered and self.length < _PATIENCE:
            return None
        finding = self._describe_jump(run, curve, recovered)
        self.began, self.ceiling = 0, math.inf
        return finding

    def _describe_jump(self, run: Run, curve: Curve, recovered: bool) -> Finding:
        during, began, cause = curve.losses[-self.length :], self.began, curve.rate_jump_note(self.began)
        peak, now, midway = max(during), median(during[-BLOCK:]), median(during[-3 * BLOCK :][:BLOCK])
        progress_lost = now > curve.start - self.gain / 10 and curve.has_learned
        hardly_falling = midway - now < (now - self.usual) / 10
        if not recovered and progress_lost and (cause or hardly_falling):
            return LOSS_DIVERGED.finding(
                f"The loss jumped from {self.usual:.3g} to {peak:.3g} at step {began}, and "
                f"{self.length} steps later it is {now:.3g}: all that was learned is lost.{cause}",
                step=began,
                evidence={"loss": now, "first_loss": curve.start},
                help=_LOWER_RATE_HELP if cause else f"See what changed in the data at that step. {_LOWER_RATE_HELP}",
            )
        above = sum(loss > self.ceiling for loss in during)
        one_batch = above == 1
        ending = "came back" if recovered else f"is {now:.3g} after {self.length} steps"
        # After an epoch every sample has been seen, so a rare hard one no longer explains a new highest loss.
        seen_all = began > (run.steps_per_epoch or math.inf)
        factor = 5 if above <= 3 else 20  # a change of task also jumps, and then falls slowly
        unprecedented = seen_all and self.calm and peak - self.usual > factor * (self.record - self.usual)
        return (LOSS_SPIKE if unprecedented or (cause and peak > curve.start) else LOSS_JUMPED).finding(
            f"The loss spiked from {self.usual:.3g} to {peak:.3g} at step {began}"
            f"{', for one batch,' if one_batch else ''} and {ending}.{cause}",
            samples=self.samples if one_batch else [],
            step=began,
            evidence={"peak": peak, "usual_range_up_to": self.ceiling},
            help="Look at the samples of that step." if one_batch and not cause else _LOWER_RATE_HELP,
        )


@dataclass
class Divergence:
    """A loss far above that of the untrained model."""

    def on_step(self, run: Run, curve: Curve, loss: float) -> Finding | None:
        """An explosion reaches NaN within a few steps, so it cannot wait for the next look."""
        if loss <= curve.first or len(curve.losses) < 4:
            return None
        oldest, middle, newest = curve.losses[-3:]
        if not (oldest < middle < newest and newest - oldest > abs(oldest) and newest > 1000 * abs(curve.first)):
            return None
        low = sorted(curve.losses)[len(curve.losses) // 4]  # the lower quartile, in case the first loss was near 0
        threshold = curve.first + 1000 * max(abs(curve.first), abs(low), curve.gain)
        exploding = oldest > threshold and curve.norms[-1] > 10 * min(curve.norms)
        return self._diverged(run, curve, newest, threshold) if exploding else None

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        recent, threshold = curve.losses[-_PATIENCE:], curve.start + 2 * max(abs(curve.start), curve.gain)
        if len(recent) < _PATIENCE or min(recent) <= threshold:
            return None
        recovering = median(recent[-BLOCK:]) - threshold < (median(recent[:BLOCK]) - threshold) / 2
        return None if recovering or curve.is_uninformative else self._diverged(run, curve, curve.level, threshold)

    def _diverged(self, run: Run, curve: Curve, now: float, threshold: float) -> Finding:
        # The divergence began when the loss was last near its best.
        low = min(curve.first, curve.best) + max(curve.gain / 4, 3 * curve.noise_at_best * curve.has_learned)
        steps_ago = next((i for i, loss in enumerate(reversed(curve.losses)) if loss <= low), None)
        began = last_below(curve.levels, low) + 1 if steps_ago is None else run.step - steps_ago + 1
        cause = curve.rate_jump_note(began) or f" The learning rate is {curve.rates[-1]:.3g}."
        return LOSS_DIVERGED.finding(
            f"The loss has diverged since step {began}: it is {now:.3g}, and was {curve.first:.3g} "
            f"before training.{cause}",
            step=began,
            evidence={"loss": now, "threshold": threshold},
            help=f"{_LOWER_RATE_HELP} If it climbs at any rate, check the sign of the loss.",
        )
