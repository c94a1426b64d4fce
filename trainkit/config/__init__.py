"""Every setting, with its default and its meaning. `settings.py` fills them from users' input."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal


def _setting(default: Any, meaning: str, **limits: float) -> Any:
    """`limits` are `least`, `above` and `below`."""
    metadata = {"meaning": meaning, **limits}
    if isinstance(default, list):
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section(dict[str, Any]):
    """A recipe's own settings, readable as `cfg.optim.lr` or `cfg.optim["lr"]`."""

    def __init__(self, values: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None) -> None:
        super().__init__({k: Section(v) if isinstance(v, Mapping) else v for k, v in dict(values or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no setting {name!r}: give it a default in the recipe's YAML file")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


@dataclass
class CheckpointConfig:
    every: int | None = _setting(None, "steps between checkpoints; null saves by the clock", least=1)
    minutes: float = _setting(5.0, "minutes between checkpoints when `every` is null", above=0)
    keep: int | None = _setting(3, "how many of the newest to keep; null keeps all", least=1)
    trainable_only: bool = _setting(False, "leave out frozen weights, and verify them on resume")
    background: bool | None = _setting(None, "write from a copy while training goes on; null does from 32 MB")


@dataclass
class BestConfig:
    metric: str | None = _setting(None, "keep best.safetensors by this metric, such as val/loss")
    mode: Literal["min", "max"] | None = _setting(None, "min or max; null goes by the metric")
    patience: int | None = _setting(None, "stop after this many validations with no gain", least=1)


@dataclass
class ChecksConfig:
    ignore: list[str] = _setting([], "codes of findings to silence")
    strict: bool = _setting(False, "make warnings fatal")
    budget: float = _setting(60.0, "seconds after which preflight cuts its experiments short", above=0)
    on_resume: bool = _setting(False, "repeat preflight on resume; `resume=RUN debug=true` sets it")


@dataclass
class DynamoConfig:
    backend: str = _setting("inductor", "the back end of torch.compile")
    mode: str = _setting("default", "its mode, such as reduce-overhead or max-autotune")
    fullgraph: bool = _setting(False, "make a graph break an error")
    dynamic: bool | None = _setting(None, "compile for changing shapes; null does once they have changed")
    regional: bool = _setting(False, "compile only the repeated blocks, which takes less time")


@dataclass
class FsdpConfig:
    wrap: list[str] = _setting([], "classes of the blocks that are gathered one at a time; [] chooses them")
    min_params: int | None = _setting(None, "choose the blocks by this least size", least=0)
    shards: int | None = _setting(None, "ranks that share one copy of the model; null is all", least=2)
    reshard: bool = _setting(True, "free a block's weights between forward and backward")
    checkpointing: bool = _setting(False, "compute each block's activations again in backward")


@dataclass
class Config:
    """The trainer's settings. A nested mapping with the same keys does as well."""

    recipe: str | None = _setting(None, "a built-in recipe's name, or the path of a Python file")
    run_dir: str | None = _setting(None, "where the run is written; null makes a new folder in runs/")
    seed: int | None = _setting(None, "null is 0 on the command line, torch's initial seed in Python", least=0)
    max_steps: int | None = _setting(None, "stop after this many updates", least=1)
    epochs: int | None = _setting(None, "stop after this many epochs; one if neither limit is set", least=1)
    accumulate: int = _setting(1, "batches per update, on each rank", least=1)
    clip_norm: float | None = _setting(None, "clip the gradient to this norm", above=0)
    precision: Literal["no", "bf16", "fp16"] = _setting("no", "mixed precision: no, bf16 or fp16")
    compile: bool = _setting(False, "train through torch.compile")
    deterministic: bool = _setting(False, "use only deterministic kernels")
    verbose: int = _setting(1, "0 or false: warnings only; 1 or true: progress; 2: detail", least=0)
    debug: Literal[False, True, "only"] = _setting(False, "true: preflight, then train; only: preflight alone")
    validate_every: int | None = _setting(None, "steps between validations; null is every epoch", least=1)
    val_batches: int | None = _setting(None, "validate on at most this many batches", least=1)
    log_every: int = _setting(20, "steps between TensorBoard points; metrics.jsonl has every step", least=1)
    report: bool = _setting(True, "write report.html")
    resume: str | None = _setting(None, "a run or checkpoint folder; auto continues run_dir or starts it")
    resume_step: int | None = _setting(None, "resume from the newest checkpoint at or before it", least=0)
    replay: str | None = _setting(None, "re-run the failed step of this run or failure folder")
    refetch: bool = _setting(False, "replay with samples fetched afresh, to test a data fix")
    on_failure: Literal["stop", "skip", "pdb"] = _setting("stop", "stop, skip or pdb")
    max_skips: int = _setting(10, "on_failure=skip stops past this many skips in 50 steps", least=0)
    skip_samples: list[int] = _setting([], "dataset indices to leave out", least=0)
    detect_anomaly: bool = _setting(False, "run with autograd's anomaly mode")
    stall_after: float | None = _setting(300.0, "seconds in one step before stacks are written", above=0)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    checks: ChecksConfig = field(default_factory=ChecksConfig)
    data: Section = field(default_factory=Section)
    model: Section = field(default_factory=Section)
    optim: Section = field(default_factory=Section)
    explain: str | None = _setting(None, "print the manual's entry for this code of a finding, and exit")
    weighting: Literal["count", "batch"] | None = _setting(None, "count or batch; null is count for a new run")
    best: BestConfig = field(default_factory=BestConfig)
    ema: float | None = _setting(None, "the decay of an average of the weights", above=0, below=1)
    schedule_every: Literal["step", "epoch"] = _setting("step", "when torch's schedulers step: step or epoch")
    schedule_metric: str | None = _setting(None, "the metric that a plateau schedule follows")
    export: Literal["pretrained"] | None = _setting(None, "pretrained also writes save_pretrained's folder")
    trackers: list[str] = _setting([], "Accelerate's trackers, such as [wandb,mlflow]")
    device: str = _setting("auto", "auto, cpu, cuda, cuda:1, mps, or another device of torch's")
    parallel: Literal["ddp", "fsdp"] = _setting("ddp", "ddp: each rank holds the model; fsdp: each holds a shard")
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    dynamo: DynamoConfig = field(default_factory=DynamoConfig)

    _is_resolved = False  # whether it has been merged with the launcher's choices

    def to_dict(self) -> dict[str, Any]:
        return _plain(self)

    def limits(self) -> tuple[float, float]:
        """The limits on steps and on epochs. One that does not apply is infinite."""
        return self.max_steps or math.inf, self.epochs or (math.inf if self.max_steps else 1)


RECIPE_SECTIONS = ("data", "model", "optim")
# The trainer's own.
SECTIONS = {
    "checkpoint": CheckpointConfig,
    "checks": ChecksConfig,
    "best": BestConfig,
    "dynamo": DynamoConfig,
    "fsdp": FsdpConfig,
}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Pairs of dotted key and value."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
