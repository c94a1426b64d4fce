"""Tells a batch's target from the model's inputs by the names of its fields."""

from collections.abc import Sequence
from typing import Any

from trainkit.data import named_parts
from trainkit.findings import SettingsError

TARGET_NAMES = ("y", "label", "labels", "target", "targets")


def split_by_name(batch: Any) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """As `split_target`, for a batch that is no list or tuple."""
    parts = named_parts(batch)
    if parts is None:
        return (batch,), {}, batch  # a bare tensor is its own target, as for an autoencoder
    names = [name for name in parts if name in TARGET_NAMES]
    if len(names) != 1 and len(parts) > 2:
        raise SettingsError(
            f"cannot tell which of the batch's fields {list(parts)} is loss_fn's target: "
            f"call exactly one of them {' or '.join(TARGET_NAMES)}, or pass step_fn"
        )
    target = parts.pop(names[0] if len(names) == 1 else list(parts)[-1])
    if len(parts) > 1:
        return (), parts, target
    return list(parts.values()) or [target], {}, target
