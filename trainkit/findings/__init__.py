"""What trainkit has to say about a run: findings, the registry of their codes, and where they go."""

from trainkit.findings.causes import can_explain, explain_away, share_samples
from trainkit.findings.console import Handler, best_effort, logger
from trainkit.findings.finding import (
    Finding,
    Interrupted,
    PreflightError,
    Report,
    SettingsError,
    Severity,
    Stage,
    StageStatus,
    TrainingFailure,
)
from trainkit.findings.journal import Journal, apply_policy, to_json
from trainkit.findings.registry import (
    CODES,
    FAILED_STEP,
    POOR_FIT,
    STAGES,
    WEAK_GRADIENT,
    Code,
    Rule,
    check,
    load,
    rules,
)
from trainkit.findings.terminal import printable, render_finding
from trainkit.findings.wording import counted, first_line, grouped, listed, nearest

__all__ = [
    "CODES",
    "FAILED_STEP",
    "POOR_FIT",
    "STAGES",
    "WEAK_GRADIENT",
    "Code",
    "Finding",
    "Handler",
    "Interrupted",
    "Journal",
    "PreflightError",
    "Report",
    "Rule",
    "SettingsError",
    "Severity",
    "Stage",
    "StageStatus",
    "TrainingFailure",
    "apply_policy",
    "best_effort",
    "can_explain",
    "check",
    "counted",
    "explain_away",
    "first_line",
    "grouped",
    "listed",
    "load",
    "logger",
    "nearest",
    "printable",
    "render_finding",
    "rules",
    "share_samples",
    "to_json",
]
