"""What the tools need to run a bare model or loader, outside any trainer."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset, IterableDataset

from trainkit.data import Source, batches
from trainkit.engine import open_source, unwrap
from trainkit.findings import SettingsError
from trainkit.parallel.ranks import Ranks
from trainkit.storage.session import Session
from trainkit.trainer import Trainer


def unwrapped(model: Any) -> nn.Module:
    """The user's own module, without torch.compile, DDP or DataParallel around it."""
    model, _ = unwrap(model)
    return unwrapped(model.module) if isinstance(model, nn.DataParallel) else model


def source_of(loader: Any) -> Source:
    """The loader as a trainer in this process alone would read it."""
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise SettingsError(f"expected a loader, not the dataset {type(loader).__name__}; wrap it in a DataLoader")
    return open_source(loader, Ranks(torch.device("cpu")), torch.initial_seed(), "train")


def loader_objects(source: Source) -> dict[str, Any]:
    """What a tool must put back after reading. That includes a loader's own generator, which a stream reseeds."""
    return source.objects() | {"generator": getattr(source.loader, "generator", None)}


def state_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def device_of(model: nn.Module) -> torch.device:
    """Where the model's input goes: to its first weight."""
    return next((tensor.device for tensor in state_of(model)), torch.device("cpu"))


def arguments(model: nn.Module, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of `sample` on the model's device. A tuple or dict is unpacked if that fits `forward`."""
    sample = batches.clone(sample)
    if state_of(model):
        sample = batches.to_device(sample, device_of(model))
    if isinstance(sample, Mapping) and accepts(model, (), sample):
        return (), dict(sample)
    if type(sample) in (tuple, list) and accepts(model, tuple(sample), {}):
        return tuple(sample), {}
    if isinstance(sample, tuple) and sample and all(isinstance(size, int) for size in sample):
        raise SettingsError(f"expected a sample input, not a shape: try torch.randn{tuple(sample)}")
    return (sample,), {}


def accepts(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # TorchScript has no signatures
        pass
    return True


def is_layer(module: nn.Module) -> bool:
    """Whether a person thinks of the module as one thing, whatever it holds."""
    whole = isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule)
    return whole or all(name == "parametrizations" for name, _ in module.named_children())


def layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[nn.Parameter]]]:
    """The layers, and the modules above them that hold tensors. A tied parameter goes to its first holder."""
    inside: set[nn.Module] = set()
    seen: set[nn.Parameter] = set()
    for path, module in model.named_modules():
        if module in inside:
            continue
        if whole := is_layer(module):
            inside.update(module.modules())
        held = list(module.parameters(recurse=whole))
        if whole or held or list(module.buffers(recurse=False)):
            yield path, module, [parameter for parameter in held if parameter not in seen]
            seen.update(held)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    stored = (part for t in tensors for part in ([t._indices(), t._values()] if t.is_sparse else [t]))
    return sum(part.numel() * part.element_size() for part in stored if not is_lazy(part))


def session_of(trainer: Any) -> Session:
    if not isinstance(trainer, Trainer):
        raise SettingsError(f"expected a Trainer or a DebugTrainer, not {type(trainer).__name__}")
    if trainer._session.strategy.shards > 1:
        raise SettingsError("the tools need the whole model; use them in one process, or run preflight")
    return trainer._session


def count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters if not is_lazy(parameter))


def require_values(model: nn.Module) -> None:
    if device_of(model).type == "meta":
        raise SettingsError("the model is on the meta device, where it has no values to check")


def require_counts(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise SettingsError(f"{name} must be a whole number of at least 1, not {value!r}")
