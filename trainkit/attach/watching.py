"""`watch`: the Babysitter and the stop before a non-finite update, in a loop that trainkit does not own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainkit.attach.observer import Observer
from trainkit.attach.records import Records
from trainkit.attach.sitting import Sitting
from trainkit.attach.steps import inner_optimizer
from trainkit.config import Config
from trainkit.engine import unwrap
from trainkit.findings import Finding, SettingsError, render_finding


def watch(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None, run_dir: str | Path | None = None
) -> Watch:
    """Watches the training in a `with` block, and raises TrainingFailure before a non-finite update.

    With no `optimizer`, it follows each one that updates the model's parameters, whenever that is built.
    With a `run_dir`, it writes findings.jsonl, metrics.jsonl, TensorBoard's events and report.html there.
    """
    return Watch(model, optimizer, run_dir)


class Watch:
    """`findings` has what was found so far, and `ok` is whether none of it is a warning or an error."""

    def __init__(self, model: nn.Module, optimizer: Any, run_dir: str | Path | None) -> None:
        self._model, _ = unwrap(model)
        given = optimizer if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        self._optimizers = list(dict.fromkeys(map(inner_optimizer, given)))
        config = Config(run_dir=None if run_dir is None else str(run_dir))
        self._records = Records(self._model, config, self._variables)
        self._run = self._records.run
        self._exits: ExitStack | None = None

    @property
    def findings(self) -> list[Finding]:
        return list(self._records.journal.findings)

    @property
    def ok(self) -> bool:
        return all(finding.severity == "info" for finding in self.findings)

    def __repr__(self) -> str:
        heading = f"Watched {self._run.step} steps{'' if self.findings else ', and found nothing'}."
        return "\n\n".join([heading, *(render_finding(finding).plain for finding in self.findings)])

    def __enter__(self) -> Watch:
        if self._exits is not None:
            raise SettingsError("a watch is used once; call watch() again")
        records = self._records
        with ExitStack() as exits:
            exits.enter_context(records.opened())
            exits.enter_context(records.training())
            sitting = exits.enter_context(Sitting(records, len(self._optimizers)))
            self._observer = Observer(self._model, self._optimizers, report=sitting.report, listener=sitting)
            exits.enter_context(self._observer)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        assert self._exits is not None
        if exception[0] is None:
            self._observer.finish()
        self._exits.__exit__(*exception)

    def _variables(self) -> dict[str, Any]:
        return {"model": self._model} | self._observer.stack.variables()
