"""The built-in callback that writes metrics.jsonl and TensorBoard's events, each step once."""

from __future__ import annotations

import json
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.storage import mounts, run_folder
from trainkit.storage.history import Row, cut_after
from trainkit.storage.tensorboard import EventFile

if TYPE_CHECKING:
    from trainkit.callbacks import Run

RECENT_ROWS = 2000  # how far back the explanation of a failure looks
_FLUSH_SECONDS, _FLUSH_ROWS = 1.0, 250
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class MetricsLog:
    """The log of a run that has made `step` updates. Rows that an earlier attempt logged after that are removed."""

    def __init__(self, run_dir: Path, step: int, log_every: int) -> None:
        self.recent: deque[Row] = deque(maxlen=RECENT_ROWS)
        self._log_every, self._flushed = log_every, time.monotonic()
        self._file = (run_dir / run_folder.METRICS).open("ab")
        # Encoding in bulk takes a third of the time, since a training step leaves the processor's caches cold.
        self._rows: list[Row] = []
        self._points: list[tuple[dict[str, float], int, float]] = []
        self._last_length = cut_after(run_dir / run_folder.METRICS, step, self.recent.append)
        self.board = EventFile(run_dir / "tensorboard", step)

    def on_step(self, run: Run, row: Row) -> None:
        self._rows.append(row.copy())
        if (step := row["step"]) % self._log_every == 0 or step == 1:
            self.scalars({name: value for name, value in row.items() if name != "step"}, step)
        if len(self._rows) >= _FLUSH_ROWS or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def on_validation(self, run: Run, metrics: Row) -> None:
        """Rewrites the log's last row, which is this step's, with the validation metrics added."""
        step = run.step
        row: Row = {"step": step}
        self.flush()
        if self.recent and self.recent[-1]["step"] == step:
            row = self.recent.pop()
            self._file.truncate(os.fstat(self._file.fileno()).st_size - self._last_length)
        self._append(row | metrics)
        self.scalars({name: value for name, value in metrics.items() if name not in row}, step)
        self.flush()

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        """To TensorBoard only."""
        self._points.append(({tag: float(value) for tag, value in values.items()}, step, time.time()))

    def flush(self, sync: bool = False) -> None:
        rows, points, self._rows, self._points, self._flushed = self._rows, self._points, [], [], time.monotonic()
        for row in rows:
            self._append(row)
        for point in points:
            self.board.write(*point)
        self._file.flush()
        self.board.file.flush()
        if sync:
            mounts.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file, self.board.file:
            self.flush()

    def _append(self, row: Row) -> None:
        try:
            line = _encode(row)
        except ValueError:  # JSON has no NaN, which a user's own metric may be
            line = _encode({name: value if math.isfinite(value or 0) else None for name, value in row.items()})
        self._last_length = self._file.write(f"{line}\n".encode())
        self.recent.append(row)
