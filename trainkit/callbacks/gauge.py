"""Draws a run's progress: a bar with the time left on a terminal, and a plain line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from trainkit.findings import Handler, logger, printable

_BAR_SECONDS, _LINE_SECONDS = 0.5, 10.0


class Gauge:
    def __init__(self, first_step: int, total: int | None) -> None:
        self._total, self._first_step = total, first_step
        self._started = self.due = time.monotonic()
        self._bar: Progress | None = None
        if logger.isEnabledFor(logging.INFO) and sys.stdout is not None and sys.stdout.isatty():
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(), auto_refresh=False, transient=True, redirect_stderr=False)
            self._task = self._bar.add_task("", total=total, completed=first_step)
            self._bar.start()
            Handler.console = self._bar.console

    def show(self, row: Mapping[str, Any]) -> None:
        step, now = row["step"], time.monotonic()
        if step == self._first_step + 1:  # the first step pays for start-up, and says little about the rest
            self._started, timing = now, ""
        else:
            rate = (step - self._first_step - 1) / max(now - self._started, 1e-9)
            left = f"  ETA {timedelta(seconds=round(max(self._total - step, 0) / rate))}" if self._total else ""
            timing = f"  {rate:.3g} steps/s{left}"
        prefixes = [name.removesuffix("loss") for name in row if name.endswith("/loss")]  # of the phases
        hidden = {prefix + name for prefix in ("", *prefixes) for name in ("grad_norm", "lr")}
        shown = {name: value for name, value in row.items() if name not in hidden}
        line = f"step {step}{f'/{self._total}' if self._total else ''}  {format_row(shown)}{timing}"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=printable(line), refresh=True)
        else:
            logger.info("%s", line)
        self.due = now + (_BAR_SECONDS if self._bar is not None else _LINE_SECONDS)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = Handler.console = None


def format_row(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in row.items() if name not in ("step", "epoch"))
