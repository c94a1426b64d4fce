"""What trainkit has to say about a run, as data, and the exceptions that carry it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

Severity = Literal["error", "warning", "info"]
StageStatus = Literal["passed", "warning", "failed", "inconclusive", "skipped"]


@dataclass(frozen=True)
class Finding:
    """One cause. `error` is certainly broken, `warning` very probably wrong, `info` worth knowing."""

    code: str
    severity: Severity
    stage: str
    message: str
    where: list[str] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)
    step: int | None = None
    rank: int = 0
    evidence: dict[str, Any] = field(default_factory=dict)
    help: str = ""

    def __str__(self) -> str:
        where = f" ({', '.join(self.where[:3])})" if self.where else ""
        return f"{self.severity}[{self.code}] {self.message}{where}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{f.name: record[f.name] for f in fields(cls) if f.name in record})


@dataclass(frozen=True)
class Stage:
    """How one stage of preflight went. `details` holds its measurements as plain JSON values."""

    name: str
    status: StageStatus
    summary: str
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """The result of preflight."""

    stages: list[Stage]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether nothing is certainly broken. Warnings count once `checks.strict` makes them errors."""
        return not any(finding.severity == "error" for finding in self.findings)

    def __str__(self) -> str:
        stages = (f"{stage.name}: {stage.status}. {stage.summary}" for stage in self.stages)
        return "\n".join([*stages, *map(str, self.findings)])

    def __repr__(self) -> str:
        """Short, and the worst first, since a failed `assert report.ok` shows only its ends."""
        worst = [f for severity in ("error", "warning") for f in self.findings if f.severity == severity]
        undecided = [f"{s.name} {s.status}" for s in self.stages if s.status in ("inconclusive", "skipped")]
        return f"<Report: {'; '.join(map(str, worst or undecided)) or 'nothing wrong'}>"


class SettingsError(ValueError):
    """A setting, an argument or an input file is wrong. The command line exits with 2."""


class _FindingsError(RuntimeError):
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        errors = [finding for finding in self.findings if finding.severity == "error"]
        return "\n".join(map(str, errors or self.findings))


class PreflightError(_FindingsError):
    """Preflight found an error, so training did not start. The command line exits with 3."""


class TrainingFailure(_FindingsError):
    """Training failed; `__cause__` is the original exception. The command line exits with 1."""


class Interrupted(SystemExit):
    """A signal stopped the run after a checkpoint. Uncaught, it exits with 128 plus the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal
