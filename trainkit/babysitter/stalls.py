"""A run that makes no progress. That alone is only worth knowing; a measured cause makes it a warning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from trainkit.babysitter.alert import Alert
from trainkit.babysitter.curve import Curve, last_below, since
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_FLAT_STEPS = 500
_TOO_LARGE, _TOO_SMALL = 0.5, 1e-6  # of an update, relative to the weights
_DECAYED = 0.25  # of a layer's first norm
_NEGLIGIBLE = 1e-3  # of the peak learning rate


LOSS_PLATEAU = Code(
    "loss-plateau",
    severity="info",
    stage="babysitter",
    means="the loss has stopped falling. It is always `info`.",
    measured="the loss is stuck. Or, after 500 steps, its level has stayed within 1% (or a quarter of the noise) for "
    "the latter half of the run. A level between 0 and a twentieth of the start counts as converged.",
    fix="if it never fell, see whether `trainkit.overfit` can fit a few samples. Otherwise try a lower learning rate.",
    limits="the model may have converged, and some tasks stay flat for long before they are learned.",
)

UPDATES_TOO_LARGE = Code(
    "updates-too-large",
    severity="warning",
    stage="babysitter",
    means="the loss is stuck because the learning rate is too high.",
    measured="the loss is stuck, and at some look one update changed the median matrix by over half of its norm.",
    fix="lower the learning rate tenfold or more, and start again.",
    limits="weights that start very near zero make a sound update look large.",
)

UPDATES_TOO_SMALL = Code(
    "updates-too-small",
    severity="warning",
    stage="babysitter",
    means="the loss is stuck because the learning rate is too low to move a weight.",
    measured="the loss is stuck, the peak learning rate is under 1e-6, and no look saw an update of 1e-6 of a "
    "matrix's norm. The rate is not rising.",
    fix="raise the learning rate, until an update is about a thousandth of the weights.",
    limits="a very gentle fine-tuning may be meant.",
)

WEIGHTS_DECAYED = Code(
    "weights-decayed",
    severity="warning",
    stage="babysitter",
    means="weight decay outweighs the gradient, and shrinks the weights towards zero.",
    measured="the median matrix with weight decay has under 25% of the norm that it had at the first look, and the "
    "loss is stuck. Under 2.5%, it is enough that the model is set back or has not learned.",
    fix="lower `weight_decay`.",
    limits="where the gradient is missing for another reason, any decay shrinks the weights in time.",
)

LEARNING_RATE_VANISHED = Code(
    "learning-rate-vanished",
    severity="warning",
    stage="babysitter",
    means="the learning rate has gone to practically zero while the run goes on.",
    measured="every group's rate is under a thousandth of the first group's peak, and has been for 30 steps. It is a "
    "warning if it got there in one step from a tenth of the peak or more, or within both the first fifth of the run "
    "and two epochs. Otherwise it is `info`, and is not reported in the last fifth of the run.",
    fix="give the scheduler its periods in steps, not in epochs: it is stepped after every update.",
    limits="a schedule may pause learning on purpose.",
)


@dataclass
class BadSettings(Alert):
    """Says why the loss is stuck, where the optimizer's settings are the reason."""

    first_norms: dict[str, float] = field(default_factory=dict)
    typical_update: float = 0.0  # the median over layers, at its highest
    largest_update: float = 0.0

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        matrices = [w for w in weights if w.is_matrix and w.group and math.isfinite(w.update_to_weight)]
        if matrices:
            updates = [w.update_to_weight for w in matrices]
            self.typical_update = max(self.typical_update, median(updates))
            self.largest_update = max(self.largest_update, *updates)
            self.first_norms = self.first_norms or {w.name: w.norm for w in matrices}
        return self._decayed(curve, matrices) or (self._wrong_rate(curve, matrices) if curve.stuck else None)

    def _decayed(self, curve: Curve, matrices: Sequence[Weight]) -> Finding | None:
        decaying = [w for w in matrices if w.setting("weight_decay") and self.first_norms.get(w.name)]
        kept = median([w.norm / self.first_norms[w.name] for w in decaying] or [1])
        # When almost nothing is left, waiting would only let the symptoms speak first.
        gone = kept < _DECAYED / 10 and curve.levels and (curve.set_back or not curve.has_learned)
        if gone or (kept < _DECAYED and curve.stuck):
            decay = max(w.setting("weight_decay") for w in decaying)
            return WEIGHTS_DECAYED.finding(
                f"{_stuck_state(curve)}: a weight decay of {decay:.3g} outweighs the gradient, and "
                f"has shrunk the weights to {kept:.1%} of their size.",
                [w.layer for w in decaying],
                step=_stuck_since(curve),
                evidence={"weight_norm_kept": kept, "threshold": _DECAYED},
                help="Lower weight_decay.",
            )
        return None

    def _wrong_rate(self, curve: Curve, matrices: Sequence[Weight]) -> Finding | None:
        began, state = _stuck_since(curve), _stuck_state(curve)
        if self.typical_update > _TOO_LARGE:
            return UPDATES_TOO_LARGE.finding(
                f"{state}: the learning rate ({curve.peak_rate:.3g}) is too high. One update "
                f"changed a typical layer by {self.typical_update:.0%} of its size.",
                step=began,
                evidence={"update_to_weight": self.typical_update, "threshold": _TOO_LARGE},
                help="Lower the learning rate tenfold or more, and start again.",
            )
        warming_up = curve.rates[-1] > curve.rates[-2]
        if matrices and max(self.largest_update, curve.peak_rate) < _TOO_SMALL and not warming_up:
            return UPDATES_TOO_SMALL.finding(
                f"{state}: the learning rate ({curve.peak_rate:.3g}) is too low to move a weight.",
                step=began,
                evidence={"update_to_weight": self.largest_update, "threshold": _TOO_SMALL},
                help="Raise the learning rate, until an update is about a thousandth of the weights.",
            )
        return None


