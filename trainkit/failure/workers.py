"""Delays torch's error for a dead loader worker. It comes from a signal handler, so it could interrupt a save."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from trainkit.data import Source


@contextmanager
def defer_worker_errors(sources: Sequence[Source]) -> Iterator[list[RuntimeError]]:
    """Collects the errors instead of raising them. A loader that waits for the worker still notices by itself."""
    deaths: list[RuntimeError] = []
    has_workers = any(getattr(source.loader, "num_workers", 0) for source in sources)
    if not has_workers or threading.current_thread() is not threading.main_thread():
        yield deaths
        return
    _set_SIGCHLD_handler()  # install torch's handler now, or starting the first worker would replace ours
    torch_handler: Any = signal.getsignal(signal.SIGCHLD)

    def handle(*arguments: Any) -> None:
        try:
            if callable(torch_handler):
                torch_handler(*arguments)
        except RuntimeError as error:
            deaths.append(error)

    signal.signal(signal.SIGCHLD, handle)
    try:
        yield deaths
    finally:
        signal.signal(signal.SIGCHLD, torch_handler)
