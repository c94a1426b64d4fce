"""Finds the parts of a Program among the script's objects: the model, the optimizers and the loaders."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trainkit.attach.script.frames import name_of
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Round
from trainkit.attach.script.weights import parameters_of
from trainkit.engine import unwrap

_USUAL_RATE = 0.01


class Turn(NamedTuple):
    """Some passes of a round, and the optimizers that step after them. It becomes a phase."""

    first: int
    last: int
    optimizers: list[Optimizer]


def find_model(base: Round, turns: Sequence[Turn], recording: Recording) -> nn.Module:
    """The smallest module that holds all that the round trains, or else a new one that holds them by their names."""
    called = list(dict.fromkeys(_unwrapped(module) for each in base.passes for module in each.called))
    held = [weight for turn in turns for optimizer in turn.optimizers for weight in parameters_of(optimizer)]
    reached = [weight for each in base.passes for weight in each.weights]
    trained = set(held + reached)
    wanted = {module for module in called if not trained.isdisjoint(module.parameters())} or set(called)
    own = set(held) & set(reached)
    holders = [m for m in recording.first.modules if wanted.issubset(m.modules()) and own.issubset(m.parameters())]
    if holders and (wanted or own):
        # A list of layers is no model: the module that calls them is.
        return min(holders, key=lambda m: (isinstance(m, nn.ModuleList | nn.ModuleDict), len(list(m.modules()))))
    spots, model = base.passes[0].spots, nn.Module()
    for module in (module for module in called if module in wanted):
        if not any(module in other.modules() for other in wanted if other is not module):
            model._modules[_unused(name_of(module, spots) or type(module).__name__, model)] = module
    if len(model._modules) == 1:
        return next(model.children())
    for weight in (weight for weight in dict.fromkeys(held) if not wanted):
        model._parameters[_unused(name_of(weight, spots) or "weight", model)] = weight  # type: ignore[assignment]
    return model


def find_turns(base: Round, recording: Recording) -> list[Turn]:
    """With accumulation, only some rounds show which optimizers follow a pass."""
    turns: list[Turn] = []
    for number, each in enumerate(base.passes):
        alike = (other for other in recording.passes if other.site == each.site)
        own = set(each.weights)
        stepped = (optimizer for other in alike if not own.isdisjoint(other.weights) for optimizer in other.stepped)
        if optimizers := list(dict.fromkeys(stepped)):
            turns.append(Turn(turns[-1].last if turns else 0, number + 1, optimizers))
    used: dict[Tensor, None] = {w: None for each in base.passes for module in each.called for w in module.parameters()}
    used |= dict.fromkeys(weight for each in base.passes for weight in each.weights)
    by_hand = recording.first.by_hand
    if not turns:
        idle = [each for each in recording.first.optimizers if not used.keys().isdisjoint(parameters_of(each))]
        elsewhere = list(dict.fromkeys(optimizer for each in recording.passes for optimizer in each.stepped))
        turns = [Turn(0, 0, elsewhere or ([] if by_hand else idle[:1]))]
    turns[-1] = turns[-1]._replace(last=len(base.passes))
    held = {weight for turn in turns for optimizer in turn.optimizers for weight in parameters_of(optimizer)}
    # With no optimizer, a weight that has not moved may only have had no gradient yet.
    if others := [weight for weight in by_hand if weight not in held] if held else list(used) or [torch.zeros(1)]:
        rate = statistics.median(by_hand.values()) if by_hand else _USUAL_RATE
        turns[-1].optimizers.append(StandIn(others, lr=rate))
    return turns


class StandIn(torch.optim.SGD):
    """Takes the place of an update that the script makes by hand, or not at all."""

    __module__ = torch.optim.SGD.__module__  # the sandbox passes over trainkit's own objects


def find_validation(recording: Recording, train: DataLoader[Any] | None) -> DataLoader[Any] | None:
    """The first other loader that the script read between its steps, unless its name says it is of training data."""
    trained = {reading.loader for reading in recording.progress.trained_on}
    between = (each for each in recording.arrivals.readings if each.passes_after == each.passes_before > 0)
    loaders = [each.loader for each in between if each.loader not in trained and "train" not in each.name.lower()]
    others = [loader for loader in loaders if train is not None and loader.dataset is not train.dataset]
    return next(iter(others or loaders), None)


def plain(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The batches were recorded before a subclass's own `__iter__` could change them."""
    if type(loader).__iter__ is DataLoader.__iter__:
        return loader
    loader = copy.copy(loader)
    object.__setattr__(loader, "__class__", DataLoader)
    return loader


def device_of(model: nn.Module) -> torch.device:
    weight: Tensor | None = next(model.parameters(), None)
    return torch.device("cpu") if weight is None else weight.device


def _unwrapped(module: nn.Module) -> nn.Module:
    return unwrap(module._modules.get("_original_module", module))[0]  # that is Fabric's


def _unused(name: str, model: nn.Module) -> str:
    name, count = name.replace(".", "_"), len(model._modules) + len(model._parameters)
    return f"{name}_{count}" if hasattr(model, name) else name
