"""The mean loss and metrics over the validation data, with each sample counted once on any ranks."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data import Batch, Position, Source
from trainkit.engine import stand_ins
from trainkit.engine.counting import sample_axis, sample_count
from trainkit.engine.errors import NonFiniteError
from trainkit.engine.objective import Objective, Outcome
from trainkit.engine.step import Step
from trainkit.engine.totals import Totals, to_floats
from trainkit.findings import Code

NO_VALIDATION_DATA = Code(
    "no-validation-data",
    severity="warning",
    stage="training",
    means="`val_loader` gave no batches, so a validation has no metrics, and a plateau schedule does not step.",
    measured="a validation is empty on all ranks. It is given once.",
    fix="an iterator can be read only once. Pass something that starts again, such as a `DataLoader` or a list.",
    limits="never.",
    about_learning=False,
)


def validate(step: Step, measure: Callable[[Batch], Totals], stopping: Callable[[], bool]) -> Totals | None:
    """`measure` is `evaluate`, with whatever should surround it. Gives None if `stopping` cuts it short on any rank."""
    model, source, strategy = step.program.model, step.program.val, step.strategy
    assert source is not None
    strategy.share_buffers(model)
    own, had_data = Totals(), False
    with evaluating(model), closing(_rounds(source, step.config.val_batches)) as rounds:
        for batches in rounds:
            if strategy.ranks.anywhere(stopping()):
                return None
            if not had_data:
                step.val_axis = strategy.ranks.broadcast(sample_axis(batches[0], source) if batches else None)
            own = Totals.merged([own, *_measure_round(step, batches, measure, listen=not had_data)])
            had_data = True
    if not had_data and strategy.ranks.is_main:
        hint = "An iterator can be read only once. Pass something that starts again, such as a DataLoader."
        step.report_once(NO_VALIDATION_DATA.finding("val_loader gave no batches, so nothing is validated.", help=hint))
    return Totals.merged(strategy.gather(own))


def evaluate(step: Step, batch: Batch) -> Totals:
    """One batch. Call it inside `evaluating`."""
    totals = Totals()
    for phase in step.program.phases:
        outcome = step.forward(batch, "val/model", phase)
        named = {"loss": outcome.loss, **outcome.metrics}
        answers = accuracy(phase.objective, outcome) or ()
        numbers = to_floats([*named.values(), *answers])
        if not math.isfinite(numbers[0]):
            raise NonFiniteError(f"the validation loss is {numbers[0]}")
        rows = sample_count(batch, step.program.val, step.val_axis)
        for name, number in zip(named, numbers, strict=False):
            totals.add(phase.prefix + name, number * rows, rows)
        if answers:
            totals.setdefault(f"{phase.prefix}accuracy", (numbers[-2], numbers[-1]))
    return totals


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


def accuracy(objective: Objective, outcome: Outcome) -> tuple[Tensor, Tensor] | None:
    """Right answers and all answers, if the outcome is a classifier's."""
    scores, target, loss_fn = outcome.output, outcome.target, objective.loss_fn
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor) or not scores.is_floating_point():
        return None
    logits = loss_fn is F.binary_cross_entropy_with_logits or isinstance(loss_fn, nn.BCEWithLogitsLoss)
    if logits or loss_fn is F.binary_cross_entropy or isinstance(loss_fn, nn.BCELoss):
        right = (scores > (0.0 if logits else 0.5)) == (target > 0.5)
        return right.sum(), torch.tensor(right.numel())
    soft = loss_fn is F.cross_entropy or isinstance(loss_fn, nn.CrossEntropyLoss)
    if soft and target.shape == scores.shape and scores.ndim > 1:
        target = target.argmax(1)
    # A model's own loss may shift or transpose sequence labels, so there only plain rows count.
    if scores.ndim < 2 or scores.shape[1] < 2 or (loss_fn is None and scores.ndim > 2):
        return None
    if target.is_floating_point() or target.shape != scores.shape[:1] + scores.shape[2:]:
        return None
    counted = target != getattr(loss_fn, "ignore_index", -100)
    return ((scores.argmax(1) == target) & counted).sum(), counted.sum()


def _rounds(source: Source, most: int | None) -> Generator[list[Batch], None, None]:
    """This rank's batch of each round, if any. Always those of epoch 0, so that validations are comparable."""
    windows_needed = None if most is None else -(-most // source.ranks.size)
    with closing(source.windows(Position(), 1)) as windows:
        for window in itertools.islice(windows, windows_needed):
            yield [batch for batch in window.batches if most is None or batch.number < most]


def _measure_round(
    step: Step, batches: list[Batch], measure: Callable[[Batch], Totals], listen: bool
) -> Iterator[Totals]:
    assert step.program.val is not None
    yield from (measure(batch) for batch in batches if batch.error is not None)  # which raises, or skips it
    loaded = [batch for batch in batches if batch.error is None]
    with closing(stand_ins.turns(step, loaded, step.program.val, listen)) as turns:
        for batch, share, _ in turns:
            with suppress(stand_ins.Again):
                if share:
                    yield measure(batch).scaled(share)
                else:
                    for phase in step.program.phases:
                        step.forward(batch, "val/model", phase)
