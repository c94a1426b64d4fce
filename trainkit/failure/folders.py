"""What failures and kills leave in a run's folder, and which of them is the newest."""

import itertools
import json
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.findings import SettingsError

SUMMARY, IN_FLIGHT = "failure.json", "in-flight"


def new_path(run_dir: Path, step: int) -> Path:
    """step-N, or step-N.1 and so on if that step has failed before."""
    names = (f"step-{step}.{repeat}" if repeat else f"step-{step}" for repeat in itertools.count())
    return next(path for name in names if not (path := run_dir / "failures" / name).exists())


def in_flight(run_dir: Path) -> list[dict[str, Any]]:
    """The records of the ranks that are running, or that were killed. The earliest step comes first."""
    records = []
    for path in (run_dir / IN_FLIGHT).glob("rank-*.json"):
        with suppress(OSError, ValueError):  # it died before its first step, or in the middle of a record
            records.append(json.loads(path.read_bytes()))
    return sorted(records, key=lambda record: (record["step"], record["rank"]))


def mapped_file(path: Path, size: int) -> mmap.mmap:
    """A new file of blanks, as memory. A file system that cannot map files is no reason not to train."""
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b" " * size)
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return mmap.mmap(-1, size)


def stacks_file(run_dir: Path, rank: int) -> Path:
    """Where a rank's stacks go when it crashes or stalls."""
    return run_dir / IN_FLIGHT / f"rank-{rank}.stacks"


def was_killed(folder: Path) -> bool:
    return bool(in_flight(folder))


def may_kill(failure: Path) -> bool:
    """Whether a replay of this failure could kill its own process, as a segfault or a lack of memory would."""
    return was_killed(failure) or not summary(failure).get("batches")


def newest_failure(folder: Path) -> Path:
    """The newest failure's folder. A killed run leaves none, so then it is the run's own folder."""
    if (folder / "manifest.json").exists() and folder.resolve().parent.name == "checkpoints":
        raise SettingsError(f"replay: {folder} is a checkpoint, not a failure; see resume")
    if (folder / SUMMARY).exists() or was_killed(folder):
        return folder
    failures = [path.parent for parent in (folder / "failures", folder) for path in parent.glob(f"step-*/{SUMMARY}")]
    if not failures:
        raise SettingsError(f"replay: {folder} {'holds no failure' if folder.exists() else 'does not exist'}")
    return max(failures, key=lambda failure: summary(failure)["time"])


def summary(failure: Path) -> dict[str, Any]:
    try:
        found = json.loads((failure / SUMMARY).read_bytes())
        return found | {"time": float(found["time"])}
    except (OSError, ValueError, KeyError, TypeError):
        raise SettingsError(f"{failure} is damaged: {SUMMARY} is unreadable") from None
