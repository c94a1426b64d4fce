"""From a symptom to its cause: when the experiments run, and when an `info` becomes a warning.

The experiments get copies of the batches that training has just used, so they never touch a loader.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from trainkit.analysis.chance import NEAR
from trainkit.analysis.memory import read_memory
from trainkit.babysitter.curve import Curve, values_since
from trainkit.babysitter.notices import Notices
from trainkit.babysitter.records import Weight
from trainkit.babysitter.stalls import is_warming_up, stuck_since
from trainkit.babysitter.symptoms import (
    BOTH,
    ONE_CLASS,
    SETBACK,
    STALL,
    TOO_SLOW,
    VALIDATION,
    Earlier,
    Verdict,
    can_cause,
    codes_of,
)
from trainkit.babysitter.units import MAX_RERUN_BYTES
from trainkit.babysitter.validation import ValidationGap
from trainkit.callbacks import Run
from trainkit.data import Batch, batches
from trainkit.engine import stop_requested
from trainkit.findings import CODES, Finding, best_effort

_BATCHES = {STALL: 48, VALIDATION: 8, ONE_CLASS: 48, SETBACK: 48}
_MAX_BYTES = 64 << 20  # of the batches that are kept
_HEADROOM = 8  # times the weights: the sandbox copies them, their gradients and the optimizer's state
_MIN_STEPS = 50  # before this, validation may lag behind training
_BROKEN = "The Babysitter's experiments could not run"  # an odd program is no reason for other alerts to stand down
# Some tasks stay at chance for long. So without proof, a symptom must last for this share of the run.
_LASTING_SHARE = 0.75
_LASTING_STEPS = 150, 2000  # at least, and at most
_SHORT_RUN, _FEW_EPOCHS = 1000, 3  # steps and epochs, within which a sound rate may show no progress
_AT_CHANCE, _FUTILE = "at chance with a loss of ", "the rate is futile"


class Inquiry:
    """What it has done is noted among the codes that were given, so that a resume repeats none of it."""

    def __init__(self, run: Run, notices: Notices) -> None:
        self.symptom = ""  # the one that batches are being gathered for
        self._notices, self._earlier = notices, Earlier(run.run_dir)
        self._batches: list[Batch] = []
        self._seen, self._step, self._bytes = "", 0, 0

    def on_look(self, run: Run, curve: Curve, weights: Sequence[Weight]) -> None:
        if not run.batches or self._is_explained(run, curve) or is_warming_up(run, curve, weights):
            return
        if self._earlier.is_imbalanced and run.step >= _lasting(run, epochs=3):
            self._begin(run, curve, ONE_CLASS, f"That is at step {run.step}.")
        if _has_setback(curve):
            seen = f"At step {run.step} the loss is {curve.level:.3g}, and has been as low as {curve.best:.3g}."
            if not _rate_cycles(run, curve):
                self._begin(run, curve, SETBACK, seen)
            elif (note := f"examined {SETBACK}") not in self._notices.given:
                self._notices.given.append(note)
        # A loss may also creep down for the whole run, and still not get past chance.
        if not curve.is_flat and not (run.step >= _lasting(run) and self._earlier.is_at_chance(curve.level)):
            return
        state = "stuck at" if curve.is_flat else "still"
        seen, chance = f"At step {run.step} the loss is {state} {curve.level:.3g}", self._earlier.chance
        if then := [note.removeprefix(_AT_CHANCE) for note in self._notices.given if note.startswith(_AT_CHANCE)]:
            if float(then[0]) - curve.level <= max(curve.noise, 0.03 * abs(curve.level)):
                self._bear_out(run, STALL, f"{seen}, at chance.", stuck_since(curve))
        # A loss that has fallen may have converged, or may have learned only the targets' mean.
        elif (not chance.is_beaten_by(curve.level, 3 * NEAR)) if chance else curve.level > curve.start / 20:
            self._begin(run, curve, STALL, f"{seen}, at chance.")

    def on_validation(self, run: Run, curve: Curve, gap: ValidationGap, loader: str, alert: Finding | None) -> None:
        """`alert` is what this validation has set off."""
        if not run.batches or run.step < _MIN_STEPS or curve.has_regressed or curve.is_uninformative:
            return
        if not gap.previous < math.inf or any(can_cause(code, VALIDATION) for code in self._notices.preflight):
            return
        seen = f"At step {run.step} the training loss is {curve.level:.3g} and the validation loss {gap.previous:.3g}"
        self._earlier.loader, chance = loader, self._earlier.chance
        has_gap = curve.has_learned and curve.level + curve.gain / 4 < gap.previous
        if has_gap:
            self._begin(run, curve, VALIDATION, f"{seen}.")
        best = min(gap.best, gap.first or 0.0, gap.previous)
        if self.symptom or not (has_gap or chance):
            return
        if alert and alert.code == VALIDATION:
            self._bear_out(run, VALIDATION, f"{seen}, which is worse than before training.", 1, is_proven=True)
        elif not chance.is_beaten_by(best, 2 * NEAR) if chance else best > curve.start - curve.gain / 10:
            reference = "chance" if chance else "the loss before training"
            # With no gap, training has not learned either, and a cause must explain both.
            symptom = VALIDATION if has_gap else BOTH
            if has_gap or (curve.is_flat and not self._is_explained(run, curve)):
                self._bear_out(run, symptom, f"{seen}, which is hardly better than {reference}, if at all.", 1)

    def gather(self, run: Run, curve: Curve) -> None:
        """Keeps this step's batches, and examines the symptom once there are enough, or the run is ending."""
        with best_effort(_BROKEN):
            for batch in run.batches if run.step > self._step else ():
                self._batches.append(batch._replace(data=batches.to_device(batch.copy().data, torch.device("cpu"))))
                self._bytes += sum(t.numel() * t.element_size() for t in batches.tensors(batch.data).values())
        self._step = run.step
        is_full = not 0 < len(self._batches) < _BATCHES[self.symptom] or self._bytes > _MAX_BYTES
        if is_full or run.stopping or run.step >= (run.total_steps or math.inf):
            symptom, kept = self.symptom, self._batches
            self.symptom, self._batches, self._bytes = "", [], 0
            self._notices.given.append(f"examined {symptom}")
            if kept and not (symptom == STALL and self._is_explained(run, curve)):
                self._examine(run, curve, symptom, kept)

    def _begin(self, run: Run, curve: Curve, symptom: str, seen: str) -> None:
        if self.symptom or f"examined {symptom}" in self._notices.given or _is_silenced(run, symptom):
            return
        size = sum(parameter.nbytes for parameter in run.model.parameters())
        has_room = size <= MAX_RERUN_BYTES and _HEADROOM * size < read_memory().available
        if has_room and "preflight-left-trace" not in self._notices.preflight:
            self.symptom, self._seen, self._step = symptom, seen, run.step - 1
            self.gather(run, curve)
        else:
            self._notices.given.append(f"examined {symptom}")
            if symptom == STALL and self._earlier.is_at_chance(curve.level):
                self._notices.given.append(f"{_AT_CHANCE}{curve.level}")

    def _examine(self, run: Run, curve: Curve, symptom: str, kept: list[Batch]) -> None:
        from trainkit.babysitter.experiments import examine  # here, since it loads preflight

        suspects = self._earlier.suspects(symptom)
        verdict = Verdict(at_chance=symptom == STALL and self._earlier.is_at_chance(curve.level))
        with best_effort(_BROKEN):
            examine(run, curve, symptom, kept, suspects, verdict)
        if stop_requested():  # it was cut short, so the resumed run tries again
            self._notices.given.remove(f"examined {symptom}")
            return
        self._notices.given += [f"cleared {code}" for code in verdict.cleared] + [_FUTILE] * verdict.is_futile
        began = stuck_since(curve) if symptom == STALL else run.step
        for finding in verdict.findings:
            if finding.severity != "info":
                self._warn(run, finding, self._seen, began)
            elif all(finding.code != suspect.code for suspect in suspects):
                self._notices.report(run, replace(finding, step=began))
        if symptom == SETBACK and not verdict.findings and _has_setback(curve):
            self._bear_out(run, SETBACK, self._seen, began, is_proven=True)
        if verdict.at_chance:
            self._notices.given.append(f"{_AT_CHANCE}{curve.level}")
            if not self._is_explained(run, curve):
                self._bear_out(run, STALL, self._seen, began)

    def _is_explained(self, run: Run, curve: Curve) -> bool:
        notices = self._notices
        by_preflight = any(can_cause(code, STALL) for code in notices.preflight)
        # Experiments would name an alert that the user has silenced again, under another code.
        silenced = (CODES.get(code) for code in run.config.checks.ignore if code in notices.given)
        is_known = any(code and code.severity != "info" and code.about_learning for code in silenced)
        return by_preflight or is_known or (bool(notices.cause) and stuck_since(curve) <= notices.explains_until)

    def _bear_out(self, run: Run, symptom: str, seen: str, began: int, is_proven: bool = False) -> None:
        """Once the symptom has lasted, or is proven, the first suspect that is not cleared becomes a warning."""
        given = self._notices.given
        if _is_silenced(run, symptom):
            return
        if (run.step < _lasting(run) and not is_proven) or (note := f"weighed the suspects for {symptom}") in given:
            return
        given.append(note)
        is_short = run.step < _SHORT_RUN and run.epoch <= _FEW_EPOCHS and _FUTILE not in given
        excused = [*run.config.checks.ignore, *([TOO_SLOW] if is_short else [])]
        suspects = (finding for finding in self._earlier.suspects(symptom) if finding.code not in excused)
        if suspect := next((finding for finding in suspects if f"cleared {finding.code}" not in given), None):
            meaning = CODES[suspect.code].means.partition(". ")[0].removesuffix(".")
            self._warn(run, suspect, f"{seen} That points to this cause: {meaning}.", began)

    def _warn(self, run: Run, finding: Finding, seen: str, began: int) -> None:
        """Never an error, so it ends only a strict run."""
        if finding.code in self._notices.preflight:
            return
        if finding.code in self._notices.given:  # as `info`
            self._notices.given.remove(finding.code)
        finding = replace(finding, severity="warning", message=f"{finding.message} {seen}", step=began)
        self._notices.report_cause(run, finding)


