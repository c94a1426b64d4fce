"""The data scan: reads each split once, shows every batch to the checks, and gathers what they find."""

from __future__ import annotations

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from trainkit.analysis.arrays import Rows
from trainkit.analysis.roles import find_roles
from trainkit.checks.data import augmentation, duplicates, leak, order, overlap, scale, signal, targets
from trainkit.checks.data.non_finite import NonFinite
from trainkit.checks.data.ranges import Range
from trainkit.checks.data.shapes import Shapes
from trainkit.checks.data.unloadable import Unloadable
from trainkit.data import Source
from trainkit.data.classes import class_names
from trainkit.engine.step import Step
from trainkit.findings import Finding, Severity, Stage, StageStatus
from trainkit.findings.wording import first_line
from trainkit.preflight.scan.reading import Reader
from trainkit.preflight.scan.survey import STAGE, Survey, split_name

_MOST_CLASSES = 1000


class Watcher(Protocol):
    """A check that needs to see every batch."""

    def see(self, rows: Rows) -> None: ...
    def findings(self) -> list[Finding]: ...


def scan_data(
    train: Source,
    val: Source | None,
    *,
    seconds: float,
    classes: int | None = None,
    tolerate_bad: bool = False,
    step: Step | None = None,
) -> tuple[Stage, list[Finding]]:
    """Reseeds the global generators and runs `step` without updates, so call it where that is undone.

    With `step`, the scan sees what each field is for and tries suspect batches on it. Without, it guesses,
    and takes `classes` as the range of the labels. `tolerate_bad` is for a run that skips failed steps.
    """
    started = time.monotonic()
    scan = _Scan(step, classes, "warning" if tolerate_bad else "error")
    if val is not None and val.loader is train.loader:  # too plain to be an accident
        val = None
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        ours = scan.read(train, seconds * (1 if val is None else 0.7))
        theirs = None if val is None else scan.read(val, seconds - (time.monotonic() - started), ours)
        if ours is not None and ours.ids:
            scan.judge(ours, theirs if theirs and theirs.ids else None)
    details: dict[str, Any] = {"coverage": {r.source.split: _coverage(r) for r in scan.readers}}
    if ours is not None and (counts := _class_counts(ours)):
        details["class_counts"] = counts
    summary = "; ".join([*map(_covered, scan.readers), *scan.unfinished])
    return Stage(STAGE, scan.status(), summary, time.monotonic() - started, details), scan.findings


class _Scan:
    def __init__(self, step: Step | None, classes: int | None, severity: Severity) -> None:
        self._step, self._classes, self._severity = step, classes, severity
        self.readers: list[Reader] = []
        self.findings: list[Finding] = []
        self.unfinished: list[str] = []

    def read(self, source: Source, seconds: float, train: Survey | None = None) -> Survey | None:
        unloadable = Unloadable(source, self._severity)
        self.readers.append(reader := Reader(source, seconds, unloadable.salvage))
        batches, survey, watchers = iter(reader), None, list[Watcher]()
        if (first := next(batches, None)) is not None:
            roles = find_roles(first, self._step, self._classes, training=source.split == "train")
            survey = Survey(reader, roles, self._step, first, train)
            watchers = self._watchers(survey)
            for rows in itertools.chain([first], batches):
                survey.see(rows)
                watchers = [watcher for watcher in watchers if self._show(watcher, rows)]
        earlier = len(self.findings)
        for check in (unloadable.findings, *(watcher.findings for watcher in watchers)):
            self._run(check)
        # One field may reach several losses or tables, and is still one cause.
        distinct = {(f.code, f.severity, *f.where[:1]): f for f in reversed(self.findings[earlier:])}
        self.findings[earlier:] = reversed(distinct.values())
        return survey

    def judge(self, train: Survey, val: Survey | None) -> None:
        """The checks of a split as a whole. A cause that is found rules out the checks of its symptoms."""
        repeats = self._run(augmentation.repeated_randomness, train)
        self._run(order.sorted_classes, train)
        if self._run(scale.constant_inputs, train):
            return
        self._run(scale.unscaled_inputs, train)
        conflicting = not repeats and self._run(duplicates.duplicates, train)
        if not conflicting:
            self._run(signal.no_signal, train)
        self._run(leak.leaked_target, train)
        if val is not None:
            for check in (overlap.overlap, overlap.unseen_classes, scale.validation_scale):
                self._run(check, train, val)

    def status(self) -> StageStatus:
        severities = {finding.severity for finding in self.findings}
        if severities & {"error", "warning"}:
            return "failed" if "error" in severities else "warning"
        cut_short = any(reader.limit == "time" for reader in self.readers) or not self.readers[0].read
        return "inconclusive" if cut_short or self.unfinished else "passed"

    def _watchers(self, survey: Survey) -> list[Watcher]:
        watchers: list[Watcher] = [Shapes(survey), NonFinite(survey, self._severity)]
        for use in survey.roles.uses:
            if use.kind != "value":
                watchers.append(Range(survey, use))
            if use.ignored is not None:
                watchers.append(targets.Ignored(survey, use, self._severity))
        if survey.source.split == "train" and survey.roles.target is not None:
            watchers.append(targets.Constant(survey, survey.roles.target))
        return watchers

    def _show(self, watcher: Watcher, rows: Rows) -> bool:
        """Returns whether the check can go on."""
        try:
            watcher.see(rows)
        except Exception as error:
            self.unfinished.append(f"{type(watcher).__name__} could not run ({first_line(error)})")
            return False
        return True

    def _run(self, check: Callable[..., list[Finding]], *surveys: Survey) -> bool:
        """Returns whether the check raised an alarm."""
        try:
            found = check(*surveys)
        except Exception as error:
            self.unfinished.append(f"{check.__qualname__} could not run ({first_line(error)})")
            return False
        self.findings += found
        return any(finding.severity != "info" for finding in found)


def _coverage(reader: Reader) -> dict[str, Any]:
    total = reader.total if reader.total is not None or reader.limit else reader.scanned
    return {"scanned": reader.scanned, "total": total, "stopped by": reader.limit}


def _covered(reader: Reader) -> str:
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
    labels, dataset = survey.labels[survey.once], survey.source.dataset
    counts = Counter(labels[~np.isnan(labels)].astype(int).tolist())
    names = dict(enumerate(class_names(dataset)))
    named = Counter[str]()
    for label in sorted(counts) if len(counts) <= _MOST_CLASSES else ():
        named[str(names.get(label, label))] += counts[label]
    return dict(named)
