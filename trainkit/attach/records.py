"""Where the findings and metrics of a foreign loop go: to the terminal, and into a run's folder if there is one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from trainkit.callbacks import Run
from trainkit.config import Config
from trainkit.findings import Finding, Journal, console
from trainkit.parallel.ranks import Ranks
from trainkit.report import refresh
from trainkit.storage import status
from trainkit.storage.metrics import MetricsLog
from trainkit.storage.run_folder import FINDINGS, RunFolder


@dataclass
class ForeignRun(Run):
    """A Run whose optimizers turn up as they are stepped."""

    known: WeakKeyDictionary[Optimizer, str] = field(default_factory=WeakKeyDictionary)  # with their phases' names
    updating: bool = False

    @property
    def optimizers(self) -> list[Optimizer]:
        # The Babysitter keeps what it gets at the start, and only iterates it. So it sees later ones too.
        return [self.optimizer] if self.updating else cast(list[Optimizer], self.known)


class Records:
    """Only the first rank writes."""

    def __init__(self, model: nn.Module, config: Config, objects: Callable[[], Mapping[str, Any]]) -> None:
        self.rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self.journal = Journal(None, config.checks, self.rank)
        self._folder = RunFolder(Path(config.run_dir)) if config.run_dir is not None and self.rank == 0 else None
        self._metrics: MetricsLog | None = None
        path = self._folder.path if self._folder else None
        ranks = Ranks(torch.device("cpu"))  # each process watches alone, with no collectives
        optimizer: Any = None  # until the first update
        self.run = ForeignRun(model, optimizer, config, path, self._report, self._log, ranks, objects=objects)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A folder that holds a run is refused, unless this run goes on from a later step than 0."""
        with ExitStack() as exits:
            if (folder := self._folder) is not None:
                exits.callback(folder.unlock)
                folder.lock(new=True)
                if not self.run.step:
                    folder.refuse_if_used()
                self.journal.path = folder.path / FINDINGS
                self.journal.path.touch()
                exits.callback(refresh, folder.path if self.run.config.report else None)
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        with ExitStack() as exits:
            if self._folder is not None:
                exits.enter_context(status.recorded(self._folder.path, self.run.step))
                self._metrics = MetricsLog(self._folder.path, self.run.step, self.run.config.log_every)
                exits.callback(self._write, MetricsLog.close)
            yield

    def on_step(self, row: dict[str, Any]) -> None:
        self._write(MetricsLog.on_step, self.run, row)

    def on_validation(self, metrics: dict[str, Any]) -> None:
        self._write(MetricsLog.on_validation, self.run, metrics)

    def _report(self, finding: Finding) -> None:
        with console.verbosity(self.run.config.verbose, self.rank == 0):
            self.journal.report(finding)

    def _log(self, values: Mapping[str, float], step: int) -> None:
        self._write(MetricsLog.scalars, values, step)

    def _write(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._metrics is not None:
            with suppress(OSError):  # a full disk must not end the user's loop
                method(self._metrics, *arguments)
