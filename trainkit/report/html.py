"""Builds report.html from a run folder."""

from __future__ import annotations

from pathlib import Path

from trainkit import settings
from trainkit.findings import SettingsError
from trainkit.state import store


def write_report(run_dir: str | Path) -> Path:
    """Writes `report.html` in `run_dir`, from that folder alone, and returns its path."""
    run_dir = Path(run_dir)
    if not settings.holds_settings(run_dir):
        raise SettingsError(f"{run_dir} is not a run folder")
    with store.replacing(run_dir / "report.html") as staging:
        staging.write_text("<!doctype html><title>trainkit</title>")
    return run_dir / "report.html"
