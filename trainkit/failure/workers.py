"""torch raises for a dead loader worker from a signal handler, which could cut an update or a save in half."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from trainkit.data import Source


@contextmanager
def deaths_held(sources: Sequence[Source]) -> Iterator[list[RuntimeError]]:
    """Collects those errors instead. A loader that waits for the worker still notices by itself."""
    deaths: list[RuntimeError] = []
    has_workers = any(getattr(source.loader, "num_workers", 0) for source in sources)
    if not has_workers or threading.current_thread() is not threading.main_thread():
        yield deaths
        return
    _set_SIGCHLD_handler()  # now, or the first worker would put it over ours
    theirs: Any = signal.getsignal(signal.SIGCHLD)

    def handle(*arguments: Any) -> None:
        try:
            if callable(theirs):
                theirs(*arguments)
        except RuntimeError as error:
            deaths.append(error)

    signal.signal(signal.SIGCHLD, handle)
    try:
        yield deaths
    finally:
        signal.signal(signal.SIGCHLD, theirs)
