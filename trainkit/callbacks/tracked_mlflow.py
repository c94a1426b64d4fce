"""A run in MLflow."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse

from trainkit.callbacks.tracked import PROJECT, Ending, Tracked, as_text
from trainkit.config import flatten
from trainkit.findings import Finding

if TYPE_CHECKING:
    from PIL.Image import Image

_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_ALLOW_FILES = "MLFLOW_ALLOW_FILE_STORE"
_LONGEST_TAG = 5000


class MLflowRun(Tracked):
    """It names its run in each call, since MLflow's active run belongs to a thread, and the user may nest others."""

    def __init__(self, name: str, run_dir: Path, step: int) -> None:
        super().__init__(name, run_dir, step)
        self._undo = ExitStack()
        self._is_ours = False  # or else the user opened it, and will end it
        self._stored: set[tuple[str, int, float]] = set()  # the points that an earlier attempt sent for steps to come
        self._keys: dict[str, str] = {}  # by the metric's name
        self._folders: set[str] = set()

    def start(self, run_id: str | None) -> str:
        import mlflow

        self._mlflow = mlflow
        if (run := mlflow.active_run()) is None:
            self._choose_store()
        self._client = client = mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")  # mlflow.set_experiment sets it too
        project = client.get_experiment(experiment).name if experiment else PROJECT
        if run is None and run_id is not None and self._exists(run_id):
            self._tracker = self._kind(project, run_id=run_id)
        else:
            self._tracker = self._kind(project, run_name=None if "MLFLOW_RUN_ID" in os.environ else self._run_dir.name)
        if run is None:
            self._tracker.start()
            run, self._is_ours = self._tracker.tracker, True
        self._id = run.info.run_id
        self._on_files = urlparse(mlflow.get_tracking_uri()).scheme in ("", "file")
        for name in client.get_run(self._id).data.metrics:
            self._metric_key(name)
            history = client.get_metric_history(self._id, name)
            self._stored |= {(name, point.step, point.value) for point in history if point.step >= self._first_step}
        return self._id

    def settings(self, settings: Mapping[str, Any]) -> None:
        """MLflow refuses to change a parameter, so a new value becomes a tag."""
        stored = self._client.get_run(self._id).data
        values = {_key(name): str(value) for name, value in flatten(settings)}
        self._tracker.store_init_configuration({key: text for key, text in values.items() if key not in stored.params})
        for key, text in values.items():
            if text != stored.tags.get(f"changed.{key}", stored.params.get(key, text)):
                self._client.set_tag(self._id, f"changed.{key}", text[:_LONGEST_TAG])

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        points = ((self._metric_key(name), value) for name, value in values.items())
        if new := {key: value for key, value in points if (key, step, value) not in self._stored}:
            self._tracker.log(new, step=step, run_id=self._id)

    def image(self, name: str, picture: Image, step: int) -> None:
        key = re.sub(r"[^ -~]", "_", _key(name))  # an image's key must be ASCII
        self._client.log_image(self._id, picture, key=key, step=step, synchronous=True)

    def text(self, name: str, text: str, step: int) -> None:
        self._client.log_text(self._id, text, f"text/{_key(name)}/step-{step:08}.txt")

    def findings(self, findings: Sequence[Finding], step: int) -> None:
        codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
        self._client.set_tag(self._id, "finding_codes", codes[:_LONGEST_TAG])
        self._client.log_text(self._id, as_text(findings), "findings.txt")

    def end(self, ending: Ending) -> None:
        with self._undo:
            if not self._is_ours:
                return
            if (active := self._mlflow.active_run()) is not None and active.info.run_id == self._id:
                self._mlflow.end_run(_STATUS[ending])
            else:
                self._client.set_terminated(self._id, _STATUS[ending])

    def _choose_store(self) -> None:
        """Files need no database library. They lie beside the run's folder, so that its neighbours can be compared."""
        if _ALLOW_FILES not in os.environ:
            os.environ[_ALLOW_FILES] = "true"
            self._undo.callback(os.environ.pop, _ALLOW_FILES, None)
        if not self._mlflow.is_tracking_uri_set():
            self._mlflow.set_tracking_uri(self._run_dir.resolve().parent / "mlruns")
            self._undo.callback(self._mlflow.set_tracking_uri, None)

    def _metric_key(self, name: str) -> str:
        """A store on files has a file for each metric, so `loss` and `loss/kl` cannot both keep their names."""
        if name not in self._keys:
            key = _key(name)
            folders = set(map(str, PurePosixPath(key).parents))
            if self._on_files and not folders.isdisjoint(self._keys.values()):
                key = key.replace("/", ".")
            elif self._on_files and key in self._folders:
                key += "_"
            else:
                self._folders |= folders
            self._keys[name] = key
        return self._keys[name]

    def _exists(self, run_id: str) -> bool:
        """It may have been deleted, or lie in another store."""
        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


def _key(name: str) -> str:
    """MLflow refuses a name such as `mAP@50`, and one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return re.sub(r"^\.\.", "_", "/".join(part if part.strip(".") else "_" for part in parts))
