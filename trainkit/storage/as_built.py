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

SCHEDULER = "scheduler"  # listed among the changes when the scheduler itself was replaced


def record(program: Program) -> dict[str, Any]:
    schedule = program.scheduler.state_dict() if hasattr(program.scheduler, "state_dict") else {}
    return {
        "groups": [{k: _plain_copy(v) for k, v in g.items() if k != "params"} for g in program.optimizer.param_groups],
        "scheduler": {key: _plain_copy(value) for key, value in schedule.items()},
        "scheduler_type": type(program.scheduler).__name__,
        "class_weights": _class_weights(program),
    }


def changes(before: dict[str, Any], now: dict[str, Any], scheduler: Any, saved_schedule: Any) -> list[str]:
    """The names of the optimizer's and the scheduler's settings that differ from the checkpoint's."""
    if before["scheduler"] and now["scheduler"].get("last_epoch", 0) not in (0, before["scheduler"].get("last_epoch")):
        return []  # these objects have been trained with, so they no longer show how they were built
    pairs = [*zip(before["groups"], now["groups"], strict=False), (before["scheduler"], now["scheduler"])]
    # Only keys on both sides count, since torch's versions differ in theirs.
    keys = [key for old, new in pairs for key in new if key in old and Encoder()(old[key]) != Encoder()(new[key])]
    replaced = before.get("scheduler_type", now["scheduler_type"]) != now["scheduler_type"]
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
