"""What the alerts have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainkit.babysitter.curve import Curve
from trainkit.babysitter.records import Weight
from trainkit.callbacks import Run
from trainkit.findings import Finding

STAGE = "babysitter"


@dataclass
class Alert:
    """Its fields are its state, in plain values and tensors. The Babysitter drops any repeated finding."""

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> Finding | None:
        """Called every 10 to 100 steps."""
        return None

    def on_validation(self, run: Run, curve: Curve, metrics: Mapping[str, float]) -> Finding | None:
        return None
