"""The hyperparameters that the optimizer, scheduler and loss were built with.

Loading a checkpoint would overwrite them. Comparing them with the saved ones lets a user's change survive a resume.
"""

import math
from typing import Any

from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim.lr_scheduler import LambdaLR

from trainkit.engine import Program
from trainkit.storage.codec import Encoder
from trainkit.storage.optimizers import by_suffix

SCHEDULER = "scheduler"  # listed among the changes when the scheduler itself was replaced


def record(program: Program) -> dict[str, Any]:
    found: dict[str, Any] = {"class_weights": _class_weights(program)}
    for suffix, optimizer in by_suffix(program.optimizers):
        groups = [{k: _plain_copy(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        found[f"groups{suffix}"] = groups
    for suffix, scheduler in by_suffix(program.schedulers or [None]):
        schedule = scheduler.state_dict() if hasattr(scheduler, "state_dict") else {}
        found[f"scheduler{suffix}"] = {key: _plain_copy(value) for key, value in schedule.items()}
        found[f"scheduler_type{suffix}"] = type(scheduler).__name__
    return found


def pair(built: dict[str, Any], optimizer: str, scheduler: str | None) -> dict[str, Any]:
    """The part of a record that is about the optimizer and the scheduler with these suffixes."""
    found = {"groups": built[f"groups{optimizer}"], "scheduler": built.get(f"scheduler{scheduler}", {})}
    kind = f"scheduler_type{scheduler}"
    return found | ({"scheduler_type": built[kind]} if kind in built else {})


def changes(before: dict[str, Any], now: dict[str, Any], scheduler: Any, saved_schedule: Any) -> list[str]:
    """The names of the optimizer's and the scheduler's settings that differ from the checkpoint's."""
    if before["scheduler"] and now["scheduler"].get("last_epoch", 0) not in (0, before["scheduler"].get("last_epoch")):
        return []  # these objects have been trained with, so they no longer show how they were built
    pairs = [*zip(before["groups"], now["groups"], strict=False), (before["scheduler"], now["scheduler"])]
    # Only keys on both sides count, since torch's versions differ in theirs.
    keys = [key for old, new in pairs for key in new if key in old and Encoder()(old[key]) != Encoder()(new[key])]
    replaced = before.get("scheduler_type", now.get("scheduler_type")) != now.get("scheduler_type")
    if replaced or bool(before["scheduler"]) != bool(now["scheduler"]):
        keys.append(SCHEDULER)
    elif not keys and _lr_lambda_changed(scheduler, saved_schedule):
        keys.append("lr_lambda")
    return list(dict.fromkeys(key for key in keys if not key.startswith("_") and key != "param_names"))


def changed_class_weights(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old, new = before.get("class_weights", now["class_weights"]), now["class_weights"]
    return [name for name in old | new if old.get(name) != new.get(name)]


def _class_weights(program: Program) -> dict[str, Any]:
    """torch's losses hold them as buffers, which a checkpoint would otherwise overwrite."""
    return {
        f"{path}.{name}": buffer.tolist()
        for part, root in program.forward_objects().items()
        if part != "model" and isinstance(root, nn.Module)
        for path, module in root.named_modules(prefix=part)
        if isinstance(module, _Loss)
        for name, buffer in module.named_buffers(recurse=False)
        if name in ("weight", "pos_weight")
    }


def _lr_lambda_changed(scheduler: Any, saved: dict[str, Any]) -> bool:
    """Whether a LambdaLR's function has changed. The function is not saved, but the rate that it last gave is."""
    if not isinstance(scheduler, LambdaLR) or "_last_lr" not in saved or any(saved.get("lr_lambdas", ())):
        return False
    groups = zip(scheduler.base_lrs, scheduler.lr_lambdas, saved["_last_lr"], strict=False)
    return not all(math.isclose(base * factor(saved["last_epoch"]), last) for base, factor, last in groups)


def _plain_copy(value: Any) -> Any:
    """A copy of a hyperparameter in plain values, with None for what cannot be compared."""
    if isinstance(value, dict):
        return {str(key): _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain_copy, value)) if type(value) in (list, tuple) else None
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, bool | int | float | str) else None
