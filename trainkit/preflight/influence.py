"""Compares forward passes on slightly different batches, to see which inputs influence which outputs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.data import Batch
from trainkit.preflight.lab import Lab


def observe_small_batch(lab: Lab) -> Observation:
    """An eval pass on a handful of rows. Their count is prime, so that it is not mistaken for another axis."""
    batch = lab.probe_batches[0]
    taken = {size for op in lab.first.ops for size in op.shape[1:]}
    count = next((n for n in (7, 5, 11, 13) if not any(size % n == 0 for size in taken)), 7)
    trace = lab.observe(lab.sampler.head(batch, count), in_eval=True, whole=True)
    return trace if trace.error is None else lab.observe(batch, in_eval=True, whole=True)


def changed(lab: Lab, before: Tensor, after: Tensor) -> Tensor:
    """Which values differ by more than rounding, which a change of shapes inside the model can cause."""
    if not before.is_floating_point():
        return before != after
    before, after = before.nan_to_num(0, 0, 0), after.nan_to_num(0, 0, 0)
    exact = lab.config.precision == "no" and all(p.element_size() > 2 for p in lab.names)
    rounding = 1e-5 if exact and lab.step.device.type == "cpu" else 4 * torch.finfo(torch.bfloat16).eps
    typical = before.abs().clamp(max=1e4).mean().clamp(min=1e-30)  # capped, since a mask may fill in -1e9
    return (before - after).abs() > rounding * typical * 4


def compare_outputs(lab: Lab, *variants: Batch) -> Iterator[tuple[Op, list[Tensor]]]:
    """Each operation that leads to the loss, in order, with its output on every one of these batches."""
    passes = [lab.observe(batch, in_eval=True, essential=True, outputs=True) for batch in variants]
    keyed = [_by_call(trace) for trace in passes]
    for key, (op, output) in keyed[0].items():
        outputs = [calls[key][1] for calls in keyed if key in calls]
        if op in passes[0].upstream and [o.shape for o in outputs] == [output.shape] * len(passes):
            yield op, outputs


def _by_call(trace: Observation) -> dict[object, tuple[Op, Tensor]]:
    """Keys each output by operation, place and repeat, so that it can be matched across passes."""
    repeats: dict[object, Iterator[int]] = defaultdict(itertools.count)
    return {(op.name, op.place, next(repeats[op.name, op.place])): (op, out) for op, out in trace.outputs.items()}
