"""A model that was built on the meta device has shapes but no values. This gives it both."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from trainkit.findings import SettingsError, listed


def blank_names(model: nn.Module) -> set[str]:
    return {name for name, tensor in _tensors(model) if tensor.is_meta}


def blank_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Filled with a value that shows if nothing replaces it."""
    return torch.full(tensor.shape, _mark(tensor), dtype=tensor.dtype, device=device)


def allocate(tensor: Tensor, device: torch.device) -> None:
    """In place, since a tied weight's other end and the optimizer hold it too."""
    values = blank_like(tensor, device)
    values = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def materialise(model: nn.Module, device: torch.device, seed: int) -> None:
    """For a model that stays whole."""
    if blank := blank_names(model):
        for _, tensor in list(_tensors(model)):
            if tensor.is_meta:
                allocate(tensor, device)
        initialise(model.to(device), blank, seed)


@torch.no_grad()
def initialise(model: nn.Module, blank: Collection[str], seed: int) -> None:
    """As the constructors do: each module's `reset_parameters`, and then the model's `_init_weights` on each."""
    wanted = {tensor for name, tensor in _tensors(model) if name in blank}
    modules = [module for module in _inner_first(model) if _is_blank(module, wanted)]
    device = next(iter(wanted)).device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        for module in modules:
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", bool))()
        for module in modules if hasattr(model, "_init_weights") else ():
            model._init_weights(module)  # type: ignore[operator]
    if unset := [name for name, tensor in _tensors(model) if name in blank and _has_mark(tensor)]:
        raise SettingsError(
            f"{listed(unset)} was built on the meta device, and nothing gives it values; "
            "give its module a reset_parameters method that does"
        )


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _inner_first(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys([*(inner for child in model.children() for inner in _inner_first(child)), model]))


def _is_blank(module: nn.Module, wanted: set[Tensor]) -> bool:
    """One that has a weight with values, such as a loaded one, must not be drawn again."""
    has_blank = any(tensor in wanted for _, tensor in _tensors(module))
    return has_blank and all(parameter in wanted for parameter in module.parameters())


def _mark(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _has_mark(tensor: Tensor) -> bool:
    """A mask of flags has no value to spare, so one that is all false counts."""
    if tensor.dtype == torch.bool:
        return not tensor.any()
    return bool((tensor.isnan() if math.isnan(_mark(tensor)) else tensor == _mark(tensor)).any())
