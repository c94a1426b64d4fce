"""What a check gives, and how that adds up to a stage's line in the report."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.findings import Finding, Stage, StageStatus


@dataclass(frozen=True)
class Note:
    """What a check adds to its stage's line in the table, and to the stage's details."""

    summary: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    inconclusive: bool = False


Results = Iterator[Finding | Note]


def stage_of(name: str, notes: Sequence[Note], started: float) -> Stage:
    summary = "; ".join(dict.fromkeys(note.summary for note in notes if note.summary))
    details = {key: value for note in notes for key, value in note.details.items()}
    status: StageStatus = "inconclusive" if any(note.inconclusive for note in notes) else "passed"
    return Stage(name, status, summary, time.monotonic() - started, details)


def with_status(stage: Stage, findings: Sequence[Finding], causes: Sequence[Finding] = ()) -> Stage:
    """`causes` were found by other stages, and explain what this one saw."""
    severities = {finding.severity for finding in (*causes, *(f for f in findings if f.stage == stage.name))}
    status = "failed" if "error" in severities else "warning" if "warning" in severities else stage.status
    pointers = [f"see {code}" for code in dict.fromkeys(finding.code for finding in causes)]
    return replace(stage, status=status, summary="; ".join(filter(None, [stage.summary, *pointers])))


def in_stage(stage: str, findings: Iterable[Finding]) -> list[Finding]:
    """A code has one usual stage, but a finding says where it was really found."""
    return [replace(finding, stage=stage) for finding in findings]
