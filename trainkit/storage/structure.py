"""Changes that a run makes to the model's set of parameters. Pruning is made again on a resume; the rest is told."""

from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from trainkit.storage.buffers import owner

ADVICE = (
    "To resume, make the same change to the model before you build the optimizer, and have the run not make it again."
)

Shapes = dict[str, list[int] | None]  # by a parameter's name before any pruning; None if it has no shape


def pruned(model: nn.Module) -> list[str]:
    """The tensors that `torch.nn.utils.prune` has masked."""
    return [
        f"{path}.{hook._tensor_name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for hook in module._forward_pre_hooks.values()
        if getattr(type(hook), "apply_mask", None) is prune.BasePruningMethod.apply_mask
    ]


def prune_like(model: nn.Module, saved: Collection[str]) -> None:
    """Adds and removes masks until the model has the saved ones. It keeps its Parameters, for the optimizer's sake."""
    now = pruned(model)
    for name in (*saved, *now):
        module, key = owner(model, name)
        if module is not None and name not in now and key in module._parameters:
            prune.identity(module, key)
        elif module is not None and name not in saved and f"{key}_orig" in module._parameters:
            prune.remove(module, key)


def shapes(model: nn.Module) -> Shapes:
    plain = {f"{name}_orig": name for name in pruned(model)}
    parameters = model.named_parameters(remove_duplicate=False)
    return {plain.get(name, name): None if is_lazy(p) or p.is_nested else list(p.shape) for name, p in parameters}


def change(built: Shapes, model: nn.Module, weights: Mapping[str, object]) -> str | None:
    """What keeps `weights`, its state_dict, from going into the model as it was built. A hook may hide a new name."""
    now = shapes(model)
    for name, shape in (now | built).items():
        if name not in built and name in weights:
            return f"added {name}"
        if name not in now and name not in weights:
            return f"removed {name}"
        if name in built and shape is not None and now.get(name, shape) != shape:
            return f"resized {name}"
    return None
