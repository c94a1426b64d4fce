"""Decides whether one finding really explains another: by trying its cure, or else by the data's flow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainkit.analysis.graph import Op
from trainkit.analysis.places import lies_in
from trainkit.engine import Program
from trainkit.findings import CODES, POOR_FIT, Finding, Rule, listed, logger, share_samples
from trainkit.preflight import Lab, OutOfTime
from trainkit.preflight.phases import split


class Finder(NamedTuple):
    """The check that gave a finding, and the Lab that it had."""

    rule: Rule
    lab: Lab


def find_cause(finders: Mapping[int, Finder], symptom: Finding, suspects: list[Finding]) -> Finding | None:
    """The suspect that explains the symptom, by the best evidence at hand: samples, a cure, or else its place.

    `finders` goes by the finding's id.
    """
    lab = finders[id(symptom)].lab
    if shared := next((suspect for suspect in suspects if share_samples(suspect, symptom)), None):
        return shared  # the step was seen to pass without those samples
    # A repeated scan would read the data as it is, and an `info` is not worth an experiment.
    testable = symptom.severity != "info" and symptom.stage != "data scan"
    curable = [suspect for suspect in suspects if testable and CODES[suspect.code].cure]
    needs_cure = symptom.severity == "error" or CODES[symptom.code].stands_alone
    try:
        # Each cure alone, and then all together, for a symptom that has several causes.
        for tried in [*([suspect] for suspect in curable), *([curable] if len(curable) > 1 else [])]:
            if _goes_away(lab, finders, symptom, tried):
                return tried[0]
        # A cure that works and leaves the symptom clears its suspect. One that does not work shows nothing.
        cleared = [s for s in curable if s.stage == "data scan" or needs_cure or _goes_away(lab, finders, s, [s])]
    except (Exception, OutOfTime):  # with no verdict, only an error is too grave to leave to the data's flow
        logger.debug("A cure could not be tried", exc_info=True)
        needs_cure = symptom.severity == "error"
        cleared = curable if needs_cure else []
    for suspect in suspects:
        same_place = not set(suspect.where).isdisjoint(symptom.where)
        same_pass = lab is lab.whole or finders[id(suspect)].lab in (lab, lab.whole)
        if suspect not in cleared and (same_place or (not needs_cure and same_pass and _linked(lab, suspect, symptom))):
            return suspect
    return None


def _goes_away(lab: Lab, finders: Mapping[int, Finder], symptom: Finding, causes: Sequence[Finding]) -> bool:
    """Repeats the check that found the symptom, with the causes undone."""

    def start_cured() -> Program:
        lab.reset()
        program = lab.whole.program
        for cause in causes:
            program = CODES[cause.code].cure(program, cause.where)  # type: ignore[misc]
        return program

    cured = Lab(lab.whole.step.alone(phases=start_cured().phases), lab.span, start_cured, lab.budget)
    cured.precision = lab.precision
    split(cured)
    cured.sampled, cured.adds_metrics = lab.whole.sampled, lab.adds_metrics
    if lab is not lab.whole:
        cured = cured.phases[lab.whole.phases.index(lab)]
    if symptom.stage != "overfit sweep":  # some checks are only as severe as the sweep's verdict
        cured.learns = lab.learns
    found = [f for f in cured.run(finders[id(symptom)].rule) if isinstance(f, Finding) and f.severity != "info"]
    if cured.blocker or any(finding.code == symptom.code for finding in found):
        return False
    if symptom.code == "cannot-overfit":  # the sweep can judge the optimizer's settings only now
        undone = {"measured without": listed(cause.code for cause in causes)}
        lab.uncovered += [replace(f, evidence=f.evidence | undone) for f in found if f.code in POOR_FIT]
    return True


def _linked(lab: Lab, one: Finding, other: Finding) -> bool:
    """Whether data flows from the place of one to that of the other. A finding with no place is about the whole."""
    first, second = _ops(lab, one), _ops(lab, other)
    if not first or not second:
        return True
    return not first.isdisjoint(lab.first.descendants(second)) or not second.isdisjoint(lab.first.descendants(first))


def _ops(lab: Lab, finding: Finding) -> set[Op]:
    """The operations that lie where the finding points, or take a field or a parameter that it names."""
    return {
        op
        for op in (lab.first.ops if lab.sampled[0] else ())
        for name in (op.place.module or op.place.location, *(source.label for source in op.inputs))
        if name and lies_in(name, finding.where)
    }
