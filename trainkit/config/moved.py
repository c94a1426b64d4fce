"""Finds a run's recipe after its project has been copied or moved. The run records it by its absolute path."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainkit.config import settings


def recipe_of(folder: Path, recorded: str) -> tuple[str, str | None]:
    """The recipe for this run, checkpoint or failure folder, and a remark if the user should know of the choice."""
    if not os.path.isabs(recorded):  # a built-in recipe
        return recorded, None
    original, run = Path(os.path.normpath(recorded)), Path(os.path.abspath(folder))
    if run.parent.name in ("checkpoints", "failures") and (run.parents[1] / "config.yaml").exists():
        run = run.parents[1]
    run_dir = settings.lookup(settings.from_file(folder / "config.yaml"), "run_dir")
    is_gone, remark = not os.path.isfile(original), None
    if run_dir == str(run) and not is_gone:
        return recorded, None
    for copy, earlier_run in _counterparts(original, run):
        if not is_gone and copy.samefile(original):
            break
        # A file of the same name proves nothing. It is a copy if the run once lay beside the original in that way.
        if is_gone or run_dir == str(earlier_run) or os.path.isfile(earlier_run / "config.yaml"):
            return str(copy), f"The run has been copied or moved, so its recipe is {copy}, not {original}."
        if copy.parent != run:
            remark = remark or f"The run's recipe is {original}. To use {copy} instead, pass it as recipe=FILE."
    return recorded, remark


def _counterparts(original: Path, run: Path) -> Iterator[tuple[Path, Path]]:
    """Files that may be the recipe's copy, nearest to the run first, each with where the run would have come from."""
    for project in (run, *run.parents):
        for old_project in reversed(original.parents):
            if os.path.isfile(copy := project / original.relative_to(old_project)):
                yield copy, old_project / run.relative_to(project)
