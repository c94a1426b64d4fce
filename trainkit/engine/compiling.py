"""`compile=true`, with the options under `dynamo`."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils.other import is_repeated_blocks
from torch import nn

from trainkit.config import Config, DynamoConfig
from trainkit.findings import SettingsError, first_line, logger, nearest


def compiled_model(model: nn.Module, users_own: Any, config: Config) -> Any:
    """What training calls in the model's place, if anything. `users_own` is a wrapper that the user has compiled."""
    dynamo = config.dynamo
    if users_own is not None and config.compile and dynamo != DynamoConfig():
        logger.warning("The model is compiled already, so the dynamo options have no effect. Pass the plain model.")
    # A replay runs uncompiled, perhaps on a machine that lacks the back end.
    if users_own is not None or not config.compile or config.replay is not None:
        return users_own
    if dynamo.backend not in torch.compiler.list_backends(exclude_tags=()):
        hint = nearest(dynamo.backend, ["eager", "aot_eager", *torch.compiler.list_backends()])
        raise SettingsError(f"dynamo.backend={dynamo.backend}: torch has no such back end; {hint}")
    options: dict[str, Any] = {
        "backend": dynamo.backend,
        "mode": None if dynamo.mode == "default" else dynamo.mode,
        "fullgraph": dynamo.fullgraph,
        "dynamic": dynamo.dynamic,
    }
    blocks = list(_repeated_blocks(model)) if dynamo.regional else []
    try:
        for block in blocks:
            _compile_in_place(block, options)
        return model if blocks else torch.compile(model, **options)
    except RuntimeError as error:
        raise SettingsError(f"torch.compile refuses the dynamo settings: {first_line(error)}") from error


def _compile_in_place(block: nn.Module, options: dict[str, Any]) -> None:
    """Accelerate's `compile_regions` makes copies, which `model.eval()` would not reach."""
    if type(block).forward.__module__.startswith("torch."):
        # Tracing never starts in torch's own code, so `block.compile` would leave such a layer as it is.
        block._compiled_call_impl = torch.compile(lambda *args, **kwargs: block._call_impl(*args, **kwargs), **options)
    else:
        block.compile(**options)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if is_repeated_blocks(module) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _repeated_blocks(child)
