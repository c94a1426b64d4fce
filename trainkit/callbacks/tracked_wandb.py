"""A run in Weights & Biases."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainkit.callbacks.tracked import PROJECT, Ending, Tracked, as_text
from trainkit.findings import Finding

if TYPE_CHECKING:
    from PIL.Image import Image

_AXIS = "step"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # 255 is what wandb gives a Ctrl-C


class WandbRun(Tracked):
    _is_ours = False  # or else the user opened it, and will end it
    _has_open_row = False

    def start(self, run_id: str | None) -> str:
        import wandb

        self._wandb, self._charted = wandb, {_AXIS}
        # An argument would win over wandb's variable.
        options = {"name": self._run_dir.name, "dir": str(self._run_dir)}
        options = {key: os.environ.get(f"WANDB_{key.upper()}", value) for key, value in options.items()}
        if run_id := os.environ.get("WANDB_RUN_ID", run_id):
            options |= {"id": run_id, "resume": os.environ.get("WANDB_RESUME", "allow")}
        self._tracker = self._kind(os.environ.get("WANDB_PROJECT", PROJECT), **options)
        if wandb.run is None:
            self._tracker.start()
            self._is_ours = True
        else:
            self._tracker.run = wandb.run
        self._run = self._tracker.run
        return self._run.id

    def settings(self, settings: Mapping[str, Any]) -> None:
        users = () if self._is_ours else self._run.config.keys()
        self._tracker.store_init_configuration({key: value for key, value in settings.items() if key not in users})

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        for name in values.keys() - self._charted:
            if "*" not in name:  # which wandb would read as a pattern
                self._run.define_metric(name, step_metric=_AXIS)
            self._charted.add(name)
        row = {**values, _AXIS: step}
        if step >= self._run.step:
            self._tracker.log(row, step=step)
            self._has_open_row = True
        else:  # wandb would drop a step that its counter has passed, as after a resume from an earlier checkpoint
            self.flush()
            self._tracker.log(row)

    def image(self, name: str, picture: Image, step: int) -> None:
        self.scalars({name: self._wandb.Image(picture)}, step)

    def text(self, name: str, text: str, step: int) -> None:
        self.scalars({name: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")}, step)

    def findings(self, findings: Sequence[Finding], step: int) -> None:
        self._run.summary["finding_codes"] = list(dict.fromkeys(finding.code for finding in findings))
        self.text("findings", as_text(findings), step)

    def flush(self) -> None:
        if self._has_open_row:  # wandb would hold it back until the next point, and a kill would lose it
            self._tracker.log({}, commit=True)
            self._has_open_row = False

    def end(self, ending: Ending) -> None:
        if self._is_ours:
            self._run.finish(exit_code=_EXIT_CODES[ending])
