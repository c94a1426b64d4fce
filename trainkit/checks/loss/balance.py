"""Every term is heard: a penalty must not keep the model from learning its task."""

import copy
import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.summands import Parts, summands
from trainkit.analysis.terms import Term, bounds
from trainkit.checks.loss.common import LOSS_SYMPTOMS
from trainkit.engine import NonFiniteError
from trainkit.findings import Code, check
from trainkit.preflight import Lab, Results

_LOUDER = 10  # times the task's gradient; below that, nothing is trained
_LEARNED, _NOTHING = 0.25, 0.1  # of the way from ignoring the input to a perfect loss
_ROUND, _ROUNDS, _PATIENCE = 20, 8, 3  # steps between looks; rounds for the task alone; and times as many with all


PENALTY_SWAMPS_TASK = Code(
    "penalty-swamps-task",
    severity="warning",
    stage="check_flow",
    means="a term that needs no target, such as a penalty on the weights or a VAE's KL divergence, is so strong that "
    "the model learns nothing of its task.",
    measured="the term's gradient is over 10 times the task's, on the weights that both reach. Trained on the task "
    "alone, the model gets a quarter of the way from ignoring its input to a perfect loss within 160 steps. With the "
    "whole loss, it gets under 10% of the way in three times as many steps, and at least 160.",
    fix="lower the term's weight, and reduce all terms in the same way: all summed, or all averaged.",
    limits="the term's weight may fall later in the run, or the task may be learned only once the term is small.",
    symptoms=(*LOSS_SYMPTOMS, "dead-units", "no-signal"),
    stands_alone=True,
)


@check("check_flow", cost=1.6)
def check_balance(lab: Lab) -> Results:
    parts = summands(lab.first.loss)
    if lab.phase_name or len(parts) < 2 or len(lab.first.terms) != 1:
        return
    term = lab.first.terms[0]
    reached = set(lab.first.descendants([term.predictor if term.by_hand else term.op]))
    task = [n for n, op in enumerate(parts) if op in reached and term.labeller in op.ancestors()]
    others = [n for n, op in enumerate(parts) if n not in task and op.requires_grad]
    if not task or not others or any(parts[n].fields - term.predictor.fields for n in others):
        return  # another task may rightly count for more
    alone = _with_only(lab, task)
    with suppress(NonFiniteError):
        if (ratio := _gradient_ratio(_with_only(lab, others), alone)) < _LOUDER:
            return
        best = itertools.islice(_progress(alone), _ROUNDS)
        rounds = next((number for number, progress in enumerate(best, 1) if progress >= _LEARNED), None)
        longer = max(_PATIENCE * (rounds or 0), _ROUNDS)
        if rounds and all(progress < _NOTHING for progress in itertools.islice(_progress(lab), longer)):
            penalties = [parts[n] for n in others]
            yield PENALTY_SWAMPS_TASK.finding(
                f"{_describe(penalties)} outweighs the {term.name} term, with {ratio:.0f} times its gradient: the "
                "model learns the task without it, and with it does hardly better than ignoring its input."
                + _reductions(term, penalties),
                where_of(*penalties),
                evidence={"steps to learn it alone": rounds * _ROUND, "steps tried with both": longer * _ROUND},
                help=f"Divide its weight by about {ratio:.0f}, and reduce all terms in the same way.",
            )


def _with_only(lab: Lab, kept: Collection[int]) -> Lab:
    phase, narrowed = lab.program.phases[0], copy.copy(lab)
    objective: Any = Parts(phase.objective, kept)
    narrowed.scratch = lab.scratch.alone(phases=[phase._replace(objective=objective)])
    return narrowed


def _gradient_ratio(loud: Lab, quiet: Lab) -> float:
    norms = []
    for lab in (loud, quiet):
        lab.reset()
        lab.take_step(lab.probe_batches[:1], lab.scratch, update=False)
        norms.append({p: p.grad.float().norm().item() for p in lab.program.optimized if p.grad is not None})
    shared = [p for p, norm in norms[0].items() if norm and p in norms[1]]
    first, second = (math.hypot(*(each[p] for p in shared)) for each in norms)
    return first / second if second else 0.0


def _progress(lab: Lab) -> Iterator[float]:
    """After each round of steps, how far the task's own loss has come."""
    batches = lab.probe_batches
    steps = lab.train_on([[batch] for batch in batches])
    while True:
        for _ in range(_ROUND):
            next(steps)
        terms = [term for batch in batches[:4] for term in lab.observe_as_is(batch).terms]
        floor, chance = (bounds(terms) if terms else None) or (0.0, 0.0)
        yield (chance - statistics.fmean(term.mean for term in terms)) / (chance - floor) if chance > floor else 0.0


def _describe(penalties: Sequence[Op]) -> str:
    return "A regularising term" if any(op.fields for op in penalties) else "A penalty on the weights"


def _reductions(term: Term, penalties: Sequence[Op]) -> str:
    is_summed = any(op.name == "sum" for op in penalties)
    averaged = term.reduction == "mean" and not term.by_hand and math.isclose(term.weight or 0, 1)
    return " It is summed, while the task's term is averaged." if is_summed and averaged else ""
