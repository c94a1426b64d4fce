"""Checks the trainer's arguments, and makes a Program of them that is ready to run."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset

from trainkit.config import Config
from trainkit.data import IndexedSource, Source, StreamSource
from trainkit.engine.objective import Objective
from trainkit.engine.program import Phase, Program
from trainkit.engine.schedules import follows_validation
from trainkit.engine.step import Step
from trainkit.engine.validation import evaluating
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks


def make_program(
    model: Any,
    optimizer: Any,
    train_loader: Any,
    loss_fn: Any,
    step_fn: Any,
    val_loader: Any,
    scheduler: Any,
    config: Config,
    ranks: Ranks,
) -> Program:
    """Also moves the model to the device, and puts it in training mode."""
    assert config.seed is not None
    model, compiled = unwrap(model)
    _check_update(model, optimizer, scheduler, val_loader)
    check_objective(loss_fn, step_fn)
    before = {parameter.device for parameter in model.parameters()}
    for module in (model, loss_fn, step_fn):
        if isinstance(module, nn.Module):
            module.to(ranks.device)
    if optimizer.state and before != {parameter.device for parameter in model.parameters()}:
        optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to the parameters
    if not model.training:  # otherwise, a part that is in eval mode is so on purpose
        model.train()
    train = open_source(train_loader, ranks, config.seed, "train", config.skip_samples)
    val = None if val_loader is None else open_source(val_loader, ranks, config.seed, "val")
    if val is not None:
        val.training = train
    return Program(
        model,
        [Phase(Objective(loss_fn, step_fn, config.precision, ranks.device), [optimizer])],
        train,
        val,
        [] if scheduler is None else [scheduler],
        torch.compile(model) if config.compile and compiled is None else compiled,
    )


def materialise(step: Step) -> None:
    """Gives lazy modules their weights, the same ones whether or not preflight runs."""
    program = step.program
    if any(map(is_lazy, (*program.parameters, *program.model.buffers()))):
        # If this fails, so will the first step, where the failure is explained.
        with suppress(Exception), torch.compiler.set_stance("force_eager"), evaluating(program.model):
            step.alone().forward(program.train.peek(1)[0], "lazy")


def unwrap(model: Any) -> tuple[nn.Module, Any]:
    """The user's own module, without DDP or torch.compile around it, and their compiled wrapper if any."""
    if not isinstance(model, nn.Module):
        raise SettingsError(f"model must be an nn.Module, not {type(model).__name__}")
    compiled = None
    while isinstance(model, nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        inner = model._modules.get("_orig_mod", model._modules.get("module"))
        compiled = model if "_orig_mod" in model._modules and not hasattr(inner, "reducer") else compiled
        model = inner
    return model, compiled


def check_objective(loss_fn: Any, step_fn: Any) -> None:
    if loss_fn is not None and step_fn is not None:
        raise SettingsError("pass loss_fn or step_fn, not both")
    if isinstance(loss_fn, type):
        raise SettingsError(f"loss_fn is the class {loss_fn.__name__}; pass {loss_fn.__name__}() instead")
    if not all(function is None or callable(function) for function in (loss_fn, step_fn)):
        raise SettingsError(f"{'loss_fn' if step_fn is None else 'step_fn'} must be a function or a module")


def _check_update(model: nn.Module, optimizer: Any, scheduler: Any, val_loader: Any) -> None:
    if not all(hasattr(optimizer, name) for name in ("param_groups", "step")) or isinstance(optimizer, type):
        raise SettingsError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SettingsError("LBFGS is not supported, because it runs the step itself through a closure")
    if any("fsdp" in type(module).__module__ for module in model.modules()):
        raise SettingsError("FSDP is not supported yet; pass the plain model and launch with DDP")
    if scheduler is not None and (isinstance(scheduler, type) or not hasattr(scheduler, "step")):
        raise SettingsError(f"scheduler must be an object such as StepLR(optimizer, 100), not {scheduler!r}")
    if follows_validation(scheduler) and val_loader is None:
        raise SettingsError("ReduceLROnPlateau follows the validation loss, so it needs a val_loader")


def open_source(loader: Any, ranks: Ranks, seed: int, split: str, skip: list[int] | None = None) -> Source:
    if type(loader).__module__.startswith("accelerate."):
        raise SettingsError(f"pass the {split} DataLoader itself, not one that Accelerate has prepared")
    if not hasattr(loader, "__iter__") or isinstance(loader, Tensor):
        raise SettingsError(f"{split}_loader is a {type(loader).__name__}; wrap the dataset in a DataLoader")
    # A subclass with its own __iter__ does something to its batches that we must not bypass.
    if type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset):
        return IndexedSource(loader, ranks, seed, split, skip or [])
    if skip:
        raise SettingsError("skip_samples needs a map-style dataset in a plain DataLoader: a stream has no indices")
    return StreamSource(loader, ranks, seed, split)
