"""A Lab for each phase of a program, such as a GAN's, in which a check sees one loss and its optimizers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from trainkit.data import Batch
from trainkit.engine import evaluating
from trainkit.findings import Finding, Rule, listed
from trainkit.preflight.lab import Lab
from trainkit.preflight.rates import Rates

_F = TypeVar("_F", bound=Callable[..., Any])
_WHOLE: set[Callable[..., Any]] = set()


def whole_program(check: _F) -> _F:
    """Marks a check that runs once, on all phases together. Any other runs once for each."""
    _WHOLE.add(check)
    return check


def labs_for(rule: Rule, lab: Lab) -> list[Lab]:
    return [lab] if rule.function in _WHOLE else lab.phases


class PhaseLab(Lab):
    """The phases before this one always run first, since they may leave it something, such as the fake images."""

    def __init__(self, whole: Lab, number: int) -> None:
        vars(self).update(vars(whole))
        every = whole.program.phases
        self.phases, self.prefix, self._number = [self], every[number].prefix, number
        self.step = whole.step.alone(phases=[every[number]], metrics={})
        self.program = self.step.program
        self.scratch = whole.scratch.alone(phases=every[: number + 1])
        self._earlier = whole.scratch.alone(phases=every[:number]) if number else None
        self._later = whole.scratch.alone(phases=every[number + 1 :]) if every[number + 1 :] else None
        self.foreign = set(whole.program.optimized) - set(self.program.optimized)
        self.names = {parameter: name for parameter, name in whole.names.items() if parameter not in self.foreign}

    @cached_property
    def sampled(self) -> tuple[list[Batch], Batch | None]:
        """Less those on which an earlier phase fails, as long as any are left."""
        (batches, last), earlier = self.whole.sampled, self.whole.phases[: self._number]
        failed = {id(trace.batch) for phase in earlier for trace in phase.passes if trace.error}
        return [batch for batch in batches if id(batch) not in failed] or batches, last

    @cached_property
    def rates(self) -> Rates:
        return self.whole.rates

    def lead_up(self, window: Sequence[Batch], in_eval: bool = False, update: bool = False) -> None:
        if self._earlier is None:
            return
        with suppress(Exception):  # that phase's own checks report it
            if not in_eval:
                self._earlier.run([batch.copy() for batch in window], update=update)
                return
            with evaluating(self.model):
                for phase in self._earlier.program.phases:
                    self._earlier.forward(window[0].copy(), phase=phase)

    def finish_step(self, window: Sequence[Batch]) -> None:
        if self._later is not None:
            self.take_step(window, self._later)


def split(lab: Lab) -> Lab:
    """Gives a new Lab its `phases`, if its program has several."""
    if len(lab.program.phases) > 1:
        lab.phases = [PhaseLab(lab, number) for number in range(len(lab.program.phases))]
    return lab


def named_by_phase(found: Sequence[tuple[Finding, Lab]]) -> list[tuple[Finding, Lab]]:
    """Says in each finding which phase it is about. What several phases meet, as in a shared layer, is one finding."""
    groups: list[list[tuple[Finding, Lab]]] = []
    for finding, lab in found:
        if (group := next((group for group in groups if _repeats(finding, lab, *group[0])), None)) is None:
            groups.append(group := [])
        group.append((finding, lab))
    named = []
    for group in groups:
        finding, lab = max(group, key=lambda pair: ("info", "warning", "error").index(pair[0].severity))
        names = list(dict.fromkeys(name for f, own in group if (name := f.evidence.get("phase") or own.phase_name)))
        if names:
            finding = replace(
                finding,
                message=f"Phase{'s' * (len(names) > 1)} {listed(names)}: {finding.message}",
                where=list(dict.fromkeys(place for f, _ in group for place in f.where)),
                evidence=finding.evidence | {"phase": listed(names)},
            )
        named.append((finding, lab))
    return named


def _repeats(finding: Finding, lab: Lab, earlier: Finding, earlier_lab: Lab) -> bool:
    alike = finding.message == earlier.message or (bool(finding.where) and finding.where == earlier.where)
    return alike and finding.code == earlier.code and lab is not earlier_lab
