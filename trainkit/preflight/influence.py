"""Compares forward passes on slightly different batches, to see which inputs influence which outputs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.analysis.precision import FULL_DRIFT, HALF_DRIFT
from trainkit.data import Batch
from trainkit.preflight.lab import Lab

_NOISE_MARGIN = 8  # times the difference between two equal passes, which is only one sample of it


def observe_small_batch(lab: Lab) -> Observation:
    """An eval pass on a handful of rows. Their count is prime, so that it is not mistaken for another axis."""
    batch = lab.probe_batches[0]
    taken = {size for op in lab.first.ops for size in op.shape[1:]}
    count = next((n for n in (7, 5, 11, 13) if not any(size % n == 0 for size in taken)), 7)
    trace = lab.observe(lab.sampler.head(batch, count), in_eval=True, whole=True)
    trace = trace if trace.error is None else lab.observe(batch, in_eval=True, whole=True)
    if lab.noise is None:
        lab.noise = _noise(trace, lab.observe(trace.batch, in_eval=True, essential=True, whole=True))
    return trace


def changed(lab: Lab, before: Tensor, after: Tensor) -> Tensor:
    """Which values differ by more than noise, and than the rounding that other shapes inside the model can cause."""
    if not before.is_floating_point():
        return before != after
    if lab.noise is None:
        observe_small_batch(lab)
    drift = HALF_DRIFT if lab.precision.is_coarse else FULL_DRIFT
    return _differences(before, after) > max(drift, _NOISE_MARGIN * (lab.noise or 0))


def compare_outputs(lab: Lab, *variants: Batch) -> Iterator[tuple[Op, list[Tensor]]]:
    """Each operation that leads to the loss, in order, with its output on every one of these batches."""
    passes = [lab.observe(batch, in_eval=True, essential=True, outputs=True) for batch in variants]
    keyed = [_by_call(trace) for trace in passes]
    for key, (op, output) in keyed[0].items():
        outputs = [calls[key][1] for calls in keyed if key in calls]
        if op in passes[0].upstream and [o.shape for o in outputs] == [output.shape] * len(passes):
            yield op, outputs


def _differences(before: Tensor, after: Tensor) -> Tensor:
    """As shares of a typical value."""
    before, after = before.nan_to_num(0, 0, 0), after.nan_to_num(0, 0, 0)
    typical = before.abs().clamp(max=1e4).mean().clamp(min=1e-30)  # capped, since a mask may fill in -1e9
    return (before - after).abs() / typical


def _noise(one: Observation, other: Observation) -> float:
    """The largest difference between two equal passes. A GPU's kernels may add in another order each time."""
    pairs = [(a.prediction, b.prediction) for a, b in zip(one.terms, other.terms, strict=False)]
    pairs += [(one.output[1], other.output[1])] if one.output and other.output else []
    alike = [(a, b) for a, b in pairs if a.shape == b.shape and a.numel() and a.is_floating_point()]
    return max((_differences(a, b).max().item() for a, b in alike), default=0.0)


def _by_call(trace: Observation) -> dict[object, tuple[Op, Tensor]]:
    """Keys each output by operation, place and repeat, so that it can be matched across passes."""
    repeats: dict[object, Iterator[int]] = defaultdict(itertools.count)
    return {(op.name, op.place, next(repeats[op.name, op.place])): (op, out) for op, out in trace.outputs.items()}
