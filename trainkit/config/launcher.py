"""What `accelerate launch` asks for. It tells its ranks through environment variables."""

import os
from typing import Any

from trainkit.config.values import RawText
from trainkit.findings import SettingsError

_REFUSED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
_REFUSED_SIZES = {"TP": "tensor parallelism", "CP": "context parallelism", "SP": "sequence parallelism"}
_OPTIONS = {"precision": "ACCELERATE_MIXED_PRECISION", "accumulate": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"}

# A resumed run's own values, and a Config's defaults, win over these. The launcher's other choices win over those.
YIELDING = ("precision", "accumulate")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "y", "on", "t")


def choices() -> dict[str, Any]:
    """The settings that the launcher asks for, by key. Its defaults ask for nothing."""
    given = {key: os.environ.get(variable, "no") for key, variable in _OPTIONS.items()}
    asked: dict[str, Any] = {key: RawText(value) for key, value in given.items() if value not in ("no", "1")}
    if is_on("ACCELERATE_USE_CPU"):
        asked["device"] = "cpu"
    if is_on("ACCELERATE_USE_FSDP") or _is_split("DP_SHARD"):
        asked["parallel"] = "fsdp"
    return asked


def refuse_unsupported() -> None:
    refused = [name for variable, name in _REFUSED.items() if is_on(variable)]
    refused += [name for axis, name in _REFUSED_SIZES.items() if _is_split(axis)]
    if refused:
        raise SettingsError(f"{refused[0]} is not supported; launch with DDP or FSDP instead")


def _is_split(axis: str) -> bool:
    """Whether the launcher's parallelism config has several ranks along this axis."""
    size = os.environ.get(f"PARALLELISM_CONFIG_{axis}_SIZE", "1")
    return is_on("ACCELERATE_USE_PARALLELISM_CONFIG") and size.isdecimal() and int(size) > 1
