"""The built-in callback that shows how far the run is."""

import time
from collections.abc import Mapping
from typing import Any

from trainkit.callbacks import Run
from trainkit.callbacks.gauge import Gauge, format_row
from trainkit.findings import logger


class ProgressDisplay:
    """Only a step that comes when the gauge is due costs more than a look at the clock."""

    _gauge: Gauge | None = None

    def on_start(self, run: Run) -> None:
        self._gauge = Gauge(run.step, run.total_steps)

    def on_validation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        logger.info("epoch %d  step %d  %s", run.epoch, run.step, format_row(metrics))

    def on_step(self, run: Run, row: Mapping[str, Any]) -> None:
        if self._gauge is not None and time.monotonic() >= self._gauge.due:
            self._gauge.show(row)

    def close(self) -> None:
        if self._gauge is not None:
            self._gauge.close()
