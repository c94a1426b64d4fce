"""What we must know of another library's trainer, once that has set up its training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit.preflight.rates import Span

StepFn = Callable[[nn.Module, Any], Tensor]


class Unsupported(Exception):
    """The trainer's step cannot be rebuilt. The message says why, as a clause."""


class Plan(NamedTuple):
    span: Span
    settings: Mapping[str, Any]  # fields of Config


class Parts(NamedTuple):
    """The arguments that our own trainer would get. With phases, the first two are dicts."""

    optimizer: Any
    step_fn: StepFn | Mapping[str, StepFn]
    schedulers: list[Any]
    schedule_every: str = "step"
    is_steered: bool = False  # whether something else sets the learning rate too


class Adapter(ABC):
    wording: ClassVar[Mapping[str, str]] = {}  # our settings, as findings name them, and the library's words

    def __init__(self, trainer: Any, model: nn.Module, device: torch.device, optimizers: list[Optimizer]) -> None:
        self.trainer, self.model, self.optimizers = trainer, model, optimizers
        self.device = torch.device("cpu") if device.type == "cpu" else device  # Accelerate's ranks say cpu:0
        self.is_transferred = False  # whether the step's batches have been through the trainer's own hooks
        self.doubt = ""  # why the step that was run may not be the trainer's

    @abstractmethod
    def require_whole_model(self) -> None:
        """Raises Unsupported if the model is sharded."""

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def train_loader(self) -> Any:
        """None if there are several."""

    @abstractmethod
    def val_loaders(self) -> dict[str, Any]: ...

    @abstractmethod
    def muted(self) -> AbstractContextManager[None]:
        """Inside, the step reaches no logger."""

    @abstractmethod
    def parts(self, example: Callable[[], Any]) -> Parts:
        """`example` gives a batch."""

    def backward_loss(self, step_fn: StepFn, batch: Any, items: Any) -> Tensor:
        """What the trainer would run backward on."""
        return step_fn(self.model, batch) / self.plan().settings["accumulate"]


def nothing(*_: Any, **__: Any) -> None:
    """Takes the place of a method that is switched off."""
