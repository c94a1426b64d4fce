"""The data scan: reads each split once, shows every batch to the checks, and gathers what they find."""

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from trainkit.analysis.arrays import Rows
from trainkit.analysis.roles import find_roles
from trainkit.data import Source, class_names
from trainkit.engine import Step
from trainkit.findings import Finding, Severity, Stage, explain_away, first_line, rules
from trainkit.preflight.results import Note, in_stage, named_by_loader, stage_of, with_status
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
    stage = stage_of("data scan", [scan.run(train, {"": val} if val else {}, seconds)], started)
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
        self._readers: dict[str, Reader] = {}  # by "train", "val" or such as "val/test"
        self._unfinished: list[str] = []
        self.findings: list[Finding] = []

    def run(self, train: Source, vals: Mapping[str, Source], seconds: float) -> Note:
        deadline = time.monotonic() + seconds
        # Validating on the training loader is surely deliberate.
        others = [prefix for prefix, val in vals.items() if val.loader is not train.loader]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            survey = self._read("train", train, seconds * (0.7 if others else 1))  # the rest is for validation
            for number, prefix in enumerate(others):
                self._read_validation(prefix, vals, (deadline - time.monotonic()) / (len(others) - number), survey)
            if survey and survey.ids:
                for rule in rules("data scan", "training"):
                    self._run(rule.function, survey)
        readers = self._readers
        details: dict[str, Any] = {"coverage": {name: _coverage(reader) for name, reader in readers.items()}}
        if survey is not None and (counts := _class_counts(survey)):
            details["class_counts"] = counts
        cut_short = any(reader.limit == "time" for reader in readers.values()) or not readers["train"].read
        summary = "; ".join([*itertools.starmap(_describe_coverage, readers.items()), *self._unfinished])
        return Note(summary, details, inconclusive=cut_short or bool(self._unfinished))

    def _read_validation(self, prefix: str, vals: Mapping[str, Source], seconds: float, train: Survey | None) -> None:
        start = len(self.findings)
        survey = self._read(f"val/{prefix}".removesuffix("/"), vals[prefix], seconds, train)
        compared = len(self.findings)
        if train and train.ids and survey and survey.ids:
            for rule in rules("data scan", "splits"):
                self._run(rule.function, train, survey)
        for number, finding in enumerate(self.findings[start:], start):
            # One set of several may be the training data, and any but the first another distribution, on purpose.
            is_training = finding.code == "validation-overlap" and _is_all(finding.evidence["share"], train)
            if number >= compared and len(vals) > 1 and (is_training or prefix != next(iter(vals))):
                finding = replace(finding, severity="info")
            self.findings[number] = named_by_loader(finding, prefix)

    def _read(self, name: str, source: Source, seconds: float, train: Survey | None = None) -> Survey | None:
        unloadable = Unloadable(source, self._severity)
        self._readers[name] = reader = Reader(source, seconds, unloadable.salvage)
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


def _is_all(share: float, train: Survey | None) -> bool:
    """Whether this share of a set was found in training, as far as that was scanned."""
    assert train is not None
    return share >= 0.9 * min(1.0, train.reader.scanned / (train.reader.total or 1))


def _coverage(reader: Reader) -> dict[str, Any]:
    total = reader.total if reader.total is not None or reader.limit else reader.scanned
    return {"scanned": reader.scanned, "total": total, "stopped by": reader.limit}


def _describe_coverage(name: str, reader: Reader) -> str:
    scanned, total, limit = _coverage(reader).values()
    loader = name.partition("/")[2]
    samples = f"{split_name(reader.source)} samples{f' of {loader}' if loader else ''}"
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
