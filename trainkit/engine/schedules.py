"""When a scheduler steps: after every update, or after a validation."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau


def follows_validation(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def step_on_validation(schedulers: Iterable[Any], metrics: Mapping[str, float]) -> None:
    for scheduler in filter(follows_validation, schedulers):
        followed = "val/loss" if scheduler.mode == "min" else "val/accuracy"
        if followed not in metrics:
            raise ValueError(f"ReduceLROnPlateau follows {followed}, but validation gives {', '.join(metrics)}")
        scheduler.step(metrics[followed])


def learning_rates(groups: Iterable[Mapping[str, Any]]) -> list[float]:
    """Some optimizers have no rate, which counts as 0."""
    return [float(group.get("lr") or 0) for group in groups]
