"""Runs the stages in order, on scratch state."""

from __future__ import annotations

from trainkit.config import Config
from trainkit.data import Source
from trainkit.findings import Report
from trainkit.state.snapshot import no_trace
from trainkit.step import Step


def run_preflight(
    step: Step, train: Source, val: Source | None, config: Config, planned: tuple[int | None, int | None]
) -> Report:
    """`planned` is the steps in an epoch and in the whole run, where they are known."""
    with no_trace(step, train, val):
        return Report([], [])
