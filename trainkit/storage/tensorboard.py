"""TensorBoard's event file."""

from __future__ import annotations

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image


class EventFile:
    """Writes one event per step, with no thread. SummaryWriter writes one per number, from a thread."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.file = (folder / f"events.out.tfevents.{time.time():.6f}.trainkit").open("wb")
        self._records, self._event = RecordWriter, event_pb2.Event
        self._add(self._event(file_version="brain.Event:2"))
        # A START event hides what earlier attempts logged from its step on. TensorBoard ignores a run's first
        # START, so the first attempt must write one too.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(self._event(step=step + 1 if step else 0, session_log=start))

    def write(self, values: Mapping[str, float], step: int, when: float = 0.0) -> None:
        if values:
            event = self._event(step=step, wall_time=when)
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._add(event)

    def write_image(self, tag: str, picture: Image, step: int) -> None:
        buffer, event = io.BytesIO(), self._event(step=step)
        picture.save(buffer, "png")
        image = event.summary.value.add(tag=tag).image
        image.width, image.height, image.colorspace = picture.width, picture.height, len(picture.getbands())
        image.encoded_image_string = buffer.getvalue()
        self._add(event)

    def write_text(self, tag: str, text: str, step: int) -> None:
        from tensorboard.compat.proto.types_pb2 import DT_STRING

        event = self._event(step=step)
        value = event.summary.value.add(tag=f"{tag}/text_summary")  # SummaryWriter's suffix
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = DT_STRING
        value.tensor.string_val.append(text.encode())
        self._add(event)

    def _add(self, event: Any) -> None:
        event.wall_time = event.wall_time or time.time()
        if self.file.closed:  # `on_failure` comes after the logs are closed
            with open(self.file.name, "ab") as file:
                self._records(file).write(event.SerializeToString())
        else:
            self._records(self.file).write(event.SerializeToString())
