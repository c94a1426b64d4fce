"""A step that is dropped before its update, so that the weights are still good."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainkit.data import Batch
from trainkit.engine.totals import Totals
from trainkit.findings import first_line

if TYPE_CHECKING:
    from trainkit.engine.step import Step


class BadStep(Exception):
    """Every rank raises it in the same step. `ranks` are those whose own batch or loss was bad."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class NonFiniteError(BadStep, FloatingPointError):
    """A loss, a gradient or a weight is NaN or infinite."""


class LoadError(BadStep):
    """A batch could not be loaded. The step's `batch` has the loader's error."""


def rejection(step: Step, batches: Sequence[Batch], shares: Sequence[Totals], norm: float) -> BadStep:
    """This rank's error in an unsound step. It also leaves `step` saying where that went wrong."""
    losses = [share.means().get("loss", 0.0) for share in shares]
    guilty = [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]
    if unloaded := next((batch for batch in batches if batch.error is not None), None):
        step.batch, step.activity = unloaded, "load"
        return LoadError(first_line(unloaded.error), guilty)
    loss = losses[step.strategy.ranks.rank]
    if not math.isfinite(loss):
        step.activity = "forward"
        return NonFiniteError(f"the loss is {loss}", guilty)
    return NonFiniteError(f"the loss is {loss:.4g}, but the gradient's norm is {norm}", guilty)
