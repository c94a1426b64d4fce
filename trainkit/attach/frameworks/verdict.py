"""Shows and stores a report of preflight's, for a run that is not ours."""

import logging
from dataclasses import asdict
from pathlib import Path

from trainkit.engine import Step
from trainkit.findings import Journal, Report, console, terminal, to_json
from trainkit.report import keep_debug_preview


def show(report: Report) -> None:
    alarming = any(finding.severity != "info" for finding in report.findings)
    console.show(terminal.render_report(report), logging.WARNING if alarming else logging.INFO)


def write(report: Report, folder: Path | None, journal: Journal, step: Step | None = None) -> None:
    """With a `step`, it also keeps the samples that report.html shows."""
    for finding in report.findings:
        journal.record(finding, show=False)
    if folder is not None:
        (folder / "preflight.json").write_text(to_json(asdict(report)))
        if step is not None:
            keep_debug_preview(folder, step)
