"""Runs the registered checks, stage by stage and in a sandbox, and keeps the causes among what they find."""

import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.data import StreamSource
from trainkit.engine import Step
from trainkit.findings import (
    STAGES,
    Finding,
    Report,
    Rule,
    SettingsError,
    Stage,
    apply_policy,
    explain_away,
    logger,
    rules,
)
from trainkit.preflight.budget import Budget, OutOfTime
from trainkit.preflight.evidence import find_cause
from trainkit.preflight.lab import Lab
from trainkit.preflight.read_ahead import ReadAhead
from trainkit.preflight.results import Note, stage_of, with_status
from trainkit.preflight.witness import Witness
from trainkit.storage.optimizers import unsharded


def run_preflight(
    step: Step,
    planned: tuple[int | None, int | None] = (None, None),
    only: Collection[str] = STAGES,
    has_callbacks: bool = False,
    **options: Any,
) -> Report:
    """`planned` is the steps in an epoch and in the whole run, where they are known. `options` are a tool's."""
    policy, names = step.config.checks, [name for name in STAGES if name in only]
    costs = [sum(rule.cost for rule in rules(name)) for name in names]
    stages, found = [], list[tuple[Finding, Rule]]()
    with (
        unsharded(step.program.optimizer),
        sandbox(step_objects(step)) as snapshot,
        ExitStack() as stack,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # verify_step reports the real step's; experiments cause others
        streams = [source for source in step.program.sources if isinstance(source, StreamSource)]
        read_ahead = [stack.enter_context(ReadAhead(stream, step, snapshot, has_callbacks)) for stream in streams]
        lab = Lab(step.alone(), planned, snapshot.restore, Budget(policy.budget))
        lab.has_callbacks, lab.options = has_callbacks, options
        witness = Witness(lab, snapshot)
        _unless_broken(witness.before)
        for number, name in enumerate(names):
            lab.budget.begin(name, costs[number] / sum(costs[number:]))
            stages.append(_run_stage(lab, name, found))
        lab.budget.begin("ranking the causes", 1)
        finders = {id(finding): rule for finding, rule in found}
        causes, explained = explain_away(
            # A silenced finding explains nothing, so its symptoms come back.
            [finding for finding, _ in found if finding.code not in policy.ignore],
            partial(find_cause, lab, finders),
        )
        trace = _unless_broken(witness.after)
    traces = [trace] if trace else [finding for stream in read_ahead for finding in stream.findings()]
    findings = apply_policy([*causes, *lab.uncovered, *traces], policy)
    stages = [with_status(stage, findings, apply_policy(_causes_for(stage, explained), policy)) for stage in stages]
    return Report(stages, sorted(findings, key=lambda f: ("error", "warning", "info").index(f.severity)))


def _unless_broken(work: Callable[[], Finding | None]) -> Finding | None:
    """A program that is too broken for the witness gets its findings from the checks."""
    try:
        return work()
    except SettingsError:
        raise
    except Exception:
        logger.debug("The steps before and after preflight could not be compared", exc_info=True)
        return None


def _run_stage(lab: Lab, name: str, found: list[tuple[Finding, Rule]]) -> Stage:
    """Adds the stage's findings to `found`."""
    runnable = [rule for rule in rules(name) if not (rule.needs_step and lab.blocker)]
    if not runnable:
        return Stage(name, "skipped", f"needs a working step, but {lab.blocker}")
    started, notes = time.monotonic(), list[Note]()
    for rule in runnable:
        try:
            for result in rule.function(lab):
                if isinstance(result, Note):
                    notes.append(result)
                else:
                    found.append((replace(result, stage=name), rule))
        except OutOfTime:
            notes.append(Note("out of time: raise checks.budget", inconclusive=True))
        except SettingsError:
            raise
        except Exception as error:  # a bug in a check must not end the user's training
            problem = f"{rule.function.__name__} could not run"
            logger.debug(problem, exc_info=True)
            notes.append(Note(f"{problem}: {type(error).__name__}: {error}", inconclusive=True))
    return stage_of(name, notes, started)


def _causes_for(stage: Stage, explained: Iterable[tuple[Finding, Finding]]) -> Iterator[Finding]:
    """The causes, found by other stages, of the trouble that this one saw. A sweep that fails is always trouble."""
    for symptom, cause in explained:
        if symptom.stage == stage.name != cause.stage and (
            symptom.severity != "info" or symptom.code == "cannot-overfit"
        ):
            yield cause
