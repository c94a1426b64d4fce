"""Tries a save in memory as a run starts, so that what no checkpoint can hold is known then and not hours later."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainkit.findings import Code, Finding, Journal, first_line
from trainkit.storage import blueprints, by_rank, classes, structure
from trainkit.storage.codec import Encoder
from trainkit.storage.state import TrainingState

UNSAVED_STATE = Code(
    "unsaved-state",
    severity="warning",
    stage="training",
    means="a part of the program's state cannot be saved, or could not be loaded back. The message gives its path.",
    measured="a save is tried in memory before the first step and after it, and each real save is looked over too. "
    "It finds a `state_dict` that raises or has no `load_state_dict`, a value that only pickle could hold, an "
    "optimizer or module that a new process would not have to load into, and a model whose parameters the run has "
    "added to, renamed or resized, other than by torch's pruning. Functions, classes, loggers and datasets "
    "are passed over. It is `info` for a callback that raises only on ranks other than the first.",
    fix="return tensors, plain values and containers from `state_dict`, and make modules and optimizers in `__init__`.",
    limits="the value may never change, so that the one which the program builds on a resume is right.",
    about_learning=False,
)


class Trial:
    def __init__(self, state: TrainingState, journal: Journal) -> None:
        self._state, self._journal, self._ranks = state, journal, state.step.strategy.ranks
        self._at_start: set[str] | None = None  # the paths of the objects that a resumed program would have too
        self._reported: set[tuple[str, ...]] = set()

    def run(self, started: bool) -> None:
        """Every rank must call it. Until callbacks have `started`, by seeing a whole step, theirs may have no state."""
        sections, errors = self._state.sections()
        self._state.compare_ranks(sections)
        errors = {name: error for name, error in errors.items() if started or not name.startswith("callback")}
        self.look_over(by_rank.merged(self._state.counters(), *sections.values()), errors)

    def look_over(self, state: Mapping[str, Any], errors: Mapping[str, Exception]) -> None:
        """Reports what a checkpoint of `state` lacks, each path once. Every rank must call it."""
        found = [
            *(self._raised(name, error) for name, error in errors.items()),
            *self._one_way(),
            *self._lacking(state),
        ]
        if change := state.get("model_change"):
            problem = f"no longer has the parameters that it was built with: the run {change}. A resume will refuse it."
            found.append(self._finding("model", problem, structure.ADVICE))
        for finding in (finding for findings in self._ranks.gather(found) for finding in findings):
            if tuple(finding.where) not in self._reported and self._ranks.is_main:
                self._reported.add(tuple(finding.where))
                self._journal.report(finding)

    def _lacking(self, state: Mapping[str, Any]) -> list[Finding]:
        encoder, found = Encoder(), []
        for key, value in state.items():
            try:
                json.dumps(encoder(value, key))
            except Exception as error:
                found.append(self._finding(key, f"cannot be saved: {first_line(error)}.", ""))
        if self._at_start is None:
            self._at_start = set(encoder.stateful)
        by_kind: dict[tuple[str, type], list[str]] = {}  # a long list of such values is one finding
        for path, value in encoder.unsaved.items():
            if not classes.holds_no_state(value):
                by_kind.setdefault((path.partition("[")[0], type(value)), []).append(path)
        for (_, kind), paths in by_kind.items():
            problem = f"is of type {kind.__qualname__}, which no checkpoint can hold, so a resume will not restore it."
            found.append(self._finding(paths[0], problem, "Return its state as tensors and plain values instead."))
        shared = self._state.shared()
        for path, value in encoder.stateful.items():
            if path not in self._at_start and not (
                isinstance(value, nn.Module) and blueprints.can_build(value, shared)
            ):
                problem = f"was made during the run, so a resume will have no {type(value).__name__} to load it into."
                found.append(self._finding(path, problem, "Make it in __init__, or save its state_dict() instead."))
        return found

    def _one_way(self) -> list[Finding]:
        return [
            self._finding(name, "has no load_state_dict, so its state is not saved.", "Give it one.")
            for name, callback in self._state.named_callbacks().items()
            if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict")
        ]

    def _raised(self, name: str, error: Exception) -> Finding:
        problem = f"raised {first_line(error)} in its state_dict"
        if self._ranks.is_main or not name.startswith("callback"):
            return self._finding(name, f"{problem}, so a save would fail.", "Make it work from the first step on.")
        problem += f" on rank {self._ranks.rank}, so a resume will give that rank the first one's state."
        return self._finding(name, problem, "", severity="info")

    def _finding(self, path: str, problem: str, advice: str, **fields: Any) -> Finding:
        step = self._state.progress.step
        return UNSAVED_STATE.finding(f"{path} {problem}", [path], step=step, help=advice, **fields)
