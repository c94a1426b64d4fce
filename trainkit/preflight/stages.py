"""Runs the stages in order, on scratch state."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.checks.data import inspection
from trainkit.checks.gradients.flow import check_flow
from trainkit.checks.gradients.frozen import check_frozen
from trainkit.checks.loss.arguments import check_losses
from trainkit.checks.loss.broadcasting import check_broadcasting
from trainkit.checks.loss.first_loss import check_first_loss
from trainkit.checks.loss.terms import check_sampling, check_summands
from trainkit.checks.model.causality import check_causality
from trainkit.checks.model.depth import check_nonlinearity, check_signal
from trainkit.checks.model.mixing import check_mixing
from trainkit.checks.model.modes import check_eval_mode, check_train_mode
from trainkit.checks.model.symmetry import check_symmetry
from trainkit.checks.model.units import check_units
from trainkit.checks.optimization.overfit import check_overfit
from trainkit.checks.optimization.resuming import check_resume
from trainkit.checks.optimization.schedule import check_schedule
from trainkit.checks.optimization.verify import verify_step
from trainkit.engine.step import Step
from trainkit.findings import Finding, Report, SettingsError, Stage, StageStatus
from trainkit.findings.causes import explain_away
from trainkit.findings.console import logger
from trainkit.findings.journal import apply_policy
from trainkit.preflight.budget import Budget, OutOfTime
from trainkit.preflight.lab import Lab, Note, Results
from trainkit.preflight.scan.scanner import scan_data


class Plan(NamedTuple):
    name: str
    checks: Sequence[Callable[[Lab], Results]]
    weight: float  # its share of the budget
    needs_step: bool = True


def _scan_data(lab: Lab) -> Results:
    term = lab.first.main if lab.sampled[0] else None
    lab.reset()
    stage, findings = scan_data(
        lab.program.train, lab.program.val, seconds=lab.budget.left,
        classes=term.classes if term and term.has_labels else None,
        tolerate_bad=lab.config.on_failure == "skip", step=lab.step,
    )  # fmt: skip
    yield Note(stage.summary, stage.details, inconclusive=stage.status in ("inconclusive", "skipped"))
    yield from findings


_INSPECTION = (
    inspection.inspect_fields, inspection.check_labels, inspection.check_other_batches,
    inspection.check_last_batch, inspection.check_validation_batches,
)  # fmt: skip
_MODEL = (
    check_signal, check_nonlinearity, check_train_mode, check_eval_mode, check_mixing, check_causality,
    check_symmetry,
)  # fmt: skip
STAGES = (
    Plan("batch inspection", _INSPECTION, 5),
    Plan("verify_step", (verify_step, check_losses, check_summands, check_broadcasting, check_first_loss), 3),
    Plan("overfit sweep", (check_overfit,), 5),
    Plan("check_flow", (check_flow, check_sampling, check_frozen), 1.5),
    Plan("dead neurons", (check_units,), 0.5),
    Plan("data scan", (_scan_data,), 1.5, needs_step=False),
    Plan("model", _MODEL, 1.5),
    Plan("schedule", (check_schedule,), 0.1, needs_step=False),
    Plan("resume", (check_resume,), 2),
)


def run_preflight(
    step: Step,
    planned: tuple[int | None, int | None] = (None, None),
    only: Collection[str] | None = None,
    has_callbacks: bool = False,
) -> Report:
    return _run([plan for plan in STAGES if only is None or plan.name in only], step, planned, has_callbacks)


def run_sweep(step: Step, **options: Any) -> Report:
    """The overfit sweep alone, with the options of `check_overfit`."""
    plan = Plan("overfit sweep", (functools.partial(check_overfit, **options),), 1)
    return _run([plan], step, (None, None))


def _run(
    plans: Sequence[Plan], step: Step,
    planned: tuple[int | None, int | None], has_callbacks: bool = False,
) -> Report:  # fmt: skip
    config = step.config
    budget, stages, found = Budget(config.checks.budget), [], []
    with sandbox(step_objects(step)) as snapshot, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # verify_step reports the real step's; experiments cause others
        lab = Lab(step.alone(), planned, snapshot.restore, budget)
        lab.has_callbacks = has_callbacks
        for number, plan in enumerate(plans):
            budget.begin(plan.name, plan.weight / sum(later.weight for later in plans[number:]))
            stage, findings = _run_stage(lab, plan)
            stages.append(stage)
            found += findings
    causes, explained = explain_away(found)
    findings = apply_policy(causes, config.checks)
    judged = [_judged(stage, findings, apply_policy(explained.get(stage.name, []), config.checks)) for stage in stages]
    return Report(judged, sorted(findings, key=lambda f: ("error", "warning", "info").index(f.severity)))


def _run_stage(lab: Lab, plan: Plan) -> tuple[Stage, list[Finding]]:
    if plan.needs_step and lab.blocker:
        return Stage(plan.name, "skipped", f"needs a working step, but {lab.blocker}"), []
    started = time.monotonic()
    notes: list[Note] = []
    findings: list[Finding] = []
    for check in plan.checks:
        try:
            for result in check(lab):
                if isinstance(result, Note):
                    notes.append(result)
                else:
                    findings.append(result)
        except OutOfTime:
            notes.append(Note("out of time: raise checks.budget", inconclusive=True))
        except SettingsError:
            raise
        except Exception as error:  # a bug in a check must not end the user's training
            name = getattr(check, "__name__", plan.name)
            logger.debug("%s could not run", name, exc_info=True)
            notes.append(Note(f"{name} could not run: {type(error).__name__}: {error}", inconclusive=True))
    summary = "; ".join(dict.fromkeys(note.summary for note in notes if note.summary))
    details = {key: value for note in notes for key, value in note.details.items()}
    status: StageStatus = "inconclusive" if any(note.inconclusive for note in notes) else "passed"
    return Stage(plan.name, status, summary, time.monotonic() - started, details), findings


def _judged(stage: Stage, findings: Sequence[Finding], elsewhere: Sequence[Finding]) -> Stage:
    """`elsewhere` has the causes, found by other stages, of what this one saw."""
    severities = {finding.severity for finding in (*elsewhere, *(f for f in findings if f.stage == stage.name))}
    status = "failed" if "error" in severities else "warning" if "warning" in severities else stage.status
    pointers = [f"see {code}" for code in dict.fromkeys(finding.code for finding in elsewhere)]
    return replace(stage, status=status, summary="; ".join(filter(None, [stage.summary, *pointers])))
