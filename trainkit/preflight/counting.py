"""A batch with no targets has a loss of 0/0. With `weighting=count` it has no weight either, and does no harm."""

from trainkit.data import Batch, Source
from trainkit.engine import Step, evaluate, evaluating


def batches_per_update(step: Step) -> int:
    return step.config.accumulate * step.program.train.ranks.size


def passes_beside(step: Step, batch: Batch, other: Batch) -> bool:
    """Whether a batch that fails alone passes as training will meet it: in one update with a sound one."""
    if not step.by_count or batches_per_update(step) == 1:
        return False
    try:
        while not step.run([other.copy(), batch.copy()], update=False):
            pass  # fp16 overflowed, and the scale is now lower
    except Exception:
        return False
    return True


def passes_validation(step: Step, batch: Batch, source: Source) -> bool:
    if not step.by_count:
        return False
    step = step.alone(metrics={})
    step.val = source
    try:
        with evaluating(step.program.model):
            evaluate(step, batch.copy())
    except Exception:
        return False
    return True
