"""All that trainkit prints goes through the `trainkit` logger; this shows it when nothing else does."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from trainkit.report.terminal import printable

logger = logging.getLogger("trainkit")

_BAR_SECONDS, _LINE_SECONDS = 0.5, 10.0


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = getattr(record, "styled", None) or Text(printable(record.getMessage()))
        stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
        console = ProgressDisplay.console if stream is not sys.stderr else None
        try:
            (console or Console(file=stream)).print(text, soft_wrap=True)
        except (OSError, UnicodeError, SystemExit):  # a closed pipe must not end a run
            self.handleError(record)


def show(text: Text, level: int = logging.INFO) -> None:
    logger.log(level, "%s", text.plain, extra={"styled": text})


@contextmanager
def verbosity(verbose: int, is_main: bool = True) -> Iterator[None]:
    """Sets the logger's level. Other ranks than the first show only their own warnings and errors."""
    handler, level = _Handler(), logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel((logging.WARNING, logging.INFO, logging.DEBUG)[min(verbose, 2) if is_main else 0])
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def format_metrics(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in row.items() if name not in ("step", "epoch"))


class ProgressDisplay:
    """A bar with the time left on a terminal, and a plain line now and then elsewhere."""

    console: Console | None = None  # while a bar is showing, lines must be printed through it

    def __init__(self, step: int, total: int | None) -> None:
        self._total, self._first_step = total, step
        self._started = self._due = time.monotonic()
        self._bar: Progress | None = None
        if logger.isEnabledFor(logging.INFO) and sys.stdout is not None and sys.stdout.isatty():
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(), auto_refresh=False, transient=True, redirect_stderr=False)
            self._task = self._bar.add_task("", total=total, completed=step)
            self._bar.start()
            ProgressDisplay.console = self._bar.console

    def update(self, row: Mapping[str, Any]) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        step = row["step"]
        if step == self._first_step + 1:  # the first step pays for start-up, and says little about the rest
            self._started, timing = now, ""
        else:
            rate = (step - self._first_step - 1) / max(now - self._started, 1e-9)
            left = f"  ETA {timedelta(seconds=round(max(self._total - step, 0) / rate))}" if self._total else ""
            timing = f"  {rate:.3g} steps/s{left}"
        shown = {name: value for name, value in row.items() if name not in ("grad_norm", "lr")}
        line = f"step {step}{f'/{self._total}' if self._total else ''}  {format_metrics(shown)}{timing}"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=printable(line), refresh=True)
        else:
            logger.info("%s", line)
        self._due = now + (_BAR_SECONDS if self._bar is not None else _LINE_SECONDS)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = ProgressDisplay.console = None
