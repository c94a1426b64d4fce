"""Training and evaluation agree, for dropout: however it is written, it must leave the mean as it is."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.analysis.graph import Op, where_of
from trainkit.analysis.observation import Observation
from trainkit.analysis.operations import DROPOUTS, name_of
from trainkit.analysis.precision import ROUNDING
from trainkit.checks.model.modes import DROPOUT_TOO_HIGH
from trainkit.data import Batch
from trainkit.engine import Step, evaluating
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, Results

_MAX_VALUES, _MAX_TOTAL = 1 << 17, 1 << 23  # that are kept of a layer's input, and of all
_MIN_VALUES = 100
_BIAS = 0.08  # by which a dropout may change the mean, beyond chance


DROPOUT_NOT_RESCALED = Code(
    "dropout-not-rescaled",
    severity="warning",
    stage="model",
    means="a dropout that is written by hand changes the mean, so the next layer gets another scale in eval mode.",
    measured="a batch goes through both modes, with torch's own dropout off. At the first layer whose input differs, "
    "each learned value is either zero or a fixed multiple of its value in eval mode, and the mean of those factors "
    "is over 8% from 1, beyond chance. Masks of whole samples, tokens or channels are left out.",
    fix="divide what is kept by the share that is kept, or use `nn.Dropout`.",
    limits="masking may be the task in training, and not a regulariser.",
    symptoms=("validation-mismatch",),
    about_learning=False,
)


class _WithoutBuiltIns(TorchFunctionMode):
    """Makes torch's dropout and BatchNorm alike in both modes, so that what still differs is the user's own."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if args and (name in DROPOUTS or function is nn.functional.batch_norm):
            return args[0]
        return function(*args, **(kwargs or {}))


class _Input(NamedTuple):
    layer: Op
    source: Op  # the operation that feeds it
    values: Tensor


class _LayerInputs(Observation):
    def __init__(self, step: Step, batch: Batch) -> None:
        super().__init__(step, batch)
        self.inputs: list[_Input] = []
        self._room = _MAX_TOTAL

    def before(self, op: Op, args: Any, kwargs: Any) -> None:
        super().before(op, args, kwargs)
        if self._room <= 0 or not (op.is_layer or op.name.endswith("_norm")):
            return
        given = (t for t in args if isinstance(t, Tensor) and t.layout == torch.strided and self.maker(t).fields)
        if (values := next(given, None)) is not None and values.is_floating_point() and values.ndim:
            rows = values.detach()[: max(2, _MAX_VALUES * len(values) // max(values.numel(), 1))]
            self.inputs.append(_Input(op, self.maker(values), rows.to("cpu", torch.float32, copy=True)))
            self._room -= rows.numel()


@check("model", cost=0.15)
def check_dropout_by_hand(lab: Lab) -> Results:
    batch = lab.probe_batches[0]
    pairs = enumerate(zip(_layer_inputs(lab, batch), _layer_inputs(lab, batch, in_eval=True), strict=False))
    for number, (trained, evaluated) in pairs:
        if trained.values.shape != evaluated.values.shape:
            return
        if torch.allclose(trained.values, evaluated.values, rtol=ROUNDING / 2, atol=1e-5):
            continue
        # Only the first difference can be judged, since all that follows differs with it.
        if trained.source.learned and (finding := next(_judge_mask(*trained, evaluated.values), None)):
            reseeded = _layer_inputs(lab, batch._replace(number=batch.number + 1))[number : number + 1]
            if reseeded and not torch.equal(reseeded[0].values, trained.values):  # or else it is no random mask
                yield finding
        return


def _layer_inputs(lab: Lab, batch: Batch, in_eval: bool = False) -> list[_Input]:
    with lab.budget.spend(f"forward{lab.prefix}", lab.sampler.size(batch)):
        lab.reset()
        lab.lead_up([batch])
        with evaluating(lab.model) if in_eval else nullcontext(), _WithoutBuiltIns():
            trace = _LayerInputs(lab.step, batch).run()
    return [] if trace.error else trace.inputs


def _judge_mask(layer: Op, source: Op, trained: Tensor, evaluated: Tensor) -> Iterator[Finding]:
    shown = evaluated.abs() > 1e-3 * evaluated.abs().mean()
    dropped, kept = shown & (trained == 0), shown & (trained != 0)
    count, factors = int(shown.sum()), trained[kept] / evaluated[kept]
    if count < _MIN_VALUES or not dropped.any() or len(factors) < 2 or factors.std() > ROUNDING * factors.mean().abs():
        return
    for axis in range(trained.ndim):
        if trained.shape[axis] > 1 and not (dropped.any(axis) & kept.any(axis)).any():
            return  # whole samples, tokens or channels are masked, which may be the task
    share, scale = int(dropped.sum()) / count, factors.mean().item()
    mean, noise = scale * (1 - share), math.sqrt(share * (1 - share) / count)
    before, where = layer.place.module or "the next layer", where_of(source, layer)
    is_biased = abs(mean - 1) > _BIAS + 3 * noise * scale
    is_scaled_as_if_kept = is_biased and share > 0.6 and abs(1 / scale - share) < 3 * noise
    if share - 2 * noise >= 0.85 or is_scaled_as_if_kept:
        yield DROPOUT_TOO_HIGH.finding(
            f"A dropout before {before} drops {share:.0%} of the values: was the share to keep taken for the share to "
            "drop?",
            where,
            help="Turn the mask's comparison around, or use 1 - p.",
        )
    elif is_biased:
        how = "does not rescale the rest" if abs(scale - 1) < ROUNDING else f"scales the rest by {scale:.3g}"
        yield DROPOUT_NOT_RESCALED.finding(
            f"A dropout before {before} drops {share:.0%} of the values and {how}, so on average that layer's input "
            f"is {1 / mean:.3g} times as large in eval mode as in training.",
            where,
            evidence={"dropped": share, "scale": scale, "line": source.place.source},
            help="Divide what is kept by the share that is kept, or use nn.Dropout.",
        )
