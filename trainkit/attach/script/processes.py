"""Keeps a script's training in this process. In another it would be real, and nothing would guard its files."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch.multiprocessing

ONE_PROCESS = "the script starts ranks of its own, and a check runs in one process. Give it one device"


def forbid_ranks(refuse: Callable[[str], NoReturn]) -> None:
    def start(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs > 1:
            refuse(ONE_PROCESS)
        fn(0, *args)

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and _launches_rank(details[1], details[3]):
            refuse(ONE_PROCESS)

    module: Any = torch.multiprocessing
    module.spawn = module.start_processes = start
    sys.addaudithook(audit)


def end_workers() -> None:
    """Those that this process has started, which would otherwise wait for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a DataLoader raises when its workers end
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join(5)


def _launches_rank(command: Any, environment: Mapping[Any, Any] | None) -> bool:
    words = list(map(str, command)) if isinstance(command, list | tuple) else str(command).split()
    rank = (environment or {}).get("LOCAL_RANK")
    is_launcher = any(os.path.basename(word) in ("torchrun", "torch.distributed.run") for word in words)
    return is_launcher or rank not in (None, os.environ.get("LOCAL_RANK"))
