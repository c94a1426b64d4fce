"""The overfit sweep: can the model memorise 1, 2, 4, 8 and 16 samples, and 1% of the data?"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainkit.analysis.observation import Observation
from trainkit.checks.optimization.settings import diagnose
from trainkit.data import Batch, length
from trainkit.engine import accuracy, evaluating, to_floats
from trainkit.findings import Code, Finding, SettingsError, check, listed
from trainkit.preflight import Fit, Goal, Lab, Note, OutOfTime, Results, Row, fit, whole_program

_SIZES = (1, 2, 4, 8, 16)
_EPOCHS = 100
_MAX_OPERATIONS = 6000  # limits a run of several batches; unlike seconds, it is the same on any machine


CANNOT_OVERFIT = Code(
    "cannot-overfit",
    severity="warning",
    stage="overfit sweep",
    means="the model cannot memorise a few samples, and no other cause was found.",
    measured="training on a few samples fails, as does a trial of up to 100 steps on real batches, and no other "
    "learning rate or weight decay helps. It is a warning if every run on two or more samples closed under 10% of the "
    "gap to a perfect loss, or moved a custom loss by under 1%. Otherwise it is `info`.",
    fix="check that the input reaches the output, and that the output can take the targets' values.",
    limits="a loss with fresh noise in every step, or with an unknown floor, may fall too slowly to show.",
)


class Run(NamedTuple):
    samples: int
    batch_size: int
    fit: Fit
    curve: list[float]  # the chosen metric after each epoch


@check("overfit sweep", cost=5)
@whole_program
def check_overfit(lab: Lab) -> Results:
    if len(lab.phases) > 1:
        yield Note("it needs one loss that should fall, and phases may work against each other", skipped=True)
        return
    runs, out_of_time = [], False
    try:
        for run in sweep(lab, **lab.options):
            runs.append(run)
    except OutOfTime:
        out_of_time = True
    records = [
        {"samples": run.samples, "batch_size": run.batch_size, "verdict": run.fit.verdict, "losses": run.curve}
        for run in runs
    ]
    failed = next((run for run in runs if not _succeeds(run.fit) and run.fit.verdict != "inconclusive"), None)
    if any(run.samples > 2 and _succeeds(run.fit) for run in runs):
        lab.learns = True
    yield Note(_summary(runs, out_of_time), {"runs": records}, inconclusive=out_of_time or not lab.learns)
    if out_of_time:
        return
    if found := list(diagnose(lab, failed is not None)):
        yield from found
    elif failed and lab.learns is False:
        yield _cannot_overfit(lab, failed, runs)


def sweep(lab: Lab, batch_size: int | None = None, epochs: int = 1, metric: str = "loss") -> Iterator[Run]:
    affordable = _MAX_OPERATIONS // (len(lab.first.ops) + 10)  # in steps; 10 stands for a step's fixed cost
    traced: dict[int, Observation] = {}
    singles_fail, count = False, 0
    # The final None falls back on a real batch, if the step accepted none of the small ones.
    for batches in itertools.chain(_plans(lab, batch_size or lab.batch_size), [None]):
        if batches is None and count:
            return
        batches = batches or [lab.first.batch]
        sizes = [lab.sampler.size(batch) for batch in batches]
        if singles_fail and max(sizes) == 1:  # more samples, one at a time, would only fail again
            continue
        passes = [traced.get(id(b)) or traced.setdefault(id(b), lab.observe(b, whole=True)) for b in batches[:16]]
        if any(trace.error for trace in passes) or (goal := Goal.of(passes)).gap <= 1e-6 * abs(goal.initial):
            continue  # the step fails on these batches, or they leave nothing to learn
        curve: list[float] = []
        steps = lab.train_on([[batch] for batch in batches])
        if metric != "loss":
            steps = _with_metric(lab, steps, batches, metric, curve)
        max_epochs = _EPOCHS if len(batches) == 1 else min(_EPOCHS, max(affordable, _EPOCHS // 2) // len(batches))
        result = fit(steps, goal, len(batches), epochs * max_epochs)
        if isinstance(result.error, SettingsError):
            raise result.error
        yield Run(sum(sizes), max(sizes), result, result.losses if metric == "loss" else curve)
        count += 1
        if result.out_of_time:
            raise OutOfTime
        singles_fail = not _succeeds(result) and (sum(sizes) > 1 or result.verdict == "diverges")


def _plans(lab: Lab, batch_size: int) -> Iterator[list[Batch]]:
    """The batches of each run."""
    rows = _balanced_rows(lab)
    sizes = sorted({min(size, len(rows)) for size in _SIZES})
    alone = _works_alone(lab, rows[0])
    if alone:
        singles = lab.sampler.group([[row] for row in rows])
        yield from (singles[:size] for size in sizes)
    for size in sizes[1:]:
        if alone and (size < sizes[-1] or size > batch_size):  # then only the largest is also tried as one batch
            continue
        try:
            yield lab.sampler.group([rows[at : min(at + batch_size, size)] for at in range(0, size, batch_size)])
        except RuntimeError:  # a stream's rows that were padded to different lengths
            continue
    one_percent = (length(lab.program.train.dataset) or 0) // 100
    if one_percent > _SIZES[-1] and batch_size > _SIZES[-1]:
        yield lab.sampler.leading(min(one_percent, _EPOCHS // 4 * batch_size), batch_size)


def _balanced_rows(lab: Lab) -> list[Row]:
    """Samples that take turns among the classes, or among the batches where there are no classes."""
    classes: dict[Any, list[Row]] = {}
    for number, trace in enumerate(lab.observations):
        size, term = lab.sampler.size(trace.batch), trace.main
        labels = term.target.flatten().tolist() if term and term.target.numel() == size else [number] * size
        for row, label in enumerate(labels):
            classes.setdefault(label, []).append(Row(trace.batch, row))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*classes.values()))
    return [row for row in turns if row is not None][: _SIZES[-1]]


def _works_alone(lab: Lab, row: Row) -> bool:
    """Whether the step can train on one sample. BatchNorm cannot, nor can a loss that compares samples."""
    if lab.batch_size == 1:
        return True
    if any(op.name == "batch_norm" and op.settings.get("training") for op in lab.first.ops):
        return False
    if lab.first.main is not None and not lab.first.main.labeller.fields:
        return False
    trace = lab.observe(lab.sampler.group([[row]])[0])
    return trace.error is None and abs(trace.value) > 1e-4 * abs(lab.first.value)


def _with_metric(
    lab: Lab, steps: Iterator[float], batches: Sequence[Batch], metric: str, curve: list[float]
) -> Iterator[float]:
    for number, loss in enumerate(steps, 1):
        if number % len(batches) == 0:
            with evaluating(lab.model):
                curve.append(statistics.fmean(_metric(lab, batch, metric) for batch in map(Batch.copy, batches)))
        yield loss


def _metric(lab: Lab, batch: Batch, metric: str) -> float:
    outcome = lab.step.forward(batch)
    if metric in outcome.metrics:
        return to_floats([outcome.metrics[metric]])[0]
    answers = accuracy(lab.program.phases[0].objective, outcome)
    if metric != "accuracy" or answers is None:
        known = ["loss", *(["accuracy"] if answers else []), *outcome.metrics]
        raise SettingsError(f"metric={metric!r}: this step gives only {listed(known, 10)}")
    right, total = to_floats(answers)
    return right / total if total else math.nan


def _succeeds(result: Fit) -> bool:
    return result.verdict == "fits" or (result.verdict == "levels off" and not result.goal.known)


def _summary(runs: list[Run], out_of_time: bool) -> str:
    sizes: dict[str, dict[str, None]] = {}
    for run in runs:
        verdict = "still learning" if run.fit.verdict == "inconclusive" else run.fit.verdict
        repeated = sum(other.samples == run.samples for other in runs) > 1
        size = f"{run.samples} in a batch" if repeated and run.batch_size > 1 else str(run.samples)
        sizes.setdefault(verdict, {})[size] = None
    parts = [f"{verdict}{'' if verdict == 'fits' else ' on'} {listed(found, 8)}" for verdict, found in sizes.items()]
    return "; ".join([*parts, *["out of time"] * out_of_time]) or "the step accepts no small batch"


def _cannot_overfit(lab: Lab, failed: Run, runs: list[Run]) -> Finding:
    """A small model may rightly lack the room for 16 samples, but any model can tell two apart."""
    fits = [run.fit for run in runs if run.samples > 1]
    # A custom loss may be a game between two players, which need not fall. It must still move.
    hopeless = all(each.progress < 0.1 if each.goal.known else abs(each.progress) < 0.01 for each in fits)
    return CANNOT_OVERFIT.finding(
        f"The model cannot fit {failed.samples} sample{'s' * (failed.samples > 1)}, and no setting of the optimizer "
        "that was tried makes it learn" + (": its output does not follow its input." if failed.samples > 1 else "."),
        severity="warning" if hopeless else "info",
        evidence={"first loss": failed.fit.goal.initial, "last loss": failed.fit.final, "floor": failed.fit.goal.floor},
        help="Check that the input reaches the output, and that the output can take the targets' values.",
    )
