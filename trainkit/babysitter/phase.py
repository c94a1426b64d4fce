"""The alerts about one loss and its optimizers. An ordinary program has one such phase, and a GAN has two."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainkit.babysitter import gradients, stalls, units
from trainkit.babysitter.curve import Curve
from trainkit.babysitter.loss import Divergence, Jumps
from trainkit.babysitter.records import Weight
from trainkit.babysitter.validation import ValidationGap
from trainkit.callbacks import Run
from trainkit.findings import Finding


class PhaseWatch:
    """`prefix` is that of the phase's metrics. One with a name may be an adversary's, so its loss is not judged."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.curve, self.validation = prefix, Curve(), ValidationGap()
        self._jumps, self._divergence = Jumps(), Divergence()
        # Causes come before their symptoms, since only the first finding about a problem is a warning.
        self._alerts = (
            stalls.VanishedRate(),
            stalls.BadSettings(),
            units.DyingUnits(),
            gradients.StillLayers(),
            self._divergence,
            gradients.Explosion(),
            stalls.Plateau(),
        )
        self.parts = (self.curve, self._jumps, *self._alerts, self.validation)  # dataclasses, which checkpoints hold

    def on_step(self, run: Run, metrics: Mapping[str, Any]) -> Finding | None:
        if (norm := metrics.get(f"{self.prefix}grad_norm")) is None:  # fp16 overflowed in this phase
            return None
        curve, loss = self.curve, None if self.prefix else metrics.get("loss")
        curve.add(run.step, loss, norm, metrics[f"{self.prefix}lr"])
        if loss is None:
            return None
        return self._divergence.on_step(run, curve, loss) or self._jumps.on_step(run, curve, loss)

    def on_look(self, run: Run, weights: Sequence[Weight]) -> Iterator[Finding]:
        name = self.prefix.removesuffix("/")
        for alert in self._alerts:
            if (finding := alert.on_look(run, self.curve, weights)) and name:
                evidence = finding.evidence | {"phase": name}
                yield replace(finding, message=f"Phase {name}: {finding.message}", evidence=evidence)
            elif finding:
                yield finding
