"""What would end the run at its first validation: a metric that raises, or a followed one that is not there."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.analysis.roles import try_step
from trainkit.data import Batch, Source, map_leaves, tensors
from trainkit.engine import Measured, Step, evaluate, evaluating, following
from trainkit.engine.scores import MetricError, Scores, on_cpu
from trainkit.engine.tally import Tally
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, Note, OutOfTime, Results, Sampler, named_by_loader, whole_program

_FEW = 2  # batches
_MAX_BATCHES, _MAX_BYTES = 1024, 1 << 28  # of a validation set that is tried whole
_IN_THE_CODE = (TypeError, AttributeError, NameError, ImportError)  # more samples would not mend these


NO_PREDICTION = Code(
    "no-prediction",
    severity="error",
    stage="batch inspection",
    means="there are `metrics`, but the step gives them no prediction.",
    measured='on a validation batch, no `step_fn` returns a `"prediction"`, or a model with its own loss no `logits`.',
    fix='return `{"loss": loss, "prediction": output, "target": target}` from `step_fn`.',
    limits="never: the first validation would raise.",
    about_learning=False,
)

METRIC_FAILS = Code(
    "metric-fails",
    severity="error",
    stage="batch inspection",
    means="one of `metrics` will raise in the first validation.",
    measured="it raises on a few validation batches, and then on all of them, both with the model's predictions and "
    "with made-up ones. If the whole set is too large to try, it is an error only for a mistake in the code, such as "
    "a `TypeError`, or in a TorchMetrics `update`. Otherwise it is `info`.",
    fix="make it take the prediction and the target as the step gives them. `evidence` has their shapes.",
    limits="a metric may need something that a callback sets up.",
    about_learning=False,
)

METRIC_NOT_GIVEN = Code(
    "metric-not-given",
    severity="error",
    stage="batch inspection",
    means="`best.metric` or a plateau schedule follows a metric that validation does not give.",
    measured="by the names that validation batches give, unless a callback has `on_validation` and so may add one. "
    "It is a warning if the validation data is too large to try whole.",
    fix="use one of the names in the message, or return the metric from `step_fn`.",
    limits="the step may give the metric only once the model has learned something.",
    about_learning=False,
)


class _Trial(NamedTuple):
    names: list[str]  # of the metrics that validation gave
    findings: list[Finding]
    is_whole: bool  # whether it had all the batches


class _Pair(NamedTuple):
    samples: int
    prediction: Any
    target: Any


@check("batch inspection", cost=1, real_precision=True)
@whole_program
def check_metrics(lab: Lab) -> Results:
    followed = {} if lab.adds_metrics else following.followed_metrics(lab.config, lab.program)
    if not (lab.program.metrics or followed) or not all(phase.observations for phase in lab.phases):
        return
    for few in (True, False):  # a few batches may lack a class, so only the whole set can tell for certain
        trials = {prefix: _try(lab, source, few) for prefix, source in lab.program.vals.items()}
        if not all(trials.values()):
            return
        found = [named_by_loader(f, prefix) for prefix, trial in trials.items() if trial for f in trial.findings]
        found = found or list(_not_given(lab, followed, {prefix: t for prefix, t in trials.items() if t}))
        if all(finding.severity == "error" for finding in found):
            break
    yield from {(f.code, *f.where): f for f in reversed(found)}.values()
    if any(finding.severity == "info" for finding in found):
        yield Note("a metric could not be tried on all the validation data", inconclusive=True)


def _not_given(lab: Lab, followed: Mapping[str, str], trials: Mapping[str, _Trial]) -> Iterator[Finding]:
    starts = ["val/", *([following.AVERAGED] if lab.config.ema else [])]
    given = [start + prefix + name for start in starts for prefix, trial in trials.items() for name in trial.names]
    for name, follower in followed.items():
        if name not in given:
            yield METRIC_NOT_GIVEN.finding(
                following.not_given(follower, name, given),
                [follower],
                severity="error" if all(trial.is_whole for trial in trials.values()) else "warning",
                help="Follow one of those, or return it from step_fn.",
            )


def _try(lab: Lab, source: Source, few: bool) -> _Trial | None:
    """None if there are no batches or one fails, which other checks report."""
    measured, is_whole = _measure(lab, source, few)
    if not measured:
        return None
    tally = Tally()
    for phases in measured:
        for each in phases:
            tally.add(each, 1)
    names, findings = [*tally.means(), *(f"{phase.prefix}loss" for phase in lab.program.phases)], []
    given = [next((each for each in phases if each.output is not None), None) for phases in measured]
    pairs = [_Pair(each.samples, each.output, each.target) for each in given if each]
    if lab.program.metrics and len(pairs) < len(measured):
        message = "The metrics need a prediction and a target, but the step gives no prediction."
        hint = 'Return {"loss": loss, "prediction": output, "target": target} from step_fn.'
        return _Trial(names, [NO_PREDICTION.finding(message, ["step_fn"], help=hint)], is_whole)
    for name, metric in lab.program.metrics.items():
        values, error, in_update = _score(lab.step, name, metric, pairs)
        names += values
        if error is not None:
            # An untrained model may predict one class only, so the metric must fail on other predictions too.
            again = _score(lab.step, name, metric, list(map(_made_up, pairs)))[1]
            is_general = again is not None and not isinstance(error.__cause__, ArithmeticError)
            in_the_code = isinstance(error.__cause__, _IN_THE_CODE) or pairs[0].target is None
            certain = is_general and (is_whole or in_update or in_the_code)
            findings.append(_metric_finding(name, error, pairs[0], certain))
    return _Trial(list(dict.fromkeys(names)), findings, is_whole)


def _measure(lab: Lab, source: Source, few: bool) -> tuple[list[list[Measured]], bool]:
    """What some batches give, or unless `few` all that there is time for, and whether those are all."""
    sampler, started = Sampler(source), time.monotonic()
    total = min(filter(None, [source.batches_per_epoch(), lab.config.val_batches]), default=None)
    batches = sampler.first(min(_FEW, total or _FEW))
    if not batches or any(batch.error is not None for batch in batches):
        return [], False
    if not few and total and len(batches) < total <= _MAX_BATCHES:
        loading = (time.monotonic() - started) / len(batches)
        seconds = loading + lab.budget.estimate(f"forward{lab.prefix}", sampler.size(batches[0]))
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors(batches[0].data).values())
        if total * seconds < lab.budget.left and total * size < _MAX_BYTES:
            batches = sampler.first(total)
    step, measured, kept = lab.step.alone(metrics={}), list[list[Measured]](), 0
    step.val = source
    lab.reset()
    with suppress(OutOfTime), evaluating(lab.model):
        for batch in batches:
            with lab.budget.spend("validation", sampler.size(batch), essential=not measured):
                if _spoils_device(step, batch):
                    return [], False
                try:
                    phases = evaluate(step, batch.copy())
                except Exception:
                    return [], False
            measured.append([_without_device(each, bool(lab.program.metrics)) for each in phases])
            kept += sum(t.numel() * t.element_size() for each in measured[-1] for t in tensors(each.output).values())
            if kept > _MAX_BYTES:
                break
    return measured, len(measured) == total


def _spoils_device(step: Step, batch: Batch) -> bool:
    """An index that is out of range leaves a GPU unusable, so a traced pass, which stops ahead of it, goes first."""
    return step.device.type != "cpu" and "IndexError" in (try_step(step, batch, False, backward=False)[1] or "")


def _without_device(measured: Measured, keep: bool) -> Measured:
    output, target = map_leaves(on_cpu, (measured.output, measured.target)) if keep else (None, None)
    return measured._replace(output=output, target=target)


def _score(step: Step, name: str, metric: Any, pairs: Sequence[_Pair]) -> tuple[list[str], MetricError | None, bool]:
    """The names that the metric gives, or else its error and whether a single batch caused that."""
    if isinstance(metric, nn.Module):  # TorchMetrics would wait for the other ranks
        metric = copy.deepcopy(metric)
        for part in metric.modules():
            vars(part)["distributed_available_fn"] = bool
    scores, in_update = Scores({name: metric}, step.strategy.ranks), True
    try:
        for number, (samples, *pair) in enumerate(pairs):
            moved = map_leaves(lambda leaf: leaf.to(step.device, copy=True) if isinstance(leaf, Tensor) else leaf, pair)
            scores.add(number, samples, *moved)
        in_update = False
        return list(scores.compute()), None, False
    except MetricError as error:
        return [], error, in_update


def _made_up(pair: _Pair) -> _Pair:
    _, prediction, target = pair
    if isinstance(prediction, Tensor) and prediction.is_floating_point():
        return pair._replace(prediction=torch.randn_like(prediction))
    if isinstance(prediction, Tensor) and isinstance(target, Tensor) and prediction.shape == target.shape:
        return pair._replace(prediction=target.to(prediction.dtype))
    return pair


def _metric_finding(name: str, error: MetricError, pair: _Pair, certain: bool) -> Finding:
    if pair.target is None:
        hint = 'The step gives no target: return it from step_fn as "target".'
    else:
        hint = "It is called as metric(prediction, target), with the model's raw output unless step_fn gives another."
    given = {"prediction": pair.prediction, "target": pair.target}
    return METRIC_FAILS.finding(
        f"Validation {'will' if certain else 'may'} fail, since {str(error).rstrip('.')}.",
        [f"metrics[{name!r}]"],
        severity="error" if certain else "info",
        evidence={key: str(list(v.shape)) if isinstance(v, Tensor) else type(v).__name__ for key, v in given.items()},
        help=hint,
    )
