"""TensorBoard's event file."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class EventFile:
    """Writes one event per step, with no thread. SummaryWriter writes one per number, from a thread."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.file = (folder / f"events.out.tfevents.{time.time():.6f}.trainkit").open("wb")
        self._writer, self._event = RecordWriter(self.file), event_pb2.Event
        self._add(self._event(file_version="brain.Event:2"))
        # A START event hides what earlier attempts logged from its step on. TensorBoard ignores a run's first
        # START, so the first attempt must write one too.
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
