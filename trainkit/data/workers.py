"""A loader's worker processes: preparing one, and fetching numbered batches in them."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info

if TYPE_CHECKING:
    from trainkit.data.epochs import Epoch
    from trainkit.data.source import Batch, Source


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
    """Ctrl-C and job schedulers signal every process. Workers must survive, so that the last step can finish."""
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


class _Tickets:
    """The sampler of the workers' loader. It is reused in every epoch, so that persistent workers can be too."""

    pending: Iterator[Batch] = iter(())

    def __iter__(self) -> Iterator[Batch]:
        return self.pending


@dataclass
class _InEpoch:
    """The dataset of the workers' loader."""

    fetcher: Any
    epoch: Epoch

    def __getitem__(self, ticket: Batch) -> Batch:
        self.epoch.follow()
        return self.fetcher[ticket]


class WorkerPool:
    def __init__(self, source: Source, fetcher: Any, pin_memory: bool) -> None:
        loader = source.loader
        self._tickets, self._seeds = _Tickets(), torch.Generator()
        self._loader: DataLoader[Batch] = DataLoader(
            _InEpoch(fetcher, source.epoch),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_unchanged,
            generator=self._seeds,
            worker_init_fn=source.worker_init,
            num_workers=loader.num_workers,
            pin_memory=pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def load(self, tickets: Iterable[Batch], seed: int) -> Iterator[Batch]:
        self._tickets.pending = iter(tickets)
        self._seeds.manual_seed(seed)
        return map(_unwrap_error, self._loader)


def _unchanged(batch: Any) -> Any:
    return batch  # not a lambda, since spawned workers must pickle it


def _unwrap_error(batch: Batch) -> Batch:
    if isinstance(batch.error, ExceptionWrapper):
        try:
            batch.error.reraise()
        except Exception as error:
            return batch._replace(error=error)
    return batch
