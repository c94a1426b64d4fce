"""One cause, one finding; two causes, two findings.

The registry says which codes can explain which. That is only a suspicion: whoever calls here brings the evidence.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainkit.findings.finding import Finding
from trainkit.findings.registry import CODES, load


def can_explain(cause: str, symptom: str) -> bool:
    return cause in load("checks") and symptom in CODES[cause].symptoms


def explain_away(
    findings: Sequence[Finding], prove: Callable[[Finding, list[Finding]], Finding | None]
) -> tuple[list[Finding], list[tuple[Finding, Finding]]]:
    """Returns the causes, and each symptom that was left out, with its cause.

    `prove` gets a finding and the others that could explain it, and returns the one that does, if any.
    """
    causes: dict[int, Finding] = {}

    def cause_of(finding: Finding) -> Finding:
        if id(finding) not in causes:
            causes[id(finding)] = finding
            suspects = [f for f in findings if f.severity != "info" and can_explain(f.code, finding.code)]
            if cause := _better_account(finding, findings) or (prove(finding, suspects) if suspects else None):
                causes[id(finding)] = cause_of(cause)
        return causes[id(finding)]

    # What makes a step fail is an error, even if it would otherwise be only a warning.
    fatal = {id(cause_of(finding)) for finding in findings if finding.severity == "error"}
    final = {id(f): replace(f, severity="error") if id(f) in fatal else f for f in findings if cause_of(f) is f}
    return list(final.values()), [(f, final[id(cause_of(f))]) for f in findings if id(f) not in final]


def _better_account(finding: Finding, findings: Sequence[Finding]) -> Finding | None:
    """Another stage's report of the same bad samples. The data scan names them all, where a step meets the first."""
    if finding.stage == "data scan" or CODES[finding.code].stage != "data scan":
        return None
    others = (f for f in findings if f.code == finding.code and f.stage != finding.stage)
    same = [f for f in others if not (f.samples and finding.samples) or share_samples(f, finding)]
    return max(same, key=lambda f: (f.stage == "data scan", len(f.samples)), default=None)


def share_samples(one: Finding, other: Finding) -> bool:
    return not set(map(repr, one.samples)).isdisjoint(map(repr, other.samples))
