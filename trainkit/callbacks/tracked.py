"""One run in any of Accelerate's trackers. wandb and MLflow have subclasses, for what Accelerate leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from accelerate import tracking

from trainkit.config import flatten
from trainkit.findings import Finding, SettingsError, nearest, render_finding

if TYPE_CHECKING:
    from PIL.Image import Image

Ending = Literal["finished", "failed", "interrupted"]

PROJECT = "trainkit"
_NUMBERS_ONLY = ("aim", "clearml", "dvclive", "swanlab")  # their `log` takes no text


def check_names(names: Sequence[str]) -> None:
    """Accelerate itself would drop a tracker that is not installed, in silence."""
    installed = set(map(str, tracking.get_available_trackers()))
    for name in names:
        if (kind := tracking.LOGGER_TYPE_TO_CLASS.get(name)) is None:
            raise SettingsError(f"trackers: there is no {name!r}; {nearest(name, tracking.LOGGER_TYPE_TO_CLASS)}")
        if kind.__module__ == tracking.__name__ and name not in installed:
            raise SettingsError(f"trackers: {name} is not installed; run `pip install {name}`, or set trackers=[]")


def as_text(findings: Sequence[Finding]) -> str:
    return "\n\n".join(render_finding(finding).plain for finding in findings)


class Tracked:
    def __init__(self, name: str, run_dir: Path, step: int) -> None:
        self.name, self._run_dir, self._first_step = name, run_dir, step
        self._kind = tracking.LOGGER_TYPE_TO_CLASS[name]
        self._tracker: Any = None

    def start(self, run_id: str | None) -> str | None:
        """Continues the run with that id. Returns the id for next time, if the tracker can continue a run."""
        folder = [str(self._run_dir / "trackers" / self.name)] if self._kind.requires_logging_directory else []
        tracker = self._kind(PROJECT, *folder)
        tracker.start()
        self._tracker = tracker
        return None

    def settings(self, settings: Mapping[str, Any]) -> None:
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in flatten(settings)}
        self._tracker.store_init_configuration(plain)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._tracker.log(dict(values), step=step)

    def image(self, name: str, picture: Image, step: int) -> None:
        images: Any = [picture]
        if self.name == "tensorboard":
            images = np.asarray(picture).transpose(2, 0, 1)[None]
        elif self.name in ("aim", "clearml"):
            images = picture
        if hasattr(self._tracker, "log_images"):
            self._tracker.log_images({name: images}, step=step)

    def text(self, name: str, text: str, step: int) -> None:
        if self.name not in _NUMBERS_ONLY:
            self._tracker.log({name: text}, step=step)

    def findings(self, findings: Sequence[Finding], step: int) -> None:
        """All that the run has so far."""
        self.text("findings", as_text(findings), step)

    def flush(self) -> None:
        """The step that was last logged is over."""

    def end(self, ending: Ending) -> None:
        """Also called when `start` has failed."""
        if self._tracker is not None:
            self._tracker.finish()
