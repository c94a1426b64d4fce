"""Checks the trainer's optimizers and losses, and pairs them as phases."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainkit.config import Config
from trainkit.engine import closures
from trainkit.engine.objective import Objective
from trainkit.engine.program import Phase
from trainkit.engine.schedules import required_arguments
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks


def make_phases(optimizer: Any, loss_fn: Any, step_fn: Any, config: Config, ranks: Ranks) -> list[Phase]:
    """One phase, or else one for each name of `optimizer`, in its order."""
    named = {"": (optimizer, step_fn)}
    if _is_by_name(optimizer) or _is_by_name(step_fn):
        if not (_is_by_name(optimizer) and _is_by_name(step_fn) and optimizer and {*optimizer} == {*step_fn}):
            raise SettingsError(
                f"phases need optimizer and step_fn as dicts with the same names, but optimizer has "
                f"{_names(optimizer)} and step_fn has {_names(step_fn)}. Several optimizers on one loss go in a list"
            )
        named = {f"{check_name(name, 'optimizer')}/": (optimizer[name], step_fn[name]) for name in optimizer}
    phases = []
    for prefix, (optimizers, function) in named.items():
        if prefix and not callable(function):
            raise SettingsError(f"step_fn[{prefix[:-1]!r}] must be a function or a module")
        check_objective(loss_fn, function)
        objective = Objective(loss_fn, function, config.precision, ranks.device)
        phases.append(Phase(objective, _optimizers(optimizers, config, ranks), prefix))
    if len(every := [o for phase in phases for o in phase.optimizers]) > 1:
        for sharded in (o for o in every if hasattr(o, "consolidate_state_dict")):
            raise SettingsError(f"the optimizer {type(sharded).__name__} is sharded, and so must be the only one")
    return phases


def check_objective(loss_fn: Any, step_fn: Any) -> None:
    if loss_fn is not None and step_fn is not None:
        raise SettingsError("pass loss_fn or step_fn, not both")
    if isinstance(loss_fn, type):
        raise SettingsError(f"loss_fn is the class {loss_fn.__name__}; pass {loss_fn.__name__}() instead")
    if not all(function is None or callable(function) for function in (loss_fn, step_fn)):
        raise SettingsError(f"{'loss_fn' if step_fn is None else 'step_fn'} must be a function or a module")


def check_name(name: Any, argument: str) -> str:
    """It becomes a part of the metrics' names, in which `val` and `ema` have a meaning."""
    reserved = ("ema", "val") if argument == "optimizer" else ("ema",)
    if not isinstance(name, str) or not name or "/" in name or name in reserved:
        raise SettingsError(
            f"{argument} cannot have the name {name!r}: a name is text with no slash, and not {' or '.join(reserved)}"
        )
    return name


def _is_by_name(value: Any) -> bool:
    return (isinstance(value, Mapping) and not hasattr(value, "param_groups")) or type(value) is nn.ModuleDict


def _names(value: Any) -> str:
    return str(list(value)) if _is_by_name(value) else "none"


def _optimizers(given: Any, config: Config, ranks: Ranks) -> list[Any]:
    is_list = isinstance(given, list | tuple) and not hasattr(given, "param_groups")
    if not (optimizers := list(given) if is_list else [given]):
        raise SettingsError("optimizer is an empty list")
    for each in optimizers:
        if not all(hasattr(each, name) for name in ("param_groups", "step")) or isinstance(each, type):
            raise SettingsError(f"optimizer must be a torch optimizer, not {type(each).__name__}")
        if "closure" in required_arguments(each.step):
            closures.refuse_unsupported(each, len(optimizers) - 1, config, ranks.size)
    holders = Counter(p for each in optimizers for p in {p for group in each.param_groups for p in group["params"]})
    if shared := [parameter for parameter, count in holders.items() if count > 1]:
        raise SettingsError(
            f"two entries of optimizer hold the same parameter, of shape {list(shared[0].shape)}, so each step would "
            "update it twice; give each parameter to one of them"
        )
    return optimizers
