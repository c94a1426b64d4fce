"""Where `run.log`, `run.log_image` and `run.log_text` lead: to TensorBoard, and to the trackers if there are any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

    from trainkit.storage.metrics import MetricsLog


class Outlet(Protocol):
    def scalars(self, values: Mapping[str, Any], step: int) -> None: ...
    def image(self, name: str, picture: Image, step: int) -> None: ...
    def text(self, name: str, text: str, step: int) -> None: ...


class Board:
    """The run's own TensorBoard events. It still writes in `on_failure`, when the log has been closed."""

    def __init__(self, log: MetricsLog) -> None:
        self._log, self._events = log, log.board

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        if self._events.file.closed:
            self._events.write({name: float(value) for name, value in values.items()}, step)
        else:
            self._log.scalars(values, step)

    def image(self, name: str, picture: Image, step: int) -> None:
        self._events.write_image(name, picture, step)

    def text(self, name: str, text: str, step: int) -> None:
        self._events.write_text(name, text, step)


def log_scalars(outlets: Sequence[Outlet], values: Mapping[str, Any], step: int) -> None:
    for outlet in outlets:
        outlet.scalars(values, step)
