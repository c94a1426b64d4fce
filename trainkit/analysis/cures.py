"""Undoes a bug for the length of an experiment, to see whether another finding goes away with it.

A cure takes a program and the `where` of a finding, and returns the program to run. It may change weights and
optimizers in place, so it needs a sandbox.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.analysis.objects import reachable
from trainkit.analysis.operations import name_of
from trainkit.analysis.places import Locator, lies_in
from trainkit.data import batches
from trainkit.engine import Objective, Outcome, Program

Cure = Callable[[Program, Collection[str]], Program]


def mend_fields(mend: Callable[[Tensor], Tensor], also: Callable[[Tensor], bool] = lambda tensor: False) -> Cure:
    """Passes the batch's fields that are named, or that `also` picks, through `mend`."""

    def run(where: Collection[str], objective: Objective, model: nn.Module, data: Any) -> Outcome:
        named = {id(tensor) for name, tensor in batches.tensors(data).items() if name in where or also(tensor)}
        return objective(model, batches.map_leaves(lambda leaf: mend(leaf) if id(leaf) in named else leaf, data))

    return partial(_around_objective, run)


def standardised(values: Tensor) -> Tensor:
    """Each column of a table by itself, and anything else as a whole."""
    numbers, axis = values.float().nan_to_num(), 0 if values.ndim == 2 and len(values) > 3 else None
    scaled = (values - numbers.mean(axis)) / numbers.std(axis, correction=0).clamp(min=1e-12)
    return scaled.to(values.dtype) if values.is_floating_point() else scaled  # as uint8, -1 would be 255


def skip(names: Collection[str]) -> Cure:
    """Leaves out these operations, at the places that are named."""
    return _patch(names, lambda function, values, *args, **kwargs: values)


def change_arguments(names: Collection[str], change: Callable[[Any, Any], tuple[Any, Any]]) -> Cure:
    """Changes the first two arguments of these operations, at the places that are named."""
    return _patch(names, lambda function, a, b, *args, **kwargs: function(*change(a, b), *args, **kwargs))


def same_shape(first: Any, second: Any) -> tuple[Any, Any]:
    alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.numel() == second.numel()
    return first, second.reshape(first.shape) if alike else second


@torch.no_grad()
def reinitialise(program: Program, where: Collection[str]) -> Program:
    """Draws new weights for the layers that are named, at a scale that keeps the signal's."""
    generator = torch.Generator().manual_seed(0)
    for name, gain in program.model.named_parameters():
        if name.endswith("weight") and gain.ndim == 1 and not gain.any():  # a normalisation that lets nothing through
            gain.fill_(1)
    for name, parameter in _parameters(program, where).items():
        if parameter.ndim > 1:
            parameter.copy_(nn.init.kaiming_normal_(torch.empty(parameter.shape), generator=generator))
        elif "bias" in name:
            parameter.zero_()
    return program


def reinitialise_all(program: Program, where: Collection[str]) -> Program:
    return reinitialise(program, [name for name, _ in program.model.named_parameters()])


def optimize(program: Program, where: Collection[str]) -> Program:
    """Unfreezes the layers that are named, and gives them to the optimizer."""
    held, named = set(program.optimized), [p.requires_grad_() for p in _parameters(program, where).values()]
    program.param_groups[0]["params"].extend(parameter for parameter in named if parameter not in held)
    return program


def _parameters(program: Program, where: Collection[str]) -> dict[str, Tensor]:
    """Also those that the model has not registered, and those of the loss."""
    found = ((path.removeprefix("model."), value) for path, value in reachable(program.forward_objects()))
    return {path: value for path, value in found if isinstance(value, nn.Parameter) and lies_in(path, where)}


def _patch(names: Collection[str], replacement: Callable[..., Any]) -> Cure:
    def run(where: Collection[str], objective: Objective, model: nn.Module, data: Any) -> Outcome:
        locator = Locator(model)

        class Patch(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                named = name_of(function) in names and set(locator.here().where()).issubset(where)
                return (partial(replacement, function) if named else function)(*args, **(kwargs or {}))

        with Patch():
            return objective(model, data)

    return partial(_around_objective, run)


def _around_objective(run: Callable[..., Outcome], program: Program, where: Collection[str]) -> Program:
    """The wrapper gets the objective's attributes, so that the checks still find the user's functions on it."""
    wrapped = [update_wrapper(partial(run, where, phase.objective), phase.objective) for phase in program.phases]
    phases = [phase._replace(objective=cast(Objective, w)) for phase, w in zip(program.phases, wrapped, strict=True)]
    return replace(program, phases=phases)
