"""Views of a run folder: report.html and plots. The drawing code is imported on first use, since that is slow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainkit.data import Batch
from trainkit.findings import logger


@contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a broken report must neither end the run nor hide the run's own error
        logger.warning("report.html could not be written: %s: %s", type(error).__name__, error)


@_never_fatal()
def refresh(run_dir: Path | None) -> None:
    """Writes report.html, unless there is no folder for it."""
    if run_dir is not None:
        from trainkit.report.html import write_report

        write_report(run_dir)


@contextmanager
def refreshed(run_dir: Path | None) -> Iterator[None]:
    """Writes report.html however the body ends, except on a signal: the scheduler's kill may be seconds away."""
    try:
        yield
    except Exception:
        refresh(run_dir)
        raise
    refresh(run_dir)


@_never_fatal()
def keep_preview(run_dir: Path | None, batches: Sequence[Batch], dataset: Any) -> None:
    """Saves the samples that the report shows: the first that the run sees."""
    if run_dir is not None and not (run_dir / "samples.json").exists():
        from trainkit.report.samples import save_samples

        save_samples(run_dir, batches, dataset)
