"""Training and evaluation agree, for BatchNorm: its running statistics must stand in for those of a batch."""

import math
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.observation import Observation
from trainkit.analysis.statistics import has_initial_statistics, never_move
from trainkit.checks.model.modes import tracks_statistics
from trainkit.data import batches
from trainkit.engine import evaluating
from trainkit.findings import POOR_FIT, Code, check, listed
from trainkit.preflight import Lab, Results

_MIN_BATCHES, _MIN_SAMPLES = 4, 8


BATCH_STATISTICS_MISLEAD = Code(
    "batch-statistics-mislead",
    severity="warning",
    stage="model",
    means="BatchNorm's statistics in training say nothing about those that eval mode uses.",
    measured="a BatchNorm with running statistics gets at most two values for each channel in every batch, and "
    "nothing goes around it. Or each of four or more batches of eight or more samples has one class only, and the "
    "classes differ. Any other batch of one or two samples is `info`.",
    fix="use larger, shuffled batches, or `GroupNorm` or `LayerNorm`. Accumulating gradients does not help.",
    limits="with `SyncBatchNorm` the ranks' batches count together, so on several ranks it is not judged.",
    symptoms=(*POOR_FIT, "validation-mismatch"),
)


@check("model")
def check_batch_statistics(lab: Lab) -> Results:
    trace = lab.first
    norms = [op for op in trace.ops if op in trace.upstream and tracks_statistics(op) and not lab.is_foreign(op)]
    if not norms or any(isinstance(module, nn.SyncBatchNorm) for module in lab.model.modules()):
        return
    layers = listed(dict.fromkeys(op.place.module or "the model" for op in norms))
    few = [op for op in norms if math.prod(op.shape) <= 2 * op.shape[1] and _carries_everything(trace, op)]
    if few and all(lab.sampler.size(other.batch) <= 2 for other in lab.observations):
        yield BATCH_STATISTICS_MISLEAD.finding(
            f"With a batch size of {lab.batch_size}, the BatchNorm in {few[0].place.module or 'the model'} takes its "
            "statistics from two values, so in training it passes on little but which is larger, unlike in eval mode.",
            where_of(*few),
            help="Use larger batches, or GroupNorm or LayerNorm. Accumulating gradients does not help.",
        )
    elif lab.batch_size <= 2 and not few:
        yield BATCH_STATISTICS_MISLEAD.finding(
            f"With a batch size of {lab.batch_size}, the BatchNorm in {layers} normalises each sample by its own "
            "statistics in training, which the running statistics of eval mode may not stand in for.",
            where_of(*norms[:3]),
            severity="info",
            help="If validation lags, use larger batches, or GroupNorm. Accumulating gradients does not help.",
        )
    terms = [term for other in lab.observations if (term := other.main) and term.labeller.fields]
    classes = [term.target.unique().tolist() for term in terms if term.target.numel() == lab.batch_size]
    if len(classes) < max(_MIN_BATCHES, len(lab.observations)) or lab.batch_size < _MIN_SAMPLES:
        return
    if all(len(own) == 1 for own in classes) and len({own[0] for own in classes}) > 1:
        yield BATCH_STATISTICS_MISLEAD.finding(
            f"Each of {len(classes)} batches holds a single class, so in training the batch statistics of the "
            f"BatchNorm in {layers} depend on the label, and the running statistics of eval mode do not.",
            where_of(*norms),
            help="Shuffle the samples, so that each batch mixes the classes.",
        )


def _carries_everything(trace: Observation, norm: Op) -> bool:
    """Whether no data reaches the loss around it, as it does around a pooled branch of a segmentation model."""
    around: set[Op] = set()
    for op in trace.ops:
        is_first_layer = op.is_layer and not any(source.learned and source.fields for source in op.inputs)
        if op is not norm and (is_first_layer or not around.isdisjoint(op.inputs)):
            around.add(op)
    return trace.loss not in around


@check("model", cost=0.1)
def check_statistics_move(lab: Lab) -> Results:
    ran, probes = {op.place.module for op in lab.first.ops}, lab.probe_batches[:2]
    lab.reset()
    fresh = {module: name for name, module in lab.model.named_modules() if has_initial_statistics(module)}
    calls: dict[nn.Module, tuple[Any, Any, Any]] = {}

    def keep_if_still(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        is_leaf = next(module.children(), None) is None  # or else a dropout inside it may make the modes differ
        if module.training and is_leaf and isinstance(output, Tensor) and not calls and has_initial_statistics(module):
            with torch.no_grad():
                calls[module] = batches.clone(args), kwargs, output.clone()

    with ExitStack() as hooks:  # with gradients, which a step may take itself, as for a gradient penalty
        for module in fresh:
            hooks.enter_context(nn.Module.register_forward_hook(module, keep_if_still, with_kwargs=True))
        for batch in probes if fresh else ():
            with lab.budget.spend(f"forward{lab.prefix}", lab.sampler.size(batch)):
                lab.lead_up([batch])
                lab.step.forward(batch.copy())
    still = {name: m for m, name in fresh.items() if m.training and name in ran and has_initial_statistics(m)}
    for module, (args, kwargs, in_train) in calls.items():
        in_eval = in_train
        with evaluating(module), suppress(Exception):  # it may work in train mode only
            in_eval = module(*args, **kwargs)
        if module in still.values() and not torch.allclose(in_train, in_eval, rtol=0.05, atol=1e-3):
            yield never_move({name: m for name, m in still.items() if type(m) is type(module)}, "two passes")
