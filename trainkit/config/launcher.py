"""What `accelerate launch` asks for. It tells its ranks through environment variables."""

import os
from typing import Any, NamedTuple

from trainkit.config import launcher_fsdp
from trainkit.config.values import RawText
from trainkit.findings import SettingsError


class Option(NamedTuple):
    flag: str
    variable: str
    default: str  # which the launcher passes on too, and which asks for nothing


OPTIONS = {  # by the setting that each gives
    "precision": Option("--mixed_precision", "ACCELERATE_MIXED_PRECISION", "no"),
    "accumulate": Option("--gradient_accumulation_steps", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"),
    "dynamo.backend": Option("--dynamo_backend", "ACCELERATE_DYNAMO_BACKEND", "no"),
    "dynamo.mode": Option("--dynamo_mode", "ACCELERATE_DYNAMO_MODE", "default"),
    "dynamo.fullgraph": Option("--dynamo_use_fullgraph", "ACCELERATE_DYNAMO_USE_FULLGRAPH", "false"),
    "dynamo.dynamic": Option("--dynamo_use_dynamic", "ACCELERATE_DYNAMO_USE_DYNAMIC", "none"),
    "dynamo.regional": Option(
        "--dynamo_use_regional_compilation", "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "false"
    ),
}
FLAGS = {key: option.flag for key, option in OPTIONS.items()}
FLAGS |= {"compile": "--dynamo_backend", "device": "--cpu", "parallel": "--use_fsdp"} | launcher_fsdp.FLAGS

# A resumed run's own values, and a Config's defaults, win over these. The launcher's other choices win over those.
YIELDING = ("precision", "accumulate")

_REFUSED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
_REFUSED_AXES = {"TP": "tensor parallelism", "CP": "context parallelism", "SP": "sequence parallelism"}
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "y", "on", "t")


def is_accelerate() -> bool:
    """Whether `accelerate launch` started this process. It always names a back end, if only `NO`."""
    return OPTIONS["dynamo.backend"].variable in os.environ


def choices() -> dict[str, Any]:
    """The settings that the launcher asks for, by key."""
    asked: dict[str, Any] = {}
    for key, option in OPTIONS.items():
        if (value := os.environ.get(option.variable, "").lower()) not in ("", option.default):
            asked[key] = RawText(value)
    if "dynamo.backend" in asked:
        asked["compile"] = True
    if is_on("ACCELERATE_USE_CPU"):
        asked["device"] = "cpu"
    return asked | (launcher_fsdp.choices() if uses_fsdp() else {})


def uses_fsdp() -> bool:
    return is_on("ACCELERATE_USE_FSDP") or _is_split("DP_SHARD")


def refuse_unsupported() -> None:
    refused = [name for variable, name in _REFUSED.items() if is_on(variable)]
    refused += [name for axis, name in _REFUSED_AXES.items() if _is_split(axis)]
    if refused:
        raise SettingsError(f"{refused[0]} is not supported; launch with DDP or FSDP instead")
    if uses_fsdp():
        launcher_fsdp.refuse_unsupported()
    if "WORLD_SIZE" in os.environ:
        return
    if _is_several("SLURM_STEP_NUM_TASKS"):
        raise SettingsError(
            "srun started several tasks that know nothing of each other; start torchrun from srun, "
            "or set WORLD_SIZE=1 if they are separate runs"
        )
    if is_accelerate() and any(map(_is_several, _MPI_SIZES)) and not is_on("ACCELERATE_USE_CPU"):
        raise SettingsError("--mpirun_hostfile needs --cpu, without which the processes know nothing of each other")


def _is_split(axis: str) -> bool:
    """Whether the launcher's parallelism config has several ranks along this axis."""
    return is_on("ACCELERATE_USE_PARALLELISM_CONFIG") and _is_several(f"PARALLELISM_CONFIG_{axis}_SIZE")


def _is_several(variable: str) -> bool:
    size = os.environ.get(variable, "1")
    return size.isdecimal() and int(size) > 1
