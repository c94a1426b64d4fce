"""Prepares a loader's worker process."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info


@dataclass
class WorkerInit:
    users_init: Callable[[int], None] | None
    dataset: Any = None
    stacks_file: Path | None = None

    def __call__(self, worker: int) -> None:
        if self.dataset is not None:  # the user's code expects its own dataset there, not our wrapper
            object.__setattr__(get_worker_info(), "dataset", self.dataset)
        _leave_stopping_to_parent()
        if self.stacks_file is not None:  # for the watchdog, which asks for them when a step stalls
            with suppress(OSError):
                faulthandler.register(signal.SIGURG, os.open(self.stacks_file, os.O_WRONLY | os.O_APPEND))
        if self.users_init is not None:
            self.users_init(worker)


def _leave_stopping_to_parent() -> None:
    """Terminals and schedulers signal the whole job. A worker that died would fail the final step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):  # macOS
        return

    def exit_when_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_when_parent_asks, daemon=True).start()
