"""The mean loss and metrics over the validation data, with each sample counted once on any ranks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing

from trainkit.batches import row_count
from trainkit.data import Batch, Position, Source
from trainkit.step import NonFiniteError, Step, to_floats

Totals = dict[str, tuple[float, float]]  # name -> weighted sum, weight


def evaluate(step: Step, batch: Batch) -> Totals:
    """One batch. Call it inside `step.evaluating()`."""
    outcome = step.forward(batch, "val/model")
    named = {"loss": outcome.loss, **outcome.metrics}
    accuracy = step.objective.accuracy(outcome) or ()
    numbers = to_floats([*named.values(), *accuracy])
    if not math.isfinite(numbers[0]):
        raise NonFiniteError(f"the validation loss is {numbers[0]}")
    rows = len(batch.indices) if batch.indices and len(batch.indices) > 1 else row_count(batch.data)
    totals = {name: (number * rows, float(rows)) for name, number in zip(named, numbers, strict=False)}
    if accuracy:
        totals.setdefault("accuracy", (numbers[-2], numbers[-1]))
    return totals


def validate(step: Step, source: Source, most: int | None, measure: Callable[[Batch], Totals]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    weights: Counter[str] = Counter()
    source.cluster.share_buffers(step.model)
    with step.evaluating():
        for batch in _share(source, most):
            for name, (total, weight) in measure(batch).items():
                sums[name] += total  # type: ignore[assignment]
                weights[name] += weight  # type: ignore[assignment]
    shares = source.cluster.gather((sums, weights))
    names = dict.fromkeys(name for _, weights in shares for name, weight in weights.items() if weight)
    return {f"val/{name}": sum(s[name] for s, _ in shares) / sum(w[name] for _, w in shares) for name in names}


def _share(source: Source, most: int | None) -> Iterator[Batch]:
    """This rank's batches. Always those of epoch 0, so that validations are comparable."""
    windows_needed = None if most is None else -(-most // source.cluster.size)
    with closing(source.windows(Position(), 1)) as windows:
        for window in itertools.islice(windows, windows_needed):
            yield from (batch for batch in window.batches if most is None or batch.number < most)
