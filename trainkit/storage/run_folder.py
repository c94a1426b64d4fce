"""The run's folder: choosing it, locking it, and never writing over another run."""

import itertools
import re
import shutil
import time
from pathlib import Path
from typing import Any

from trainkit.config import Config, settings
from trainkit.findings import SettingsError
from trainkit.storage import lock, mounts, store
from trainkit.storage.checkpoints import Checkpoints

WEIGHTS, METRICS, FINDINGS = "model.safetensors", "metrics.jsonl", "findings.jsonl"
BEST, AVERAGE, EXPORT = "best.safetensors", "ema.safetensors", "export"
TRACKERS = "trackers.json"  # the ids of the tracked runs
OUTPUT_FILES = (FINDINGS, "preflight.json", "samples.json", "worst.json", "status.json", TRACKERS)
_WEIGHT_FILES = re.compile(r"\.(safetensors|bin)(\.index\.json)?$")


def run_of(folder: Path) -> Path | None:
    """The run that a run, checkpoint or failure folder belongs to. None if it was copied out of it."""
    if not (folder / store.MANIFEST).exists() and not (folder / "state.json").exists():
        return folder
    parent = folder.resolve().parent
    is_inside_run = parent.name in ("checkpoints", "failures") and (parent.parent / "config.yaml").exists()
    return parent.parent if is_inside_run else None


def choose(config: Config, resumed: Path | None) -> Path:
    if config.run_dir is not None:
        return Path(config.run_dir)
    if resumed is not None and (run := run_of(resumed)) is not None:
        return run
    stem = f"{Path(config.recipe or 'run').stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            if not path.exists():  # `runs` itself exists, but is not a folder
                raise
    raise AssertionError


class RunFolder:
    def __init__(self, path: Path, config: Config | None = None) -> None:
        self.path, config = path.absolute(), config or Config()
        asked_for = {BEST: config.best.metric, AVERAGE: config.ema, EXPORT: config.export}
        self.outputs = [name for name, setting in asked_for.items() if setting]  # otherwise those names are the user's
        self._from_python = config.recipe is None
        self.label = str(path)  # for messages: as the user wrote it
        self.checkpoints = Checkpoints(self.path)
        self._lock: Path | None = None

    def refuse_if_used(self) -> None:
        """A folder that holds only a preflight's output is free."""
        if (self.path / "config.yaml").exists() and not settings.holds_settings(self.path):
            raise SettingsError(f"run_dir {self.label} has a config.yaml of its own; choose another run_dir")
        metrics = self.path / METRICS
        trained = self.checkpoints.all() or (metrics.exists() and metrics.stat().st_size)
        if trained or (self.path / WEIGHTS).exists() or any(self.path.glob("failures/step-*")):
            if self._from_python:
                ways = (
                    f"To continue it with resume={self.label}, pass config={{..., 'resume': {self.label!r}}}. To start "
                    "afresh, as when a notebook's cell is run again, choose another run_dir, delete that folder, or "
                    "leave run_dir out, which makes a new folder each time"
                )
                raise SettingsError(f"run_dir {self.label} already holds a run. {ways}")
            raise SettingsError(
                f"run_dir {self.label} already holds a run; continue it with resume={self.label}, "
                "or choose another run_dir"
            )
        for name in (name for name in self.outputs if (self.path / name).exists()):
            raise SettingsError(f"run_dir {self.label} has its own {name}, which the run would replace; choose another")

    def lock(self, new: bool) -> None:
        """The kernel drops this lock when the process dies, and forked workers do not keep it."""
        if new and not (self.path / ".lock").exists():
            self.refuse_if_used()
            foreign = [name for name in (*OUTPUT_FILES, "report.html") if (self.path / name).exists()]
            if foreign and not (self.path / "config.yaml").exists():
                raise SettingsError(f"run_dir {self.label} has a {foreign[0]} of its own; choose another run_dir")
        if self.is_live():
            raise SettingsError(f"run_dir {self.label} is in use by a run that is still going")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path = self.path.resolve() / ".lock"
            acquired = lock.acquire(path)
        except OSError as error:
            raise SettingsError(f"cannot write to run_dir {self.label}: {error.strerror}") from None
        if not acquired:
            raise SettingsError(f"run_dir {self.label} is in use by a run that is still going")
        self._lock = path
        for leftover in (*self.path.glob(f".*{store.PARTIAL}"), *self.path.glob(f"*/.*{store.PARTIAL}")):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def unlock(self) -> None:
        if self._lock is not None:
            lock.release(self._lock)
            self._lock = None

    def is_live(self) -> bool:
        return lock.is_held(self.path.resolve() / ".lock")

    def write_settings(self, config: Config) -> None:
        store.write_text(self.path / "config.yaml", settings.to_yaml(config))

    def write_pretrained(self, model: Any) -> None:
        """The model's own folder, which appears whole or not at all."""
        folder = self.path / EXPORT
        staging = folder.with_name(f".{EXPORT}{store.PARTIAL}")
        try:
            model.save_pretrained(str(staging))
            for path in folder.iterdir() if folder.exists() else ():  # such as a tokenizer that a callback saved
                if not (staging / path.name).exists() and not _WEIGHT_FILES.search(path.name):
                    mounts.copy(path, staging / path.name)
            if folder.exists():
                store.remove(folder)
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def archive_branch(self, branch: int) -> None:
        """Keeps the log and final weights of a branch that the run is about to leave."""
        kept = self.path / "earlier" / f"branch-{branch}"
        kept.mkdir(parents=True, exist_ok=True)
        if (self.path / METRICS).exists() and not (kept / METRICS).exists():
            with store.replacing(kept / METRICS) as staging:
                shutil.copyfile(self.path / METRICS, staging)
        for name in (WEIGHTS, *self.outputs):
            if (self.path / name).exists() and not (kept / name).is_dir():
                (self.path / name).replace(kept / name)

    def copy_log_from(self, run: Path, branch: int) -> None:
        """Replaces this folder's metrics with those of a branch of `run`, in order to resume from that branch."""
        logs = (run / "earlier" / f"branch-{branch}" / METRICS, run / METRICS)
        log = next((path for path in logs if path.exists()), None)
        if log is not None and log.resolve() != (self.path / METRICS).resolve():
            with store.replacing(self.path / METRICS) as staging:
                shutil.copyfile(log, staging)
