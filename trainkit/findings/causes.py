"""One cause, one finding: which findings are only symptoms of which others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainkit.findings import Finding

_BAD_SAMPLES = {
    "unreadable-sample", "misshapen-sample", "non-finite-sample", "label-out-of-range", "index-out-of-range",
    "all-targets-ignored",
}  # fmt: skip
_SCALE = {"unscaled-input", "extreme-sample"}
_NO_SIGNAL = {"constant-input", "constant-target", "conflicting-labels"}
_LOSS = {
    "activation-twice", "activation-on-logits", "not-log-probabilities", "not-probabilities", "wrong-class-axis",
    "loss-arguments-swapped", "targets-not-probabilities", "target-out-of-reach", "loss-broadcasts",
    "loss-maximised", "loss-term-detached", "impossible-alignment",
}  # fmt: skip
_TOO_LARGE = _SCALE | {"signal-explodes", "first-loss-too-high"}
_BLOCKED = {
    "symmetric-init",
    "signal-vanishes",
    "dead-units",
    "saturated-units",
    "graph-cut",
    "dropout-too-high",
}
_UNTRAINED = {
    "stale-optimizer",
    "not-in-optimizer",
    "unregistered-layer",
    "layer-built-in-forward",
    "frozen-at-init",
}
_HINDRANCES = _LOSS | _TOO_LARGE | _BLOCKED | _NO_SIGNAL | _UNTRAINED | {"samples-mixed", "weights-unchanged"}
_SETTINGS = {"learning-rate-too-high", "learning-rate-too-low", "weight-decay-too-high"}
_FAILED_STEP = ("exception", "step-fails", "non-finite-loss", "non-finite-gradient", "divergence")

_GIVES_WAY_TO: dict[str, set[str]] = {
    **dict.fromkeys(_FAILED_STEP, _BAD_SAMPLES | _SCALE | {"non-finite-weights", "not-probabilities"}),
    **dict.fromkeys(_SETTINGS, _HINDRANCES),
    "targets-not-probabilities": {"label-out-of-range"},
    "label-out-of-range": {"wrong-class-axis"},
    "cannot-overfit": _HINDRANCES | {"vanishing-gradient", "exploding-gradient", "zero-gradient", "unused-parameters"},
    "weights-unchanged": _LOSS | _SCALE | _BLOCKED,
    "zero-gradient": _LOSS | _TOO_LARGE | _BLOCKED | _NO_SIGNAL | {"samples-mixed"},
    "vanishing-gradient": _LOSS | _TOO_LARGE | _BLOCKED | _NO_SIGNAL,
    "exploding-gradient": _LOSS | _TOO_LARGE | _SETTINGS,
    "dead-units": _SCALE | {"symmetric-init", "signal-vanishes", "activation-on-logits", "constant-input"},
    "saturated-units": _SCALE | {"signal-explodes"},
    "first-loss-too-high": _LOSS | _SCALE | {"signal-explodes"},
    "graph-cut": {"wrong-class-axis"},
    "samples-mixed": {"wrong-class-axis", "loss-broadcasts"},
    "batchnorm-shared": {"unused-parameters"},
    "unused-parameters": {"layer-built-in-forward"},
    "inexact-resume": {"layer-built-in-forward", "unregistered-layer"},
    "step-warning": _LOSS | {"graph-cut"},
}


def explain_away(findings: Sequence[Finding]) -> tuple[list[Finding], dict[str, list[Finding]]]:
    """The causes; and for each stage, the causes of the symptoms that it found."""
    fullest: dict[str, Finding] = {}
    for finding in findings:  # the data scan names every bad sample, where a step meets only the first
        known = fullest.setdefault(finding.code, finding)
        if known.stage != finding.stage and (len(finding.samples) > len(known.samples) or finding.stage == "data scan"):
            fullest[finding.code] = finding

    def cause_of(finding: Finding) -> Finding:
        codes = _GIVES_WAY_TO.get(finding.code, set())
        twin = fullest[finding.code]
        if twin.stage != finding.stage and finding.code in _BAD_SAMPLES | {"non-finite-weights"}:
            return cause_of(twin)
        cause = next((other for other in findings if other.code in codes and other.severity != "info"), None)
        return finding if cause is None else cause_of(cause)

    causes = [cause_of(finding) for finding in findings]
    # What makes a step fail is an error, even if it would otherwise be only a warning.
    fatal = {id(cause) for finding, cause in zip(findings, causes, strict=True) if finding.severity == "error"}
    final = {id(cause): replace(cause, severity="error") if id(cause) in fatal else cause for cause in causes}
    explained: dict[str, list[Finding]] = {}
    for finding, cause in zip(findings, causes, strict=True):
        if cause.stage != finding.stage and (finding.severity != "info" or finding.code == "cannot-overfit"):
            explained.setdefault(finding.stage, []).append(final[id(cause)])
    return [final[id(finding)] for finding in findings if id(finding) in final], explained