@dataclass
class Plateau(Alert):
    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        if curve.stuck:
            start = f"step {_stuck_since(curve)}" if curve.set_back else "its first steps"
            return LOSS_PLATEAU.finding(
                f"{_stuck_state(curve)}: it has been on this plateau since {start}.",
                step=_stuck_since(curve),
                evidence={"loss": curve.level, "noise": curve.noise},
                help="If it should fall, see whether the model can overfit a few samples: trainkit.overfit.",
            )
        if curve.steps < _FLAT_STEPS or not curve.levels or curve.set_back:
            return None
        if 0 <= curve.level < curve.start / 20:  # it has converged
            return None
        latter_half = since(curve.levels, run.step / 2)
        third = max(len(latter_half) // 3, 1)
        margin = max(curve.noise / 4, 0.01 * abs(curve.level))
        began = next((step for step, level in curve.levels if level <= curve.level + margin), run.step)
        if began > run.step / 2 or abs(median(latter_half[:third]) - median(latter_half[-third:])) > margin:
            return None
        return LOSS_PLATEAU.finding(
            f"The loss has been on a plateau at {curve.level:.3g} since step {began:.0f}.",
            step=began,
            evidence={"loss": curve.level, "noise": curve.noise},
            help="If it has not converged, try a lower learning rate from here on.",
        )


@dataclass
class VanishedRate(Alert):
    """A learning rate that has gone to nothing while the run goes on."""

    began: int = 0  # 0 while the rate is alive
    rate_before: float = 0.0

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        line = _NEGLIGIBLE * curve.peak_rate
        if curve.rates[-1] >= line or any(w.setting("lr") >= line for w in weights):
            self.began = 0
            return None
        if not self.began:
            ago = next((i for i, rate in enumerate(reversed(curve.rates)) if rate >= line), 0)
            self.began, self.rate_before = run.step - ago + 1, curve.rates[-ago - 1]
        if run.step - self.began < 30:  # a cosine passes through 0 at each restart
            return None
        # Schedules end near 0 on purpose. They do not get there in one step, or when the run has just begun.
        abrupt = self.rate_before >= curve.peak_rate / 10
        early = self.began <= min((run.total_steps or 0) / 5, 2 * (run.steps_per_epoch or math.inf))
        if not (abrupt or early) and (run.total_steps or math.inf) - self.began < self.began / 4:
            return None
        of_total = f" of {run.total_steps}" if run.total_steps else ""
        return LEARNING_RATE_VANISHED.finding(
            f"The learning rate has been practically zero since step {self.began}{of_total}, so the "
            f"weights have stopped updating: it is {curve.rates[-1]:.3g}, down from {curve.peak_rate:.3g}.",
            severity="warning" if abrupt or early else "info",
            step=self.began,
            evidence={"learning_rate": curve.rates[-1], "threshold": line},
            help="A scheduler that is stepped after every update needs its periods in steps, not in epochs.",
        )


def _stuck_since(curve: Curve) -> int:
    return last_below(curve.levels, curve.start - curve.gain / 2) + 1 if curve.set_back else 1


def _stuck_state(curve: Curve) -> str:
    return f"The loss is stuck at {curve.level:.3g}, and was {curve.first:.3g} before training"
