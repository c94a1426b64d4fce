"""Loads a module in place, a tensor at a time, so that a second copy of its weights is never in memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.findings import SettingsError
from trainkit.parallel.sharding import identity, is_sharded
from trainkit.parallel.values import is_dense
from trainkit.storage import blueprints
from trainkit.storage.buffers import BufferChanges, is_writable, owner

if TYPE_CHECKING:
    from trainkit.storage.decoder import Decoder


def load(
    changes: BufferChanges,
    nodes: dict[str, Any],
    saved_changes: Any,
    decoder: Decoder,
    path: str,
    versions: Any = None,
    kept: Collection[str] = (),
) -> None:
    """Loads the `nodes` of a state_dict into the root of `changes`. The entries in `kept` stay as they are."""
    root = changes.root
    if saved_changes is not None:
        changes.load_state_dict(decoder(saved_changes))
    nodes = {name: node for name, node in nodes.items() if name not in kept}
    reshaped = set(changes.changed())
    for name, node in nodes.items():
        module, key = owner(root, name)
        if module is not None and key in module._buffers and _shape(node, decoder) is not None:
            _make_room(module, key, node, decoder, any_shape=name in reshaped)
    live = root.state_dict()
    state: Any = OrderedDict((name, live[name]) for name in kept if name in live)
    for name, node in nodes.items():
        if (
            isinstance(node, dict)
            and node.get("$") in ("tensor", "sharded")
            and _is_own_memory(root, name, live.get(name))
        ):
            state[name] = decoder.tensors(node["key"], live[name])
        else:
            state[name] = decoder(node, live.get(name), f"{path}.{name}")
    state._metadata = getattr(live, "_metadata", None) if versions is None else versions
    try:
        root.load_state_dict(state)  # copies nothing that is in place already, but runs the module's hooks
    except RuntimeError as error:
        problem = mismatch(nodes | dict.fromkeys(state.keys() - nodes), live, decoder) or error
        raise SettingsError(f"{path} is not the one that was saved: {problem}") from None


def mismatch(
    nodes: Mapping[str, Any], live: Mapping[str, Any], decoder: Decoder, free: Collection[str] = ()
) -> str | None:
    """How a saved state_dict differs from a live one, in any entry but those in `free`."""
    for name in (*live, *nodes):
        if name in free:
            continue
        if name not in nodes or name not in live:
            return f"{name} is {'new' if name in live else 'gone'}"
        old, new = _shape(nodes[name], decoder), live[name]
        if old is None or not isinstance(new, Tensor) or is_lazy(new) or new.is_nested:
            continue
        if old != list(new.shape) and not name.endswith("_extra_state"):
            return f"{name} had shape {old}, and now has {list(new.shape)}"
    return None


def is_plain_module(part: Any) -> bool:
    """Whether its state_dict is torch's, which `load` can read."""
    return getattr(type(part), "state_dict", None) is nn.Module.state_dict


def placeholders(root: nn.Module) -> list[str]:
    """The buffers that are None or empty, and so wait for a value of any shape."""
    return [
        f"{path}.{key}".lstrip(".")
        for path, module in root.named_modules(remove_duplicate=False)
        for key, buffer in module._buffers.items()
        if _is_placeholder(buffer)
    ]


def beside_state_dict(module: nn.Module) -> dict[str, Any]:
    """The rest of what it takes for a module in a callback's state to come back as it was."""
    return {
        "blueprint": blueprints.of(module),
        "changes": BufferChanges(module, as_built=False).state_dict(),
        "evaluating": [name for name, part in module.named_modules() if not part.training],
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
    }


def load_whole(module: nn.Module | None, node: dict[str, Any], decoder: Decoder, path: str) -> nn.Module | None:
    """Loads a module in a callback's state. Returns None if the program has none yet, and it cannot be made."""
    nodes = decoder.entries(node["state"])
    if module is None:
        if (module := blueprints.build(node["blueprint"], decoder)) is None:
            return None
        if was_on_cpu(nodes) and not decoder.was_on_cpu:  # it was kept off the device on purpose
            module.cpu()
    versions = decoder(node["state"].get("versions")) if "$" in node["state"] else None
    load(BufferChanges(module, as_built=False), nodes, node["changes"], decoder, path, versions)
    evaluating, frozen = set(node["evaluating"]), set(node["frozen"])
    for name, part in module.named_modules():
        part.training = name not in evaluating
    for name, parameter in module.named_parameters():
        parameter.requires_grad = name not in frozen
    return module


def was_on_cpu(nodes: Mapping[str, Any]) -> bool:
    """Whether all of a saved state_dict was."""
    return not any(isinstance(node, dict) and "device" in node for node in nodes.values())


def _make_room(module: nn.Module, key: str, node: Any, decoder: Decoder, any_shape: bool) -> None:
    """Replaces a buffer that the saved one cannot be copied into."""
    live = module._buffers[key]
    if live is not None and is_lazy(live):
        return
    fits = live is not None and list(live.shape) == _shape(node, decoder)
    if live is None or (not is_writable(live) if fits else any_shape or _is_placeholder(live)):
        module._buffers[key] = decoder(node).to(decoder.device if live is None else live.device)


def _is_placeholder(buffer: Tensor | None) -> bool:
    return buffer is None or (not is_lazy(buffer) and buffer.numel() == 0)


def _is_own_memory(root: nn.Module, name: str, entry: Any) -> bool:
    """Whether the state_dict's entry is the parameter or buffer itself, and not something that a hook made of it."""
    module, key = owner(root, name)
    held = (
        getattr(module, key, None)
        if module is not None and (key in module._parameters or key in module._buffers)
        else None
    )
    if is_sharded(entry) and is_sharded(held):
        return identity(entry) == identity(held)
    if type(entry) is not Tensor or held is None or not is_writable(held) or not is_dense(entry):
        return False
    return (entry.data_ptr(), entry.shape, entry.stride()) == (held.data_ptr(), held.shape, held.stride())


def _shape(node: Any, decoder: Decoder) -> list[int] | None:
    match node.get("$") if isinstance(node, dict) else None:
        case "tensor":
            return decoder.tensors.shape(node["key"])
        case "sparse" | "compressed" | "quantized" | "sharded":
            return node["shape"]
        case "complex":
            return decoder.tensors.shape(node["parts"]["key"])[:-1]
        case "bits":
            return _shape(node["bits"], decoder)
    return None
