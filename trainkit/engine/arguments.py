"""Checks the trainer's arguments, and makes a Program of them that is ready to run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset

from trainkit.config import Config
from trainkit.data import IndexedSource, Source, StreamSource
from trainkit.engine import following
from trainkit.engine.compiling import compiled_model
from trainkit.engine.phases import check_name, make_phases
from trainkit.engine.program import Program
from trainkit.engine.ranges import checked_ranges
from trainkit.engine.schedules import is_timms, plateau_in, required_arguments
from trainkit.engine.scores import is_metric
from trainkit.engine.step import Step
from trainkit.engine.validation import evaluating
from trainkit.findings import SettingsError
from trainkit.parallel import meta
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.sharding import is_sharded


def make_program(
    model: Any,
    optimizer: Any,
    train_loader: Any,
    loss_fn: Any,
    step_fn: Any,
    val_loader: Any,
    scheduler: Any,
    metrics: Any,
    config: Config,
    ranks: Ranks,
) -> Program:
    """Also moves the model to the device, and puts it in training mode."""
    assert config.seed is not None
    model, compiled = unwrap(model)
    if any(type(module).__module__.startswith("torch.distributed.fsdp") for module in model.modules()):
        raise SettingsError("the model is sharded already; pass a plain one, and set parallel=fsdp")
    if any(map(is_sharded, model.parameters())):
        raise SettingsError("the model's weights are sharded already; build it anew, and go on from them with resume")
    if config.export == "pretrained" and not hasattr(model, "save_pretrained"):
        raise SettingsError(f"export=pretrained needs a model with save_pretrained, which {type(model).__name__} lacks")
    phases = make_phases(optimizer, loss_fn, step_fn, config, ranks)
    train = open_source(train_loader, ranks, config.seed, "train", config.skip_samples)
    program = Program(
        model,
        phases,
        train,
        open_validation(val_loader, train),
        _schedulers(scheduler),
        compiled_model(model, compiled, config),
        _metrics(metrics),
    )
    following.check_settings(config, program)
    if config.parallel != "fsdp" or ranks.is_alone:  # or else it may not fit, and is moved as it is sharded
        meta.materialise(model, ranks.device, config.seed)
        _move(program, ranks.device)
    if not model.training:  # otherwise, a part that is in eval mode is so on purpose
        model.train()
    return program


def open_validation(loaders: Any, train: Source) -> dict[str, Source]:
    """One loader, or several by name, as `Program.vals`."""
    named = {"": loaders} if loaders is not None else {}
    if isinstance(loaders, Mapping):
        named = {f"{check_name(name, 'val_loader')}/": loader for name, loader in loaders.items()}
        if not named or any(map(_is_data, named.values())):
            raise SettingsError("val_loader must be a loader, or a dict of them by name, such as {'test': loader}")
    elif isinstance(loaders, list | tuple) and loaders and all(isinstance(each, DataLoader) for each in loaders):
        raise SettingsError("val_loader is a list of loaders; give them names, as in {'near': first, 'far': second}")
    sources = {prefix: open_source(loader, train.ranks, train.seed, "val") for prefix, loader in named.items()}
    for source in sources.values():
        source.training = train
    return sources


def materialise(step: Step) -> None:
    """Gives lazy modules their weights, the same ones whether or not preflight runs."""
    program = step.program
    if any(map(is_lazy, (*program.parameters, *program.model.buffers()))):
        # If this fails, so will the first step, where the failure is explained.
        with (
            suppress(Exception),
            torch.compiler.set_stance("force_eager"),
            checked_ranges(step.device),
            evaluating(program.model),
        ):
            for phase in program.phases:
                step.alone().forward(program.train.peek(1)[0], "lazy", phase)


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


def _is_data(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, str) or not hasattr(value, "__iter__")


def _move(program: Program, device: torch.device) -> None:
    before = {parameter.device for parameter in program.model.parameters()}
    for module in program.forward_objects().values():
        if isinstance(module, nn.Module):
            module.to(device)
    for optimizer in program.optimizers:
        if optimizer.state and before != {parameter.device for parameter in program.model.parameters()}:
            optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to the parameters


def _schedulers(given: Any) -> Sequence[Any]:
    given = list(given.values()) if isinstance(given, Mapping) and not hasattr(given, "step") else given
    is_list = isinstance(given, list | tuple) and not hasattr(given, "step")
    schedulers = [each for each in (given if is_list else [given]) if each is not None]
    for each in schedulers:
        if isinstance(each, type) or not hasattr(each, "step"):
            raise SettingsError(f"scheduler must be an object such as StepLR(optimizer, 100), not {each!r:.80}")
        if not (plateau_in(each) or is_timms(each)) and (needed := required_arguments(each.step)):
            raise SettingsError(
                f"the scheduler {type(each).__name__} needs {needed[0]!r} to step; step it from a callback instead"
            )
    if len(set(map(id, schedulers))) < len(schedulers):
        raise SettingsError("scheduler lists one scheduler twice, which would step it twice")
    return schedulers


def _metrics(given: Any) -> dict[str, Any]:
    if given is not None and not hasattr(given, "items"):
        raise SettingsError(f"metrics must be a dict by name, such as {{'f1': f1}}, not {type(given).__name__}")
    metrics = dict(given.items()) if given is not None else {}
    for name, metric in metrics.items():
        if not isinstance(name, str) or name in ("", "loss"):
            raise SettingsError(f"metrics cannot have the name {name!r}")
        if not is_metric(metric):
            raise SettingsError(
                f"metrics[{name!r}] must be f(prediction, target) or a TorchMetrics object, not {metric!r:.80}"
            )
    return metrics
