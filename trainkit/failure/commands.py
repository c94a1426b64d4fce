"""The exact commands to replay a failure and to go on after it."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.analysis.places import short_path
from trainkit.config import Config
from trainkit.failure import bundle, differences, folders, numerics
from trainkit.findings import Finding
from trainkit.storage.session import Session


def replay_command(session: Session, folder: Path) -> str:
    path = short_path(str(folder))
    return _command({"replay": path}) if session.config.recipe else f"trainer.replay({path!r})"


def continue_command(session: Session, incident: bundle.Incident, finding: Finding, folder: Path | None) -> str:
    """Resumes from the failure's own state if that is usable, so that no step is lost, and else from a checkpoint."""
    run, config, ranks = short_path(str(session.run_dir)), session.config, session.ranks.size
    if finding.code == numerics.DIVERGENCE.name:
        began = rise.step if (rise := differences.climb(incident.past)) else 0
        if config.optim.get("lr"):
            slower = {"optim.lr": float(f"{config.optim.lr / 10:.3g}")}
        else:
            slower = {"clip_norm": (config.clip_norm or 10) / 10}
        earlier = [c.step for c in session.claimed_folder.checkpoints.all() if c.step <= began]
        if not earlier:
            return f"no checkpoint is from before the climb; start again with {_arguments(slower)}"
        return resume_command(config, ranks, {"resume": run, "resume_step": max(earlier), **slower})
    usable = folder is not None and incident.failure.activity != "update" and folders.summary(folder)["has_state"]
    overrides: dict[str, Any] = {"resume": short_path(str(folder)) if usable else run}
    if finding.samples and all(isinstance(index, int) for index in finding.samples):
        if not incident.validating:  # skip_samples applies only to the training set
            overrides["skip_samples"] = sorted({*config.skip_samples, *finding.samples})
        elif incident.failure.is_skippable:
            overrides["on_failure"] = "skip"
        else:
            return f"mend it, and then {resume_command(config, ranks, overrides)}"
    return resume_command(config, ranks, overrides)


def resume_command(config: Config, ranks: int, overrides: Mapping[str, Any]) -> str:
    if not config.recipe:
        return f"config={dict(overrides)!r}"
    if ranks == 1:
        return _command(overrides)
    on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    return _command(overrides, f"torchrun --nproc-per-node {ranks}" if on_one_node else "accelerate launch")


def _command(overrides: Mapping[str, Any], launcher: str = "python") -> str:
    return f"{launcher} -m trainkit.run {_arguments(overrides)}"


def _arguments(overrides: Mapping[str, Any]) -> str:
    texts = {k: str(v).replace(" ", "") if isinstance(v, list) else str(v) for k, v in overrides.items()}
    return " ".join(f"{key}={shlex.quote(text)}" for key, text in texts.items())