def _is_silenced(run: Run, symptom: str) -> bool:
    """Whoever has silenced a symptom does not want it back under the code of its cause."""
    return any(code in run.config.checks.ignore for code in codes_of(symptom))


def _has_setback(curve: Curve) -> bool:
    """Whether the loss has been well above its best for a while."""
    if not curve.has_learned or curve.is_uninformative or len(curve.levels) < 8:
        return False
    limit = curve.best + max(2 * curve.noise_at_best, 0.25 * abs(curve.best), 0.04 * curve.gain)
    return min(values_since(curve.levels, curve.levels[-1][0] - _MIN_STEPS / 2)) > limit


def _rate_cycles(run: Run, curve: Curve) -> bool:
    """Such a schedule raises the loss on purpose."""
    top = curve.rates.index(max(curve.rates))
    has_fallen_before = any(before > after for before, after in pairwise(curve.rates[: top + 1]))
    rises_again = any(before < after for before, after in pairwise(curve.rates[top:]))
    return has_fallen_before or rises_again or any("max_lr" in group for group in run.optimizer.param_groups)


def _lasting(run: Run, epochs: int = 0) -> float:
    """The step from which a symptom has lasted. A long run may be given this many epochs."""
    least, most = _LASTING_STEPS
    most = max(most, epochs * (run.steps_per_epoch or 0))
    return min(max(_LASTING_SHARE * (run.total_steps or math.inf), least), most)
