"""The data scan: reads each split once, shows every batch to the checks, and gathers what they find."""

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from trainkit.analysis.arrays import Rows
from trainkit.analysis.roles import find_roles
from trainkit.data import Source, class_names
from trainkit.engine import Step
from trainkit.findings import Finding, Severity, Stage, explain_away, first_line, rules
from trainkit.preflight.results import Note, in_stage, stage_of, with_status
from trainkit.preflight.scan.bad_samples import Unloadable, split_name
from trainkit.preflight.scan.reading import Reader
from trainkit.preflight.scan.survey import Survey

_MAX_CLASSES = 1000


class Watcher(Protocol):
    """A check that needs to see every batch."""

    def see(self, rows: Rows) -> None: ...
    def findings(self) -> Iterable[Finding]: ...


def scan_data(train: Source, val: Source | None, *, seconds: float, **options: Any) -> tuple[Stage, list[Finding]]:
    """The scan outside preflight, with the options of `Scan`."""
    started, scan = time.monotonic(), Scan(**options)
    stage = stage_of("data scan", [scan.run(train, val, seconds)], started)
    findings, _ = explain_away(in_stage(stage.name, scan.findings), lambda symptom, suspects: suspects[0])
    return with_status(stage, findings), findings


class Scan:
    """It reseeds the global generators and runs `step` without updates, so use it in a sandbox.

    With `step`, the scan sees what each field is for and tries suspect batches on it. Without, it guesses,
    and takes `classes` as the range of the labels. `tolerate_bad` is for a run that skips failed steps.
    """

    def __init__(self, step: Step | None = None, classes: int | None = None, tolerate_bad: bool = False) -> None:
        self._step, self._classes = step, classes
        self._severity: Severity = "warning" if tolerate_bad else "error"
        self._readers: list[Reader] = []
        self._unfinished: list[str] = []
        self.findings: list[Finding] = []

    def run(self, train: Source, val: Source | None, seconds: float) -> Note:
        started = time.monotonic()
        if val is not None and val.loader is train.loader:  # validating on the training loader is surely deliberate
            val = None
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            train_survey = self._read(train, seconds * (1 if val is None else 0.7))  # the rest is for validation
            val_survey = val and self._read(val, seconds - (time.monotonic() - started), train_survey)
            for reads, surveys in (("training", [train_survey]), ("splits", [train_survey, val_survey])):
                if all(survey and survey.ids for survey in surveys):
                    for rule in rules("data scan", reads):
                        self._run(rule.function, *surveys)
        details: dict[str, Any] = {"coverage": {reader.source.split: _coverage(reader) for reader in self._readers}}
        if train_survey is not None and (counts := _class_counts(train_survey)):
            details["class_counts"] = counts
        cut_short = any(reader.limit == "time" for reader in self._readers) or not self._readers[0].read
        summary = "; ".join([*map(_describe_coverage, self._readers), *self._unfinished])
        return Note(summary, details, inconclusive=cut_short or bool(self._unfinished))

    def _read(self, source: Source, seconds: float, train: Survey | None = None) -> Survey | None:
        unloadable = Unloadable(source, self._severity)
        self._readers.append(reader := Reader(source, seconds, unloadable.salvage))
        batches, survey, watchers = iter(reader), None, list[Watcher]()
        if (first := next(batches, None)) is not None:
            roles = find_roles(first, self._step, self._classes, training=source.split == "train")
            survey = Survey(reader, roles, self._step, first, train, self._severity)
            watchers = [watcher for rule in rules("data scan", "batches") for watcher in rule.function(survey)]
            for rows in itertools.chain([first], batches):
                survey.see(rows)
                watchers = [watcher for watcher in watchers if self._run(watcher.see, rows)]
        earlier = len(self.findings)
        for report in (unloadable.findings, *(watcher.findings for watcher in watchers)):
            self._run(report)
        # One field may reach several losses or tables, and is still one cause.
        distinct = {(f.code, f.severity, *f.where[:1]): f for f in reversed(self.findings[earlier:])}
        self.findings[earlier:] = reversed(distinct.values())
        return survey

    def _run(self, work: Callable[..., Iterable[Finding] | None], *arguments: Any) -> bool:
        """Returns whether it ran to its end. A bug in one check must not stop the others."""
        try:
            self.findings += work(*arguments) or ()
        except Exception as error:
            self._unfinished.append(f"{work.__qualname__} could not run ({first_line(error)})")
            return False
        return True


def _coverage(reader: Reader) -> dict[str, Any]:
    total = reader.total if reader.total is not None or reader.limit else reader.scanned
    return {"scanned": reader.scanned, "total": total, "stopped by": reader.limit}


def _describe_coverage(reader: Reader) -> str:
    scanned, total, limit = _coverage(reader).values()
    samples = f"{split_name(reader.source)} samples"
    if total is None:
        text = f"the first {scanned:,} {samples}"
    else:
        text = f"all {total:,} {samples}" if scanned == total else f"{scanned:,} of {total:,} {samples}"
    return text + {"time": " (out of time)", "errors": " (too many errors)"}.get(limit, "")


def _class_counts(survey: Survey) -> dict[str, int]:
    if survey.labels is None:
        return {}
    labels = survey.labels[survey.unique_positions]
    classes = sorted(labels[~np.isnan(labels)].astype(int).tolist())
    names = dict(enumerate(class_names(survey.source.dataset)))
    return dict(Counter(str(names.get(label, label)) for label in classes)) if len(set(classes)) <= _MAX_CLASSES else {}
