"""The user's objects as one value. Nothing below the trainer takes them one by one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
    vals: Mapping[str, Source] = field(default_factory=dict)  # by the prefix of their metrics: "", or such as "test/"
    schedulers: Sequence[Any] = ()
    compiled: Any = None  # training calls this in the model's place; experiments never do
    metrics: Mapping[str, Any] = field(default_factory=dict)  # over a whole validation

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(dict.fromkeys(optimizer for phase in self.phases for optimizer in phase.optimizers))

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.phases[0].optimizers[0]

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
        return [self.train, *self.vals.values()]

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
