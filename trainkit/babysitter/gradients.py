"""Gradients that explode or vanish, and layers that stop updating."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from torch import nn

from trainkit.babysitter.curve import BLOCK, Curve
from trainkit.babysitter.records import Weight
from trainkit.babysitter.stalls import warms_up_by_epochs
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding, listed

_EXPLOSION_FACTOR, _EXPLOSION_NORM = 100.0, 100.0  # an exploded norm exceeds both
_VANISHED_RATIO = 1e-6  # of the strongest layer's gradient
_STILL_LOOKS, _STILL_STEPS = 4, 40  # a layer must go without an update for both this many looks and steps

_REASONS = {
    "none": ("no gradient reaches it", "Look for a detach, a no_grad or a branch that is no longer taken."),
    "zero": ("its gradient is exactly zero", "Look for a factor or a mask that has become zero."),
    "dropped": ("it was replaced, and the optimizer holds the old tensor", "Give the optimizer the new one."),
    "rounded": ("its updates are lost in rounding", "Keep the weights in float32, and use mixed precision."),
    "rate": ("its group's learning rate is 0", "If that is not meant, check the scheduler."),
}


GRADIENT_EXPLODED = Code(
    "gradient-exploded",
    severity="warning",
    stage="babysitter",
    means="the gradient has grown by orders of magnitude, and stays large. `where` names the parameter with the "
    "largest gradient.",
    measured="the median norm of the last 20 steps is over 100, and over 100 times the usual norm. The Babysitter "
    "looks every 10 to 100 steps. The usual norm is the largest of those at the first look and at the last three "
    "healthy ones. Steady growth in a phase, or while the loss keeps falling, counts as healthy.",
    fix="clip the gradient or lower the learning rate. Look for a division by a shrinking value.",
    limits="the trainer measures the norm before clipping, so a clipped run may go on unharmed.",
)

GRADIENT_VANISHED = Code(
    "gradient-vanished",
    severity="warning",
    stage="babysitter",
    means="the gradient fades before it reaches some layers. `where` lists them from the output backwards.",
    measured="for four looks and 40 steps, the root mean square of a weight matrix's gradient is under 1e-6 of the "
    "strongest one's. The Babysitter looks every 10 to 100 steps. Unless the ratio is under 1e-9, the loss must also "
    "be stuck, or have lost half of its progress.",
    fix="look for saturated activations after the first layer in `where`, or add skip connections and normalisation.",
    limits="a branch may be scaled down on purpose, and Adam rescales a small gradient.",
)

LAYER_STOPPED = Code(
    "layer-stopped",
    severity="warning",
    stage="babysitter",
    means="a layer that should learn no longer updates.",
    measured="a weight matrix gets no update for four looks and 40 steps, because it was replaced and the optimizer "
    "holds the old tensor, or because its updates are lost in 16-bit rounding. The Babysitter looks every 10 to 100 "
    "steps. A missing or zero gradient counts if it hits the model's first matrix or more than half of them, unless "
    "one has paused before or all lie in a `ModuleList` or `ModuleDict`. Rounding aside, a layer that never moved is "
    "left to preflight.",
    fix="as the message says: give the optimizer the new tensor, keep the weights in float32, or look for a `detach`, "
    "a `no_grad` or a factor that has become zero.",
    limits="when you freeze layers midway with `detach` or `no_grad`. Set `requires_grad=False` instead.",
)

LAYER_IDLE = Code(
    "layer-idle",
    severity="info",
    stage="babysitter",
    means="a layer has stopped updating, perhaps rightly. It is always `info`.",
    measured="a weight matrix gets no update for four looks and 40 steps, because its group's learning rate is 0, or "
    "because its gradient is missing or zero in a layer that may rightly pause, such as a head or an expert. The "
    "Babysitter looks every 10 to 100 steps. Without a gradient, the pause must also last an epoch, or as long as the "
    "run before it.",
    fix="if it is not meant, look for a branch that is no longer taken, or check the scheduler.",
    limits="an expert, or the head of one task among several, may get its turn again.",
)


@dataclass
class Explosion:
    first: float = 0.0  # the norm at the first look; a run whose gradient has shrunk may safely return to it
    sound: list[float] = field(default_factory=list)  # the norms at the last three healthy looks
    sound_at: int = 0  # the step of the last of those

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        self.first = self.first or max(curve.norms)
        now, usual = median(curve.norms[-2 * BLOCK :]), max([self.first, *self.sound])
        threshold = max(_EXPLOSION_FACTOR * usual, _EXPLOSION_NORM)
        if now <= threshold:
            # A growing gradient is healthy only while the loss keeps falling, if there is a loss that should.
            if now < usual or curve.level <= curve.best or not curve.losses:
                self.sound, self.sound_at = [*self.sound[-2:], now], run.step
            return None
        steps_ago = next((i for i, norm in enumerate(reversed(curve.norms)) if norm <= 10 * usual), None)
        began = self.sound_at + 1 if steps_ago is None else min(run.step - steps_ago + 1, run.step)
        worst = max(weights, key=lambda weight: weight.grad_norm or 0)
        return GRADIENT_EXPLODED.finding(
            f"The gradient has exploded since step {began}: its norm has grown from {usual:.3g} to "
            f"{now:.3g}, most of all in {worst.name}.{curve.rate_jump_note(began)}",
            [worst.name],
            step=began,
            evidence={"grad_norm": now, "threshold": threshold},
            help="Clip the gradient or lower the learning rate. Look for a division by a shrinking value.",
        )


@dataclass
class StillLayers:
    """Weight matrices that get no update while others have a gradient."""

    moved: dict[str, int] = field(default_factory=dict)  # the step of the last look at which each was updated
    missed: dict[str, int] = field(default_factory=dict)  # the looks since then
    sometimes: list[str] = field(default_factory=list)  # those that have paused before, as experts do

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        matrices = [w for w in weights if w.is_matrix and (w.group or w.name in self.moved)]
        strongest = max((w.grad_rms for w in matrices), default=0.0)
        if not strongest or not any(w.setting("lr") for w in matrices):
            return None
        still: dict[str, list[Weight]] = {}
        for weight in matrices:
            if reason := _why_still(weight, strongest):
                self.missed[weight.name] = self.missed.get(weight.name, 0) + 1
                if (
                    self.missed[weight.name] >= _STILL_LOOKS
                    and run.step - self.moved.get(weight.name, 0) >= _STILL_STEPS
                ):
                    still.setdefault(reason, []).append(weight)
            else:
                if self.missed.pop(weight.name, 0) and weight.name in self.moved.keys() - self.sometimes:
                    self.sometimes.append(weight.name)
                self.moved[weight.name] = run.step
        if "vanished" in still:
            return self._vanished(curve, still["vanished"], strongest)
        warming_up = warms_up_by_epochs(run, curve, weights)
        for reason, group in still.items():
            # Preflight reports layers that never moved, but it runs too few steps to see updates lost in rounding.
            if group := [w for w in group if w.name in self.moved or (reason == "rounded" and not warming_up)]:
                return self._stopped(run, reason, group, matrices)
        return None

    def _vanished(self, curve: Curve, group: Sequence[Weight], strongest: float) -> Finding | None:
        began = self._began(group)
        ratio = max(w.grad_rms for w in group) / strongest
        # A layer that has converged has a tiny gradient too, though not a billion times smaller.
        if not (curve.is_stuck or curve.has_regressed or ratio < _VANISHED_RATIO / 1000):
            return None
        return GRADIENT_VANISHED.finding(
            f"Since step {began} the gradient vanishes before it reaches "
            f"{listed(_layer_names(group))}: it is {ratio:.1e} of the strongest layer's."
            f"{curve.rate_jump_note(began)}",
            _layer_names(group),
            step=began,
            evidence={"relative_gradient": ratio, "threshold": _VANISHED_RATIO},
            help="Look for saturated activations after that layer, or add skip connections and norms.",
        )

    def _stopped(self, run: Run, reason: str, group: Sequence[Weight], matrices: Sequence[Weight]) -> Finding | None:
        began, (cause, advice) = self._began(group), _REASONS[reason]
        if reason in ("none", "zero"):
            if run.step - began < min(run.steps_per_epoch or 0, began):  # with several tasks, its turn may come again
                return None
            names = {w.name for w in group}
            # A head or an expert may rightly fall idle. The layer that reads the input may not.
            is_backbone = matrices[0].name in names or 2 * len(group) > len(matrices)
            is_bug = is_backbone and names.isdisjoint(self.sometimes) and not _all_in_module_lists(run.model, names)
        else:
            is_bug = reason != "rate"
        return (LAYER_STOPPED if is_bug else LAYER_IDLE).finding(
            f"{listed(_layer_names(group))} stopped updating at about step {began}, because {cause}.",
            _layer_names(group),
            step=began,
            evidence={"steps_without_update": run.step - began + 1},
            help=advice,
        )

    def _began(self, group: Sequence[Weight]) -> int:
        return min(self.moved.get(weight.name, 0) for weight in group) + 1


def _why_still(weight: Weight, strongest: float) -> str | None:
    if weight.group is None:
        return "dropped"
    if not weight.grad_norm:
        return "none" if weight.grad_norm is None else "zero"
    if weight.grad_rms < _VANISHED_RATIO * strongest:
        return "vanished"
    if weight.update_norm == 0 and "lr" in weight.group and not weight.setting("lr"):
        return "rate"
    return "rounded" if weight.update_norm == 0 and weight.tensor.element_size() < 4 else None  # 16-bit floats


def _all_in_module_lists(model: nn.Module, still: set[str]) -> bool:
    """Whether all lie in lists or dicts of modules, as experts and the inputs of several tasks do."""
    lists = tuple(f"{name}." for name, m in model.named_modules() if isinstance(m, nn.ModuleList | nn.ModuleDict))
    return all(name.startswith(lists) for name in still)


def _layer_names(group: Sequence[Weight]) -> list[str]:
    """From the output backwards, so that the first is where the gradient's flow breaks."""
    return list(dict.fromkeys(weight.layer for weight in reversed(group)))
