"""Accelerate's FSDP options, as our settings. Those of its version 1 get what is closest in FSDP2."""

import os
from collections.abc import Iterator
from typing import Any

from trainkit.findings import SettingsError

FLAGS = {
    "fsdp.wrap": "--fsdp_transformer_layer_cls_to_wrap",
    "fsdp.min_params": "--fsdp_auto_wrap_policy",
    "fsdp.shards": "--parallelism_config_dp_shard_size",
    "fsdp.reshard": "--fsdp_reshard_after_forward",
    "fsdp.checkpointing": "--fsdp_activation_checkpointing",
}

_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")  # it may number them
_USUAL_MIN_PARAMS = "100000000"
_NO_BLOCKS = 10**15


def choices() -> dict[str, Any]:
    """By key. An option that has Accelerate's default asks for nothing."""
    asked: dict[str, Any] = {"parallel": "fsdp"}
    policy, least = _option("AUTO_WRAP_POLICY"), _option("MIN_NUM_PARAMS") or _USUAL_MIN_PARAMS
    if policy == "no_wrap":
        asked["fsdp.min_params"] = _NO_BLOCKS
    elif policy == "size_based_wrap" or (not policy and least != _USUAL_MIN_PARAMS):
        asked["fsdp.min_params"] = int(least)
    elif classes := os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP"):
        asked["fsdp.wrap"] = [name.strip(" '\"") for name in classes.strip("[]").split(",")]

    named = [_option("SHARDING_STRATEGY"), _option("RESHARD_AFTER_FORWARD")]
    strategies = {dict(zip("12345", _STRATEGIES, strict=True)).get(name, name) for name in named}
    if "no_shard" in strategies:
        return {"parallel": "ddp"}
    if strategies & {"false", "shard_grad_op", "hybrid_shard_zero2"}:
        asked["fsdp.reshard"] = False
    if _size("DP_SHARD") > 1:
        asked["fsdp.shards"] = _size("DP_SHARD")
    elif strategies & {"hybrid_shard", "hybrid_shard_zero2"}:  # a replica on each node
        asked["fsdp.shards"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if _option("ACTIVATION_CHECKPOINTING") == "true":
        asked["fsdp.checkpointing"] = True
    return asked


def refuse_unsupported() -> None:
    for name in ("OFFLOAD_PARAMS", "ACTIVATION_CHECKPOINTING_OFFLOAD", "IGNORED_MODULES"):
        if _option(name) not in ("", "false", "none"):
            raise SettingsError(f"--fsdp_{name.lower()} is not supported; launch without it")
    asked, launched = _size("DP_SHARD") * _size("DP_REPLICATE"), int(os.environ.get("WORLD_SIZE", 1))
    if asked not in (1, launched):
        raise SettingsError(f"dp_shard_size and dp_replicate_size ask for {asked} ranks, but {launched} were launched")


def without_effect() -> Iterator[str]:
    """The options that FSDP2 has no counterpart for, if they ask for something else than it does."""
    usual = {"FORWARD_PREFETCH": "false", "BACKWARD_PREFETCH": "backward_pre", "USE_ORIG_PARAMS": "true"}
    return (f"--fsdp_{name.lower()}" for name, value in usual.items() if _option(name) not in ("", value))


def _option(name: str) -> str:
    return os.environ.get(f"FSDP_{name}", "").lower()


def _size(axis: str) -> int:
    return int(os.environ.get(f"PARALLELISM_CONFIG_{axis}_SIZE", 1))
