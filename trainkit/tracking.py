"""Writes metrics.jsonl and TensorBoard's events, each step once."""

from __future__ import annotations

import json
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.history import Row
from trainkit.run_folder import METRICS

RECENT_ROWS = 2000  # how far back the explanation of a failure looks
_FLUSH_SECONDS, _FLUSH_ROWS = 1.0, 250
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Tracker:
    """The log of a run that has made `step` updates. What an earlier attempt logged past that is cut."""

    def __init__(self, run_dir: Path, step: int, log_every: int) -> None:
        self.recent: deque[Row] = deque(maxlen=RECENT_ROWS)
        self._log_every, self._flushed = log_every, time.monotonic()
        self._file = (run_dir / METRICS).open("ab")
        self._last_length = 0
        # Encoding in bulk takes a third of the time, since a training step leaves the processor's caches cold.
        self._rows: list[Row] = []
        self._points: list[tuple[dict[str, float], int, float]] = []
        self._cut_after(run_dir / METRICS, step)
        self._board = _TensorBoard(run_dir / "tensorboard", step)

    def log(self, row: Row) -> None:
        self._rows.append(row.copy())
        if (step := row["step"]) % self._log_every == 0 or step == 1:
            self.scalars({name: value for name, value in row.items() if name != "step"}, step)
        if len(self._rows) >= _FLUSH_ROWS or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def amend(self, metrics: Row, step: int) -> None:
        """Adds to the row of `step`, which is the last."""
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
            self._board.write(*point)
        self._file.flush()
        self._board.file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file, self._board.file:
            self.flush()

    def _append(self, row: Row) -> None:
        try:
            line = _encode(row)
        except ValueError:  # JSON has no NaN, which a user's own metric may be
            line = _encode({name: value if math.isfinite(value or 0) else None for name, value in row.items()})
        self._last_length = self._file.write(f"{line}\n".encode())
        self.recent.append(row)

    def _cut_after(self, path: Path, step: int) -> None:
        end = 0
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    break
                if row["step"] > step or not line.endswith(b"\n"):
                    break
                self.recent.append(row)
                self._last_length = len(line)
                end += len(line)
        self._file.truncate(end)


class _TensorBoard:
    """SummaryWriter writes an event per number from a thread; this writes one per step, in place."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.file = (folder / f"events.out.tfevents.{time.time():.6f}.trainkit").open("wb")
        self._writer, self._event = RecordWriter(self.file), event_pb2.Event
        self._add(self._event(file_version="brain.Event:2"))
        # A start hides what was logged from its step on. Readers ignore a run's first, so all have one.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(self._event(step=step + 1 if step else 0, session_log=start))

    def write(self, values: Mapping[str, float], step: int, when: float) -> None:
        if values:
            event = self._event(step=step, wall_time=when)
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._add(event)

    def _add(self, event: Any) -> None:
        event.wall_time = event.wall_time or time.time()
        self._writer.write(event.SerializeToString())
