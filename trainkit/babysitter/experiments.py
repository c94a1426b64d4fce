"""Runs the experiments for a symptom on the current state, in the sandbox, and preflight's checks among them."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainkit.analysis.chance import Chance
from trainkit.babysitter.collapse import NEARLY_CONSTANT, collapse, stuck_at
from trainkit.babysitter.curve import Curve
from trainkit.babysitter.modes import compare_modes
from trainkit.babysitter.one_class import one_class
from trainkit.babysitter.symptoms import ONE_CLASS, SETBACK, STALL, VALIDATION, Verdict, can_cause
from trainkit.babysitter.trials import Trials
from trainkit.callbacks import Run
from trainkit.data import Batch, StreamSource, batches
from trainkit.findings import STAGES, Finding, load
from trainkit.parallel.ranks import Ranks
from trainkit.preflight import Lab, OutOfTime
from trainkit.preflight.budget import Budget
from trainkit.preflight.rates import Span
from trainkit.preflight.stages import run_stages

# The scan needs the loaders, and training does not change what it finds. The trials take the sweep's place.
_NOT_REPEATED = ("data scan", "overfit sweep")
_ONLY_AT_THE_START = ("first-loss-too-high",)


def examine(
    run: Run, curve: Curve, symptom: str, kept: list[Batch], suspects: Sequence[Finding], verdict: Verdict
) -> None:
    """`suspects` are earlier findings that were only `info`."""
    with suppress(OutOfTime), _lab_for(run, kept) as lab:
        if lab is None:
            return
        if symptom == STALL:
            _examine_stall(run, lab, curve, suspects, verdict)
            return
        if symptom == SETBACK:
            rise = curve.level - curve.best
            trials = Trials(lab, Chance(math.inf, rise), curve.peak_rate) if run.world_size == 1 and rise > 0 else None
            verdict.findings = trials.way_back() if trials else []
            return
        if symptom == ONE_CLASS:
            verdict.findings = one_class(lab, may_train=run.world_size == 1)
            return
        with lab.budget.portion(0.5), suppress(OutOfTime):
            verdict.findings = list(compare_modes(lab, curve.gain))
        verdict.findings = _repeat_checks(lab, VALIDATION) or verdict.findings


def _examine_stall(run: Run, lab: Lab, curve: Curve, suspects: Sequence[Finding], verdict: Verdict) -> None:
    """The first experiment that names a cause ends it. A higher rate comes last, since it makes up for many bugs."""
    chance = stuck_at(lab, has_fallen=not curve.is_stuck)
    verdict.at_chance = chance is not None
    if chance is None:
        return
    trials, is_escaping = Trials(lab, chance, curve.peak_rate) if run.world_size == 1 else None, False
    with lab.budget.portion(0.5), suppress(OutOfTime):
        is_escaping = trials.is_escaping() if trials else False
        if trials and not is_escaping:
            verdict.findings = trials.lower_rate() or trials.cures(suspects, verdict.cleared)
    if is_escaping:  # the task is slow to start, or what holds it back is a callback, which no trial runs
        verdict.cleared += [suspect.code for suspect in suspects]
        verdict.findings = collapse(lab)
        return
    verdict.findings = verdict.findings or _repeat_checks(lab, STALL) or collapse(lab)
    if trials and not verdict.findings:
        trials.higher_rate(verdict)
        # An embedding that is normalised has collapsed once all samples point the same way.
        verdict.findings = verdict.findings or ([] if suspects or lab.first.terms else collapse(lab, NEARLY_CONSTANT))


def _repeat_checks(lab: Lab, symptom: str) -> list[Finding]:
    """The warnings that can cause the symptom, from the stages that have such codes."""
    codes = [code for code in load("checks").values() if can_cause(code.name, symptom)]
    stages = [stage for stage in STAGES if stage not in _NOT_REPEATED and any(code.stage == stage for code in codes)]
    lab.budget.reserved = lab.budget.left / 3
    _, causes, _ = run_stages(lab, stages)
    lab.budget.reserved = 0
    lab.budget.begin("experiments", 1)
    return [
        replace(finding, samples=[])  # they are rows of the copies
        for finding in causes
        if finding.severity != "info" and can_cause(finding.code, symptom) and finding.code not in _ONLY_AT_THE_START
    ]


@contextmanager
def _lab_for(run: Run, kept: list[Batch]) -> Iterator[Lab | None]:
    """A Lab that starts from the current state, and whose only data is `kept`."""
    # The watchdog takes all this for part of a step.
    budget = Budget(min(run.config.checks.budget, (run.config.stall_after or math.inf) / 2))
    budget.owner, budget.stage = "Babysitter", "experiments"
    with run.sandboxed() as sandboxed, warnings.catch_warnings(action="ignore"):
        if sandboxed is None:
            yield None
            return
        step, snapshot = sandboxed
        source = StreamSource([batch.data for batch in kept], Ranks(step.device), step.seed, "train")
        source.batch_size = step.program.train.batch_size
        step = step.alone(train=source, vals={}, schedulers=(), metrics={})
        lab = Lab(step, Span(run.steps_per_epoch, run.total_steps, run.step, run.epoch - 1), snapshot.restore, budget)
        with nullcontext() if run.world_size == 1 else _NoBackward():
            batch = kept[0].copy()
            with budget.spend("forward", lab.sampler.size(batch)):
                snapshot.copy_what_numpy_writes(lambda: step.forward(kept[0].copy()))
                step.forward(batch)
            # A step that writes to its batch has already done so to these, so they are not what it should get.
            is_usable = batches.digest(batch.data) == batches.digest(kept[0].data)
            with lab.precision.full():
                # The first passes show whether the program can run in float32.
                yield lab if is_usable and lab.passes else None


class _NoBackward(TorchFunctionMode):
    """On several ranks the experiments keep to forward passes, since all the others wait for them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.backward, torch.autograd.backward):
            raise OutOfTime  # which ends a check with no verdict
        return function(*args, **(kwargs or {}))
