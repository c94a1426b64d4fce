"""The mean loss and metrics over the validation data, with each sample counted once on any ranks."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data import Batch, Position, Source, row_count
from trainkit.engine.errors import NonFiniteError
from trainkit.engine.objective import Objective, Outcome
from trainkit.engine.step import Step
from trainkit.engine.totals import Totals, to_floats


def validate(step: Step, measure: Callable[[Batch], Totals]) -> dict[str, float]:
    """`measure` is `evaluate`, with whatever should surround it."""
    model, source = step.program.model, step.program.val
    assert source is not None
    step.strategy.share_buffers(model)
    with evaluating(model):
        own = Totals.merged(map(measure, _share(source, step.config.val_batches)))
    return Totals.merged(step.strategy.gather(own)).means("val/")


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
        rows = len(batch.indices) if batch.indices and len(batch.indices) > 1 else row_count(batch.data)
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


def _share(source: Source, most: int | None) -> Iterator[Batch]:
    """This rank's batches. Always those of epoch 0, so that validations are comparable."""
    windows_needed = None if most is None else -(-most // source.ranks.size)
    with closing(source.windows(Position(), 1)) as windows:
        for window in itertools.islice(windows, windows_needed):
            yield from (batch for batch in window.batches if most is None or batch.number < most)
