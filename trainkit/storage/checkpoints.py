"""A run's checkpoints: their names, their order and their pruning."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.findings import SettingsError
from trainkit.storage import mounts, store

_HELD = "held"  # a file of this name protects a checkpoint from pruning
_NEXT = "~"  # ends the name of a checkpoint that is about to replace the one without it
_NAME = re.compile(rf"step-(\d+)(?:\.(\d+))?{_NEXT}?")  # step-STEP, or step-STEP.BRANCH


class Checkpoint(NamedTuple):
    """Going back to an earlier step starts a new branch, so that it overwrites and prunes nothing later."""

    branch: int
    step: int
    path: Path


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return sorted(Checkpoint(int(match[2] or 0), int(match[1]), path) for match, path in matches if match)

    def newest_whole(
        self, at_or_before: int | None = None, latest_branch: bool = False
    ) -> tuple[Checkpoint | None, list[str]]:
        """The newest undamaged checkpoint, and what is wrong with each newer one."""
        candidates = [c for c in reversed(self.all()) if at_or_before is None or c.step <= at_or_before]
        if at_or_before is not None and not latest_branch:
            candidates.sort(key=lambda checkpoint: -checkpoint.step)
        damaged = []
        for candidate in candidates:
            try:
                store.verify(candidate.path)
            except store.DamagedError as error:
                damaged.append(str(error))
            else:
                return candidate, damaged
        if damaged:
            raise SettingsError(f"there is no whole checkpoint to resume from: {'; '.join(damaged)}")
        return None, []

    def path(self, step: int, branch: int) -> Path:
        return self.folder / (f"step-{step:08d}" + (f".{branch}" if branch else ""))

    def save(self, state: Any, step: int, validation_due: bool, settings: str, branch: int, keep: int | None) -> None:
        """A step is written once, unless its validation has become due or been done since."""
        path = self.path(step, branch)
        successor, texts = path.with_name(path.name + _NEXT), {"config.yaml": settings}
        _promote(successor, path)  # if a kill left one
        if not path.exists():
            store.write(path, state, texts)
        elif _validation_due(path) != validation_due:
            store.write(successor, state, texts)
            _promote(successor, path)
        if keep is not None:
            for old in [checkpoint for checkpoint in self.all() if checkpoint.branch == branch][:-keep]:
                if not (old.path / _HELD).exists():
                    store.remove(old.path)

    def hold(self, checkpoint: Checkpoint) -> None:
        """Keeps it from being pruned, since a warning has named it as the place to go back to."""
        with suppress(OSError):
            (checkpoint.path / _HELD).touch()


def _promote(successor: Path, path: Path) -> None:
    """A folder cannot be replaced atomically. Both names count as checkpoints, so a kill always leaves a whole one."""
    if not successor.exists():
        return
    if (path / _HELD).exists():
        (successor / _HELD).touch()
    if path.exists():
        store.remove(path)
    successor.rename(path)
    mounts.sync(path.parent)


def _validation_due(path: Path) -> bool | None:
    """None if it cannot be read."""
    try:
        return bool(store.read(path).get("validation_due"))
    except (store.DamagedError, OSError):
        return None
