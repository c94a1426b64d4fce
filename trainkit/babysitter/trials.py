"""Trains on from a stalled state with one thing changed, and scores it on batches that the trial did not train on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from trainkit.analysis.chance import Chance
from trainkit.babysitter.collapse import mean_loss
from trainkit.babysitter.symptoms import TOO_SLOW, Verdict
from trainkit.engine import NonFiniteError, learning_rates
from trainkit.findings import CODES, Finding
from trainkit.preflight import Lab

_STEPS, _SCORED_EVERY = 100, 20
_MIN_BATCHES = 8
_COMES_BACK = 0.6  # of a rise in the loss
_LEARNS, _STAYS = 0.2, 0.07  # progress, as a share of the way from chance to a perfect loss


class Trials:
    """It is false if there are too few batches."""

    def __init__(self, lab: Lab, chance: Chance, peak_rate: float) -> None:
        kept, size = lab.sampler.first(1000), lab.config.accumulate
        training = [batch for number, batch in enumerate(kept) if number % 4]
        self._lab, self._chance, self._held_out = lab, chance, kept[::4]
        self._windows = [training[at : at + size] for at in range(0, len(training), size)]
        self._has_enough = len(kept) >= _MIN_BATCHES
        lab.reset()
        rates = learning_rates(lab.program.param_groups)
        self._rate = max(rates)
        self._has_decayed = rates[0] < peak_rate / 10  # then the run has tried a higher one itself
        self._before = self._as_it_is = math.nan
        self._excess = max(fmean(trace.value for trace in lab.observations) - chance.loss, 0)

    def __bool__(self) -> bool:
        return self._has_enough

    def is_escaping(self, enough: float = 2 * _LEARNS) -> bool:
        """Whether the run is about to learn as it is. Call it first."""
        self._lab.reset()
        self._before = mean_loss(self._lab, self._held_out)
        self._as_it_is = self._loss_after(enough=enough)
        return self._progress(self._as_it_is) > _STAYS

    def lower_rate(self) -> list[Finding]:
        for factor in (0.1, 0.01):
            if self._progress(loss := self._loss_after(factor)) >= _LEARNS:
                help = f"Lower the learning rate to {self._rate * factor:.3g} or less."
                return [replace(self._rate_finding("high", factor, loss), help=help)]
        return []

    def way_back(self) -> list[Finding]:
        """For a loss that has risen by the gap: whether it comes back at a lower rate, and only then."""
        if self.is_escaping(enough=1) and self._progress(self._as_it_is) > _COMES_BACK / 2:
            return []
        if self._progress(loss := self._loss_after(0.1, enough=1)) < _COMES_BACK:
            return []
        return [replace(self._rate_finding("high", 0.1, loss), help="Lower the peak learning rate, up to tenfold.")]

    def higher_rate(self, verdict: Verdict) -> None:
        """It gives only `info`, since a slow run may be meant."""
        needed = 0.0
        for factor in (1e1, 3e1, 1e2, 3e2, 1e3, 3e3, 1e4) if not self._has_decayed else ():
            if not 0 < self._rate * factor <= 1 or (loss := self._loss_after(factor)) == math.inf:
                break
            if self._progress(loss) >= _LEARNS:
                help, needed = f"Raise the learning rate towards {self._rate * factor:.3g}.", factor
                verdict.findings = [replace(self._rate_finding("low", factor, loss), severity="info", help=help)]
                break
        verdict.is_futile = needed >= 1000
        if not needed:
            verdict.cleared.append(TOO_SLOW)

    def cures(self, suspects: Sequence[Finding], cleared: list[str]) -> list[Finding]:
        """The first suspect without which the model learns. Adds those that make no difference to `cleared`."""
        for suspect in suspects:
            if CODES[suspect.code].cure is None:
                continue
            if self._progress(loss := self._loss_after(cured=suspect)) >= _LEARNS:
                message = f"{suspect.message} With that undone, a short trial brings the loss down to {loss:.3g}."
                return [replace(suspect, severity="warning", message=message)]
            cleared.append(suspect.code)
        return []

    def _progress(self, loss: float) -> float:
        return (self._before - self._excess - loss) / self._chance.gap if self._chance.gap else 0.0

    def _loss_after(self, factor: float = 1.0, cured: Finding | None = None, enough: float = 2 * _LEARNS) -> float:
        """Infinite if it diverges. It stops once the progress is `enough`."""
        lab = self._lab
        lab.reset()
        if cured is not None and (cure := CODES[cured.code].cure):
            lab = Lab(lab.step.alone(phases=cure(lab.program, cured.where).phases), lab.span, lab.reset, lab.budget)
            lab.precision = self._lab.precision
        for group in lab.program.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * factor
        try:
            for number in range(1, _STEPS + 1):
                loss = lab.take_step(self._windows[number % len(self._windows)])
                # On a GPU, the NaN that would follow may trip an assertion that leaves the device unusable.
                if factor > 1 and loss > self._before + 20 * self._chance.gap:
                    return math.inf
                if number % _SCORED_EVERY == 0 and self._progress(loss := mean_loss(lab, self._held_out)) > enough:
                    break
        except NonFiniteError:
            return math.inf
        return loss

    def _rate_finding(self, too: str, factor: float, loss: float) -> Finding:
        rate = self._rate
        return CODES[f"learning-rate-too-{too}"].finding(
            f"The learning rate is too {too}: from the current weights, a short trial at lr {rate * factor:.3g} brings "
            f"the loss from {self._before:.3g} down to {loss:.3g}, and one at your {rate:.3g} does not.",
            ["lr"],
            evidence={"with your settings": self._as_it_is, f"at lr {rate * factor:.3g}": loss},
        )
