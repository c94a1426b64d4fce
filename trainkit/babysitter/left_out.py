"""Parts of the model that training leaves out: layers that no optimizer holds, and statistics that never move."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainkit.analysis.statistics import STATISTICS_NEVER_MOVE, has_initial_statistics, never_move
from trainkit.babysitter.records import Weight, groups_by_parameter, trainable
from trainkit.callbacks import Run
from trainkit.data import has_values
from trainkit.engine import to_floats
from trainkit.findings import Code, Finding, grouped, listed

_PATIENCE = 30  # steps


UNFROZEN_NOT_IN_OPTIMIZER = Code(
    "unfrozen-not-in-optimizer",
    severity="warning",
    stage="babysitter",
    means="layers were unfrozen or added during the run, but no optimizer holds them, so they never learn.",
    measured="parameters that were frozen or absent earlier get gradients, are in no optimizer of any phase, and keep "
    "their values for 30 steps. The Babysitter looks every 10 to 100 steps.",
    fix="build the optimizer from all of `model.parameters()`, frozen or not, or call `optimizer.add_param_group` "
    "when you unfreeze.",
    limits="an optimizer that trainkit is not given may update them more rarely than that.",
    symptoms=("loss-plateau",),
)


class Unfrozen:
    """Layers that are trainable and outside the optimizer from the start are preflight's to judge."""

    def __init__(self, run: Run) -> None:
        held, named = groups_by_parameter(run.optimizers), trainable(run.model)
        self._held = {name for name, parameter in named.items() if id(parameter) in held}
        self._never_frozen = named.keys() - self._held
        self._first_seen: dict[str, tuple[int, float, float]] = {}  # the step, and the two sums of its values

    def on_look(self, run: Run, weights: Sequence[Weight]) -> Finding | None:
        outside = [weight for weight in weights if weight.group is None]
        if len(outside) < len(weights) - len(self._held):
            self._held.update(weight.name for weight in weights if weight.group)
        self._never_frozen &= {weight.name for weight in outside}
        # One that was held, and then replaced, is `layer-stopped`.
        late = [w for w in outside if w.grad_norm and w.name not in self._never_frozen and w.name not in self._held]
        self._first_seen = {w.name: self._first_seen.get(w.name, (run.step, w.norm, w.abs_sum)) for w in late}
        still = {}
        for weight in late:
            since, *values = self._first_seen[weight.name]
            if values != [weight.norm, weight.abs_sum]:  # something else trains it
                self._held.add(weight.name)
            elif run.step - since >= _PATIENCE:
                still[weight.name] = since
        if not still:
            return None
        every = [name.replace("_orig_mod.", "") for name, _ in run.model.named_parameters()]
        layers, began = grouped(still, every), min(still.values())
        return UNFROZEN_NOT_IN_OPTIMIZER.finding(
            f"The parameters of {listed(layers)} were unfrozen or added by step {began} and get gradients, but they "
            "are not in the optimizer, so they are never updated.",
            layers,
            step=began,
            evidence={"steps_without_update": run.step - began},
            help="Build the optimizer from all parameters, frozen or not, or call optimizer.add_param_group.",
        )


class StillStatistics:
    """It looks once, since statistics that have moved do not come back."""

    def __init__(self) -> None:
        self._has_looked = False

    def on_look(self, run: Run, weights: Sequence[Weight]) -> Finding | None:
        if self._has_looked or run.step < _PATIENCE:
            return None
        self._has_looked, trained = True, {weight.layer for weight in weights if weight.grad_norm}
        modules = {name.replace("_orig_mod.", ""): module for name, module in run.model.named_modules()}
        still = {
            name: module
            for name, module in _with_zero_means(modules).items()
            if (name in trained or module.num_batches_tracked) and has_initial_statistics(module)
        }
        if in_train_mode := {name: module for name, module in still.items() if module.training}:
            return replace(never_move(in_train_mode, f"{run.step} steps"), step=1)
        if not still or not run.model.training:  # the latter is `training-in-eval-mode`
            return None
        return STATISTICS_NEVER_MOVE.finding(
            f"The BatchNorm in {listed(still)} is trained in eval mode, and after {run.step} steps its running "
            "statistics are still mean 0 and variance 1, so it normalises nothing.",
            still,
            severity="info",
            step=1,
            help="Freeze BatchNorm only where its statistics were loaded with pretrained weights.",
        )


def _with_zero_means(modules: Mapping[str, nn.Module]) -> dict[str, _BatchNorm]:
    """The BatchNorms whose running mean is still 0, with one wait for the accelerator however many there are."""
    norms = {name: module for name, module in modules.items() if isinstance(module, _BatchNorm)}
    means = {name: mean for name, norm in norms.items() if (mean := norm.running_mean) is not None and has_values(mean)}
    moved = to_floats([mean.any() for mean in means.values()])
    return {name: norms[name] for name, has_moved in zip(means, moved, strict=True) if not has_moved}
