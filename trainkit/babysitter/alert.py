"""What the alerts have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainkit.babysitter.curve import Curve
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Finding, Severity

STAGE = "babysitter"


@dataclass
class Alert:
    """Its fields are its state, in plain values and tensors. The Babysitter drops any repeated finding."""

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        """Called every 10 to 100 steps."""
        return None

    def on_validation(self, run: Run, curve: Curve, metrics: Mapping[str, float]) -> Finding | None:
        return None


def found(
    *,
    code: str,
    severity: Severity,
    began: float,
    message: str,
    help: str,
    where: Iterable[str] = (),
    samples: Iterable[Any] = (),
    **evidence: Any,
) -> Finding:
    """A finding whose `step` is the one at which the trouble began."""
    places = list(dict.fromkeys(where))
    return Finding(code, severity, STAGE, message, places, list(samples), int(began), 0, evidence, help)
