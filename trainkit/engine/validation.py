"""The loss and the metrics over the validation data, with each sample counted once on any ranks."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data import Batch, Position, Source, take_rows
from trainkit.engine import stand_ins, targets
from trainkit.engine.counting import sample_axis, sample_count
from trainkit.engine.errors import NonFiniteError
from trainkit.engine.objective import NO_LOSS, Objective, Outcome
from trainkit.engine.scores import Scores
from trainkit.engine.step import Step
from trainkit.engine.tally import Measured, Tally
from trainkit.engine.targets import Count
from trainkit.engine.totals import to_floats
from trainkit.engine.weighting import counted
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


def validate(
    step: Step, measure: Callable[[Batch], list[Measured]], stopping: Callable[[], bool] = bool
) -> dict[str, float] | None:
    """The metrics of each of the program's validation sets. Gives None if `stopping` cuts it short on any rank.

    `measure` is `evaluate`, with whatever should surround it.
    """
    step.strategy.share_buffers(step.program.model)
    metrics: dict[str, float] = {}
    with evaluating(step.program.model):
        for prefix, source in step.program.vals.items():
            step.val = source
            if (own := _validate_on(source, step, measure, stopping)) is None:
                return None
            metrics |= {prefix + name: value for name, value in own.items()}
    return metrics


def evaluate(step: Step, batch: Batch) -> list[Measured]:
    """One batch of `step.val`, in each phase. Call it inside `evaluating`."""
    program, found = step.program, []
    samples = sample_count(batch, step.val)
    for phase in program.phases:
        step.phase = phase
        outcome = step.forward(batch, "val/model", counted(phase, program.model, samples) if step.by_count else phase)
        named = {"loss": outcome.loss, **outcome.metrics}
        kind, count = outcome.loss_count or (targets.SAMPLES, samples)
        count, *numbers = to_floats([count, *named.values(), *(accuracy(phase.objective, outcome) or ())])
        if count and not math.isfinite(numbers[0]):  # a batch with no targets has no mean, and adds nothing
            raise NonFiniteError(f"the validation loss is {numbers[0]}")
        values, answers = dict(zip(named, numbers, strict=False)), numbers[len(named) :]
        if outcome.loss is NO_LOSS:
            del values["loss"]
        found.append(
            Measured(phase.prefix, values, samples, Count(kind, count), answers, outcome.output, outcome.target)
        )
    if program.metrics and all(measured.output is None for measured in found):
        raise ValueError('metrics need the prediction and the target: return "prediction" and "target" from step_fn')
    return found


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


def rounds(source: Source, most: int | None) -> Generator[list[Batch], None, None]:
    """This rank's batch of each round, if any. Always those of epoch 0, so that validations are comparable."""
    windows_needed = None if most is None else -(-most // source.ranks.size)
    with closing(source.windows(Position(), 1)) as windows:
        for number, window in enumerate(itertools.islice(windows, windows_needed)):
            batches = [batch for batch in window.batches if most is None or batch.number < most]
            if not number:
                source.sample_axis = source.ranks.broadcast(sample_axis(batches[0], source) if batches else None)
            yield batches


def _validate_on(
    source: Source, step: Step, measure: Callable[[Batch], list[Measured]], stopping: Callable[[], bool]
) -> dict[str, float] | None:
    ranks = step.strategy.ranks
    own, scores, had_data = Tally(), Scores(step.program.metrics, ranks), False
    with closing(rounds(source, step.config.val_batches)) as every_round:
        for number, batches in enumerate(every_round):
            if ranks.anywhere(stopping()):
                return None
            for phases, share in _measure_round(source, step, batches, measure, listen=not had_data):
                for measured in phases:
                    own.add(measured, share)
                if step.program.metrics and phases:
                    step.activity = "between"
                    scores.add(number, *_real_part(next(m for m in phases if m.output is not None), share))
                step.activity = "load"
            had_data = True
    if not had_data and ranks.is_main:
        hint = "An iterator can be read only once. Pass something that starts again, such as a DataLoader."
        step.report_once(NO_VALIDATION_DATA.finding("val_loader gave no batches, so nothing is validated.", help=hint))
    tally, step.activity = Tally.merged(step.strategy.gather(own)), "between"
    means = tally.means()
    if any(math.isnan(means.get(f"{prefix}loss", 0)) for prefix in tally.counts):
        raise ValueError("no validation batch has a target that is not ignored, so there is no validation loss")
    return means | scores.compute()


def _measure_round(
    source: Source, step: Step, batches: list[Batch], measure: Callable[[Batch], list[Measured]], listen: bool
) -> Iterator[tuple[list[Measured], float]]:
    """What each batch gives, and how much of that batch is real."""
    yield from ((measure(batch), 1) for batch in batches if batch.error is not None)  # which raises, or skips it
    loaded = [batch for batch in batches if batch.error is None]
    with closing(stand_ins.turns(step, loaded, source, listen)) as turns:
        for batch, share, _ in turns:
            with suppress(stand_ins.Again):
                if share:
                    yield measure(batch), share
                else:
                    for phase in step.program.phases:
                        step.forward(batch, "val/model", phase)


def _real_part(measured: Measured, share: float) -> tuple[int, object, object]:
    """The number of samples, the prediction and the target, without the repeats that filled up a short batch."""
    real, pair = round(measured.samples * share), (measured.output, measured.target)
    prediction, target = pair if share == 1 else take_rows(pair, range(real), measured.samples)
    return real, prediction, target
