"""A failure's folder: a checkpoint of the state before the step, with the step's batches."""

import platform
import time
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainkit import __version__
from trainkit.config import settings
from trainkit.data import Batch, IndexedSource, Source, StreamSource, derive, leaves, tensors
from trainkit.failure import devices, folders
from trainkit.failure.attempt import Failure
from trainkit.failure.differences import RecentSteps
from trainkit.findings import Finding, SettingsError, to_json
from trainkit.storage import store
from trainkit.storage.codec import Unsaved
from trainkit.storage.session import Session


class Incident(NamedTuple):
    step: int
    failure: Failure
    batches: Sequence[Batch]  # this rank's share of the step; none if the loader itself failed
    validating: bool
    past: RecentSteps
    skipped: bool = False
    state: dict[str, Any] | None = None  # of a sharded model, whose ranks have saved their rows already
    can_rerun: bool = True  # false if the ranks that hold the rest of the model are gone


def write(session: Session, incident: Incident) -> Path:
    """Needs no other rank. If the state cannot be read, as after a CUDA assert, everything else is still saved."""
    seed, failure, loader = session.step.seed, incident.failure, session.program.train.loader
    split, is_lost = "val" if incident.validating else "train", devices.is_lost(session.ranks.device)
    batches = [
        {
            "epoch": batch.epoch,
            "number": batch.number,
            "indices": batch.indices,
            "seeds": {use: derive(seed, f"{split}/{use}", batch.epoch, batch.number)[:3] for use in ("fetch", "model")},
        }
        for batch in incident.batches
    ]
    trace = "".join(traceback.format_exception(failure.error))
    summary = {  # failure.json, for people to read
        "step": incident.step,
        "rank": session.ranks.rank,
        "ranks": session.ranks.size,
        "phase": failure.activity,
        "validating": incident.validating,
        "skipped": incident.skipped,
        "device_lost": is_lost,
        "time": time.time(),
        "error": failure.headline,
        "traceback": trace,
        "batches": batches,
        "recent_metrics": list(incident.past.rows)[-20:],
        "versions": _versions(session.ranks.device),
    }
    record = {  # stored with the state, for replay
        "prefetched": getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0),
        "position": list(session.state.progress.position),
        "val": next((prefix for prefix, source in session.program.vals.items() if source is session.step.val), ""),
        "batches": [entry | _contents(batch, is_lost) for entry, batch in zip(batches, incident.batches, strict=True)],
        "past": [list(incident.past.rows), list(incident.past.specs), incident.past.lr],
    }
    path = folders.new_path(session.run_dir, incident.step)
    texts = {"config.yaml": settings.to_yaml(session.config), "traceback.txt": trace}

    def save(state: dict[str, Any]) -> None:
        differing = sorted(session.state.differing)
        resumable = bool(state) and state["optimizer_is_whole"] and "optimizer" not in differing
        notes = {folders.SUMMARY: to_json(summary | {"has_state": resumable}, indent=1)}
        store.write(path, state | {"failure": record, "of_one_rank": differing}, texts, notes)

    try:
        if incident.state is not None:
            save(incident.state)
        else:
            save({} if is_lost or session.state.newly_non_finite_weights() else session.state_dict())
    except Exception:  # also from a user's state_dict, which may be the very failure
        save({})
    return path


def _contents(batch: Batch, device_is_lost: bool) -> dict[str, Any]:
    if device_is_lost and not all(field.is_cpu for field in tensors(batch.data).values()):
        return {"data": None, "loaded": False}  # replay fetches it again
    return {"data": batch.data, "loaded": batch.error is None}


def add_finding(path: Path, finding: Finding) -> None:
    summary = folders.summary(path) | {"finding": finding.to_dict()}
    store.write_text(path / folders.SUMMARY, to_json(summary, indent=1))


def saved_batches(record: dict[str, Any], source: Source, refetch: bool) -> list[Batch]:
    """A batch that failed to load, or that held objects of the user's own, has to be fetched again."""
    batches = []
    for entry in record["batches"]:
        batch = Batch(entry["epoch"], entry["number"], entry["indices"], entry["data"])
        complete = entry["loaded"] and not any(isinstance(leaf, Unsaved) for _, leaf in leaves(batch.data))
        if isinstance(source, IndexedSource) and batch.indices is not None:
            kept = [index for index in batch.indices if index not in source.skip] if source.skip else batch.indices
            if not kept:
                continue
            if refetch or not complete or kept != batch.indices:
                batch = source.fetch(kept, batch.epoch, batch.number)
        elif refetch or not complete:
            if not isinstance(source, StreamSource) or batch.indices is not None:
                raise SettingsError("the failed batch cannot be fetched again: today's loader is of another kind")
            batch = source.reread(batch.epoch, batch.number)
        batches.append(batch)
    return batches


def _versions(device: torch.device) -> dict[str, str]:
    found = {"trainkit": __version__, "python": platform.python_version(), "platform": platform.platform()}
    found |= {name: version(name) for name in ("torch", "accelerate", "numpy")}
    return found | {"device": str(device)}
