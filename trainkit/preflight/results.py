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
    skipped: bool = False  # the stage does not apply, and the summary says why


Results = Iterator[Finding | Note]


def stage_of(name: str, notes: Sequence[Note], started: float) -> Stage:
    summary = "; ".join(dict.fromkeys(note.summary for note in notes if note.summary))
    details: dict[str, Any] = {}
    for key, value in (item for note in notes for item in note.details.items()):
        earlier = details.get(key)  # each phase adds its own rows to a table
        details[key] = earlier + [row for row in value if row not in earlier] if isinstance(earlier, list) else value
    status: StageStatus = "inconclusive" if any(note.inconclusive for note in notes) else "passed"
    if any(note.skipped for note in notes):
        status = "skipped"
    return Stage(name, status, summary, time.monotonic() - started, details)


def with_status(stage: Stage, findings: Sequence[Finding], causes: Sequence[Finding] = ()) -> Stage:
    """`causes` were found by other stages, and explain what this one saw."""
    severities = {finding.severity for finding in (*causes, *(f for f in findings if f.stage == stage.name))}
    status = "failed" if "error" in severities else "warning" if "warning" in severities else stage.status
    pointers = [f"see {code}" for code in dict.fromkeys(finding.code for finding in causes)]
    return replace(stage, status=status, summary="; ".join(filter(None, [stage.summary, *pointers])))


def named_by_loader(finding: Finding, prefix: str) -> Finding:
    """Says which validation loader a finding is about. `prefix` is its key in `Program.vals`."""
    if not (name := prefix.removesuffix("/")):
        return finding
    message = f"val_loader[{name!r}]: {finding.message}"
    return replace(finding, message=message, evidence=finding.evidence | {"loader": name})


def in_stage(stage: str, findings: Iterable[Finding]) -> list[Finding]:
    """A code has one usual stage, but a finding says where it was really found."""
    return [replace(finding, stage=stage) for finding in findings]
