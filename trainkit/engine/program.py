"""The user's objects as one value. Nothing below the trainer takes them one by one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.data import Source
from trainkit.engine.objective import Objective


class Phase(NamedTuple):
    """A loss and the optimizers that follow it. An ordinary program has one phase, and a GAN has two."""

    objective: Objective
    optimizers: Sequence[torch.optim.Optimizer]
    prefix: str = ""  # of its metrics' names, such as "generator/"


@dataclass(frozen=True)
class Program:
    model: nn.Module
    phases: Sequence[Phase]
    train: Source
    val: Source | None = None
    schedulers: Sequence[Any] = ()
    compiled: Any = None  # training calls this in the model's place; experiments never do

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(dict.fromkeys(optimizer for phase in self.phases for optimizer in phase.optimizers))

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The first, which is the one that callbacks see."""
        return self.phases[0].optimizers[0]

    @property
    def scheduler(self) -> Any:
        """The first, or None."""
        return next(iter(self.schedulers), None)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def optimized(self) -> list[Tensor]:
        """The tensors that the optimizers hold, as often as they hold them."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def parameters(self) -> list[Tensor]:
        """The model's, and then any that only an optimizer holds."""
        return list(dict.fromkeys([*self.model.parameters(), *self.optimized]))

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.val) if source is not None]

    def forward_objects(self) -> dict[str, Any]:
        """By name, the objects that a forward pass may change."""
        losses = [(name, getattr(phase.objective, name)) for phase in self.phases for name in ("loss_fn", "step_fn")]
        return numbered([("model", self.model), *losses])

    def update_objects(self) -> dict[str, Any]:
        """By name, the objects that only an update changes."""
        return numbered([*(("optimizer", o) for o in self.optimizers), *(("scheduler", s) for s in self.schedulers)])


def numbered(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again gets a "+" each time. Checkpoints store these names."""
    named: dict[str, Any] = {}
    for name, value in pairs:
        named[name + "+" * sum(key.rstrip("+") == name for key in named)] = value
    return named
