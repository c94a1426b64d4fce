"""The hooks that a callback may have, and what it sees of the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainkit.cluster import Cluster
from trainkit.config import Config
from trainkit.data import Batch
from trainkit.findings import Finding, SettingsError
from trainkit.step import Step
from trainkit.values import nearest

HOOKS = ("on_start", "before_update", "on_step", "on_validation", "on_end")


@dataclass
class Run:
    """A callback is any object with some of these methods, each called on every rank:

        on_start(run)                  before the first step, also after a resume
        before_update(run)             the gradients are finite, unscaled and not yet clipped
        on_step(run, metrics)          after the update
        on_validation(run, metrics)    after each validation
        on_end(run)                    after the last step

    One with `state_dict` and `load_state_dict` is checkpointed.
    """

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    config: Config
    run_dir: Path | None
    report: Callable[[Finding], None]  # records and shows a finding; an error ends the run
    log: Callable[[Mapping[str, float], int], None]  # scalars and their step, to TensorBoard
    _cluster: Cluster
    step: int = 0  # the update that is being made, or was just made
    epoch: int = 1
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    _step: Step | None = None
    _batches: Sequence[Batch] = field(default_factory=list)  # this rank's, in this step
    _load_seconds: float = 0.0  # spent waiting for batches since the start
    _stopping: bool = False

    @property
    def is_main(self) -> bool:
        return self._cluster.is_main

    def stop(self) -> None:
        """Ends the run after this step, on all ranks, as if it had reached its limit."""
        self._stopping = True


def as_tuple(callbacks: Any) -> tuple[Any, ...]:
    if callbacks is not None and not isinstance(callbacks, Iterable):
        raise SettingsError(f"callbacks must be a list, not a lone {type(callbacks).__name__}")
    return tuple(callbacks or ())


def collect_hooks(callbacks: Sequence[Any]) -> dict[str, list[Callable[..., None]]]:
    for callback in callbacks:
        name = getattr(callback, "__name__", type(callback).__name__)
        if isinstance(callback, type):
            raise SettingsError(f"the callback {name} is a class; pass {name}() instead")
        if not any(hasattr(callback, hook) for hook in (*HOOKS, "state_dict")):
            strays = [attribute for attribute in dir(callback) if attribute.startswith("on_")]
            hint = f"; for {strays[0]}, {nearest(strays[0], HOOKS)}" if strays else ""
            raise SettingsError(f"the callback {name} has none of the hooks {', '.join(HOOKS)}{hint}")
    return {hook: [getattr(c, hook) for c in callbacks if hasattr(c, hook)] for hook in HOOKS}
