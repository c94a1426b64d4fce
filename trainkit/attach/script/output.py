"""What a check prints, and what it keeps in `run_dir`."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.text import Text

from trainkit.analysis.places import short_path
from trainkit.attach.frameworks import verdict
from trainkit.attach.script.overlay import Overlay, outermost
from trainkit.config import Config
from trainkit.engine import Step
from trainkit.findings import Handler, Journal, Report, console, logger, printable, terminal
from trainkit.report import SAMPLES, refresh
from trainkit.report.preview import preview
from trainkit.storage import store
from trainkit.storage.run_folder import FINDINGS, OUTPUT_FILES, RunFolder

_MOST_FILES = 10


class Output:
    def __init__(self, config: Config) -> None:
        """Claims the folder now: before the script can change the working directory, or take its time."""
        self._config = config
        self._samples: str | None = None
        self._folder = RunFolder(Path(config.run_dir), config) if config.run_dir is not None else None
        if self._folder is not None:
            self._folder.lock(new=True)
            self._folder.refuse_if_used()
            for name in (*OUTPUT_FILES, "report.html"):  # an earlier check's must not pass for this one's
                (self._folder.path / name).unlink(missing_ok=True)
            self._folder.write_settings(config)

    @contextmanager
    def printing(self) -> Iterator[None]:
        """Whatever the script has made of logging, the verdict goes to the terminal."""
        logging.disable(logging.NOTSET)
        logger.handlers, logger.propagate, logger.disabled = [Handler()], False, False
        with console.verbosity(self._config.verbose):
            yield

    def keep_samples(self, step: Step) -> None:
        if self._folder is not None and self._config.report:
            with suppress(Exception):  # the report can do without
                self._samples = json.dumps(preview(step)[1])

    def finish(self, report: Report, unreached: Mapping[str, str], overlay: Overlay) -> None:
        files = _files(overlay)
        report.stages[0].details["files"] = files
        console.show(Text())
        is_quiet = all(f.severity == "info" for f in report.findings) and report.stages[0].status == "passed"
        console.show(terminal.render_report(report), logging.INFO if is_quiet else logging.WARNING)
        _show_table("Not reached", unreached)
        _show_table("Files", {label: _few(paths) for label, paths in files.items()})
        path = self._folder.path if self._folder is not None else None
        journal = Journal(path / FINDINGS if path else None, self._config.checks)
        journal.mention_unknown_codes()
        verdict.write(report, path, journal)
        if path is not None:
            (path / FINDINGS).touch()
            if self._samples is not None:
                store.write_text(path / SAMPLES, self._samples)
            refresh(path if self._config.report else None)
            logger.info("\nThe findings are in %s", short_path(str(path)))


def _files(overlay: Overlay) -> dict[str, list[str]]:
    kinds: dict[str, Any] = {"diverted": overlay.diverted, "not removed": overlay.spared, "created": overlay.created}
    return {label: list(map(short_path, outermost(paths))) for label, paths in kinds.items() if paths}


def _few(paths: list[str]) -> str:
    more = f", and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else ""
    return ", ".join(paths[:_MOST_FILES]) + more


def _show_table(title: str, rows: Mapping[str, str]) -> None:
    width = max(map(len, rows), default=0) + 2
    lines = (Text.assemble((f"\n  {label:<{width}}", "dim"), printable(text)) for label, text in rows.items())
    if rows:
        console.show(Text.assemble(f"\n{title}", *lines))
