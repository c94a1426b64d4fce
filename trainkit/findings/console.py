"""All that trainkit prints goes through the `trainkit` logger; this shows it when nothing else does."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from trainkit.findings.terminal import printable

logger = logging.getLogger("trainkit")


class Handler(logging.Handler):
    console: Console | None = None  # while a progress bar is showing, lines must be printed through it

    def emit(self, record: logging.LogRecord) -> None:
        text = getattr(record, "styled", None) or Text(printable(record.getMessage()))
        stream = sys.stderr if record.levelno >= logging.ERROR else sys.stdout
        console = self.console if stream is not sys.stderr else None
        try:
            (console or Console(file=stream)).print(text, soft_wrap=True)
        except SystemExit:  # rich's answer to a closed pipe, as after `| head`, which must not end a run
            pass
        except (OSError, UnicodeError):
            self.handleError(record)


def show(text: Text, level: int = logging.INFO) -> None:
    logger.log(level, "%s", text.plain, extra={"styled": text})


@contextmanager
def best_effort(problem: str) -> Iterator[None]:
    """Around work of ours that a run can do without. An exception ends that work, and shows only with `verbose=2`."""
    try:
        yield
    except Exception:
        logger.debug(problem, exc_info=True)


@contextmanager
def verbosity(verbose: int, is_main: bool = True) -> Iterator[None]:
    """Sets the logger's level. Other ranks than the first show only their own warnings and errors."""
    handler, level = Handler(), logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel((logging.WARNING, logging.INFO, logging.DEBUG)[min(verbose, 2) if is_main else 0])
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
