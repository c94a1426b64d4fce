"""Runs the registered checks, stage by stage and in a sandbox, and keeps the causes among what they find."""

import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from trainkit.preflight.evidence import Finder, find_cause
from trainkit.preflight.lab import Lab
from trainkit.preflight.phases import labs_for, named_by_phase, split
from trainkit.preflight.rates import Span
from trainkit.preflight.read_ahead import ReadAhead
from trainkit.preflight.results import Note, Results, stage_of, with_status
from trainkit.preflight.witness import Witness
from trainkit.storage.optimizers import unsharded


def run_preflight(
    step: Step,
    planned: tuple[int | None, int | None] = (None, None),
    only: Collection[str] = STAGES,
    has_callbacks: bool = False,
    adds_metrics: bool = False,
    done: tuple[int, int] = (0, 0),
    **options: Any,
) -> Report:
    """`planned` is the steps in an epoch and in the whole run, where they are known. `options` are a tool's.

    `done` is the steps and the epochs before a resume. `adds_metrics` is whether a callback may add to a validation's.
    """
    policy, names = step.config.checks, [name for name in STAGES if name in only]
    metrics = {f"metrics[{name!r}]": metric for name, metric in step.program.metrics.items()}
    with (
        unsharded(step.program.optimizer),
        sandbox(step_objects(step) | metrics) as snapshot,
        ExitStack() as stack,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # verify_step reports the real step's; experiments cause others
        streams = [source for source in step.program.sources if isinstance(source, StreamSource)]
        read_ahead = [stack.enter_context(ReadAhead(stream, step, snapshot, has_callbacks)) for stream in streams]
        lab = Lab(step.alone(), Span(*planned, *done), snapshot.restore, Budget(policy.budget))
        lab.has_callbacks, lab.adds_metrics, lab.options = has_callbacks, adds_metrics, options
        lab.blocks = step.strategy.blocks
        split(lab)
        witness = Witness(lab, snapshot)
        _unless_broken(witness.before)
        stages, causes, explained = run_stages(lab, names)
        trace = _unless_broken(witness.after)
    traces = [trace] if trace else [finding for stream in read_ahead for finding in stream.findings()]
    findings = apply_policy([*causes, *lab.uncovered, *traces], policy)
    stages = [with_status(stage, findings, apply_policy(_causes_for(stage, explained), policy)) for stage in stages]
    return Report(stages, sorted(findings, key=lambda f: ("error", "warning", "info").index(f.severity)))


def run_stages(lab: Lab, names: Sequence[str]) -> tuple[list[Stage], list[Finding], list[tuple[Finding, Finding]]]:
    """Returns the stages, the causes that they found, and each symptom that was left out, with its cause."""
    costs = [sum(rule.cost for rule in rules(name)) for name in names]
    stages, found = [], list[tuple[Finding, Finder]]()
    for number, name in enumerate(names):
        lab.budget.begin(name, costs[number] / sum(costs[number:]))
        stages.append(_run_stage(lab, name, found))
    lab.budget.begin("ranking the causes", 1)
    finders = {id(finding): finder for finding, finder in found}
    causes, explained = explain_away(
        # A silenced finding explains nothing, so its symptoms come back.
        [finding for finding, _ in found if finding.code not in lab.config.checks.ignore],
        partial(find_cause, finders),
    )
    return stages, causes, explained


def _unless_broken(work: Callable[[], Finding | None]) -> Finding | None:
    """A program that is too broken for the witness gets its findings from the checks."""
    try:
        return work()
    except SettingsError:
        raise
    except Exception:
        logger.debug("The steps before and after preflight could not be compared", exc_info=True)
        return None


def _run_stage(lab: Lab, name: str, found: list[tuple[Finding, Finder]]) -> Stage:
    """Adds the stage's findings to `found`."""
    runnable = [rule for rule in rules(name) if not (rule.needs_step and lab.blocker)]
    if not runnable:
        return Stage(name, "skipped", f"needs a working step, but {lab.blocker}")
    started, notes = time.monotonic(), list[Note]()
    by_rule: dict[Rule, list[tuple[Finding, Lab]]] = {rule: [] for rule in runnable}
    labs = [each for each in dict.fromkeys([lab, *lab.phases]) if any(each in labs_for(r, lab) for r in runnable)]
    for number, each in enumerate(labs):
        if each is not lab and lab.blocker:  # a phase that fails may leave the next without its input
            break
        with lab.budget.portion(1 / (len(labs) - number)):
            results = [(r, result) for r in runnable if each in labs_for(r, lab) for result in _results(r, each)]
        notes += _under_name([result for _, result in results if isinstance(result, Note)], each.phase_name)
        for rule, result in results:
            if isinstance(result, Finding):
                by_rule[rule].append((replace(result, stage=name), each))
        if each.blocker and not lab.blocker:
            lab.blocker = f"in phase {each.phase_name}, {each.blocker}"
    found += [(f, Finder(rule, each)) for rule, own in by_rule.items() for f, each in named_by_phase(own)]
    return stage_of(name, notes, started)


def _results(rule: Rule, lab: Lab) -> Results:
    try:
        yield from lab.run(rule)
    except OutOfTime:
        yield Note("out of time: raise checks.budget", inconclusive=True)
    except SettingsError:
        raise
    except Exception as error:  # a bug in a check must not end the user's training
        problem = f"{rule.function.__name__} could not run"
        logger.debug(problem, exc_info=True)
        yield Note(f"{problem}: {type(error).__name__}: {error}", inconclusive=True)


def _under_name(notes: list[Note], phase: str) -> list[Note]:
    """One phase's part of the stage's line."""
    summary = ", ".join(dict.fromkeys(note.summary for note in notes if note.summary))
    return [Note(f"{phase}: {summary}"), *(replace(n, summary="") for n in notes)] if phase and summary else notes


def _causes_for(stage: Stage, explained: Iterable[tuple[Finding, Finding]]) -> Iterator[Finding]:
    """The causes, found by other stages, of the trouble that this one saw. A sweep that fails is always trouble."""
    for symptom, cause in explained:
        if symptom.stage == stage.name != cause.stage and (
            symptom.severity != "info" or symptom.code == "cannot-overfit"
        ):
            yield cause
