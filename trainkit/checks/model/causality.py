"""A model that predicts the next item of a sequence must see the items before it, and not the answer."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.observation import Observation
from trainkit.analysis.operations import REGRESSING
from trainkit.analysis.terms import Term
from trainkit.data import Batch, batches
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, Note, Results, changed, compare_outputs, observe_small_batch

SEES_THE_FUTURE = Code(
    "sees-the-future",
    severity="warning",
    stage="model",
    means="a model that predicts the next item of a sequence can read it.",
    measured="the target is an input field moved along by one or two positions. Changing that input near the middle "
    "changes the prediction of it in over half of the rows. Autoencoders and copy tasks are left out.",
    fix="pass `is_causal=True` or a causal mask, pad convolutions on the left only, and run RNNs one way.",
    limits="an encoder may be meant to read the sequence that its decoder rebuilds.",
)

LABELS_NOT_SHIFTED = Code(
    "labels-not-shifted",
    severity="warning",
    stage="model",
    means="each position's target is its own input token, so a causal model learns to copy.",
    measured="the labels equal an input field, and a position's prediction depends on its own and earlier tokens, but "
    "on no later one.",
    fix="compare `logits[:, :-1]` with `tokens[:, 1:]`.",
    limits="a causal autoencoder copies on purpose.",
)

LABELS_SHIFTED_TWICE = Code(
    "labels-shifted-twice",
    severity="warning",
    stage="model",
    means="each position is trained to predict the token after the next one.",
    measured="the loss has one term, its labels are the input moved along by two, and a position sees neither of the "
    "two tokens after it.",
    fix="shift once. A Hugging Face model shifts its labels itself, so give it `labels=input_ids`.",
    limits="the model may be meant to predict two ahead.",
)


@dataclass(frozen=True)
class _Task:
    """The target at position t is `field` at t + `shift`, along `axis`."""

    field: str
    axis: int
    shift: int
    time_first: bool  # whether the loss gets its targets as [time, batch]

    def of(self, batch: Batch) -> Tensor:
        """A view of the field, as [row, position, ...]."""
        return batches.tensors(batch.data)[self.field].movedim(self.axis, 1)


@check("model", cost=0.6)
def check_causality(lab: Lab) -> Results:
    """Changes the input at one position, and looks at which predictions change with it."""
    if not any(_find_tasks(lab, lab.first)):
        return
    base, results = observe_small_batch(lab), list[Finding | Note]()
    if base.error or base.main is None:
        return
    for task in _find_tasks(lab, base):
        results += [] if _is_autoencoder(base, task) else _test(lab, base, base.main, task)
    # In a copy task the source has the answers too, and may be read. It is enough that the decoder is causal.
    yield from ([result for result in results if isinstance(result, Note)] or results)[-1:]


def _test(lab: Lab, base: Observation, term: Term, task: _Task) -> Results:
    rows = len(task.of(base.batch))
    counted = _counted(term, task, rows).any(-1)
    length = counted.shape[1]
    # Test where the loss counts most rows, since a prompt may rightly be read both ways, and then near the middle.
    at = max(range(1, length - 1), key=lambda t: (int(counted[:, t].sum()), -abs(2 * t - length)))

    def depends_on(positions: slice) -> bool:
        trace = lab.observe(_altered(base.batch, task, positions), in_eval=True, whole=True)
        if trace.error or trace.main is None or trace.main.prediction.shape != term.prediction.shape:
            return False
        moved = changed(lab, term.prediction, trace.main.prediction)
        moved = moved.any(term.class_axis) if term.has_labels else moved
        return bool(_by_position(moved, task, rows)[counted[:, at], at].any(-1).float().mean() > 0.5)

    answer = at + task.shift
    where = [*term.op.place.where(), *sorted({task.field, *term.labeller.fields})]
    if not depends_on(slice(answer, answer + 1)):
        if task.shift == 2 and len(base.terms) == 1 and not depends_on(slice(at + 1, at + 2)):
            yield LABELS_SHIFTED_TWICE.finding(
                "The labels are shifted twice, so each position is trained to predict the token after the next one.",
                where,
                help="Shift once. A Hugging Face model shifts its labels itself, so give it labels=input_ids.",
            )
        else:
            yield Note("no position sees its future" + ", as far as rounding lets it show" * lab.precision.is_coarse)
    elif task.shift:
        yield _sees_future(lab, base, task, at)
    elif not depends_on(slice(answer + 1, None)) and depends_on(slice(0, answer)):  # causal, so no autoencoder
        yield LABELS_NOT_SHIFTED.finding(
            "The labels are not shifted: each position's target is its own input token, so the model learns to copy.",
            where,
            help="Compare logits[:, :-1] with tokens[:, 1:].",
        )


def _is_autoencoder(trace: Observation, task: _Task) -> bool:
    """An encoder may read the whole sequence. The signs are layers that read two lengths of it, or a VAE's noise."""
    # Only a layer's first input counts, since attention also gets a mask that is made from the tokens.
    read = ((op, next(source for source in op.inputs if source.fields)) for op in trace.layers)
    readers = [op for op, source in read if task.field in source.fields and not source.learned]
    return len({op.input_shapes[0] for op in readers}) > 1 or any(
        op.name.startswith(("randn", "normal")) for op in trace.upstream
    )


def _find_tasks(lab: Lab, trace: Observation) -> Iterator[_Task]:
    """The input fields that equal the target once they are moved along by up to two positions."""
    term, fields = trace.main, batches.tensors(trace.batch.data)
    if term is None or not (term.has_labels or term.name in REGRESSING):
        return
    for name in sorted(term.predictor.fields & fields.keys()):
        field = fields[name]
        if field.ndim < 2 or field.is_floating_point() == term.has_labels:
            continue
        if term.has_labels:
            axes = (1, 0) if len(field) == lab.sampler.size(trace.batch) else (0, 1)
            tasks = [_Task(name, a, shift, first) for shift in (1, 2, 0) for a in axes for first in (False, True)]
        else:
            tasks = [_Task(name, axis, 1, False) for axis in (1, -1)]
        if task := next((task for task in tasks if _matches(term, task.of(trace.batch).cpu(), task)), None):
            yield task


def _matches(term: Term, field: Tensor, task: _Task) -> bool:
    if not field.numel() or term.target.numel() % len(field):
        return False
    if not term.has_labels and (term.target.ndim != field.ndim or len(term.target) != len(field)):
        return False
    target = _by_position(term.target, task, len(field))
    source = field.reshape(*field.shape[:2], -1)[:, task.shift :]
    length = min(target.shape[1], source.shape[1])
    if length < 3 or target.shape[2] != source.shape[2] or target.shape[1] > field.shape[1]:
        return False
    compared = _counted(term, task, len(field))[:, :length]
    wanted, given = target[:, :length][compared], source[:, :length][compared]
    return len(wanted.unique()) > 1 and len(wanted) >= 8 and torch.equal(wanted, given.to(wanted.dtype))


def _counted(term: Term, task: _Task, rows: int) -> Tensor:
    """Which targets the loss does not ignore, by position."""
    return _by_position(term.counted if term.has_labels else torch.ones_like(term.target, dtype=torch.bool), task, rows)


def _by_position(values: Tensor, task: _Task, rows: int) -> Tensor:
    """Reshapes to [row, position, feature]."""
    if task.time_first:
        return values.reshape(-1, rows, 1).transpose(0, 1)
    if values.ndim < 3:
        return values.reshape(rows, -1, 1)
    return values.movedim(task.axis, 1).flatten(2)


def _altered(batch: Batch, task: _Task, positions: slice) -> Batch:
    """The batch with other values at these positions. Tokens are swapped for others in it, so they stay valid."""
    data = batches.clone(batch.data)
    field = batches.tensors(data)[task.field]
    part = field.movedim(task.axis, 1)[:, positions]
    if field.is_floating_point():
        part += field.std()
    else:
        tokens = field.unique()
        part.copy_(tokens[(torch.searchsorted(tokens, part.contiguous()) + len(tokens) // 2) % len(tokens)])
    return batch._replace(data=data)


def _sees_future(lab: Lab, base: Observation, task: _Task, at: int) -> Finding:
    answer, culprit = at + task.shift, None
    length = task.of(base.batch).shape[1]
    for op, (before, after) in compare_outputs(lab, base.batch, _altered(base.batch, task, slice(answer, answer + 1))):
        axes = [axis for axis, size in enumerate(op.shape) if size in (length, length - task.shift)]
        if op.learned and len(axes) == 1 and changed(lab, before, after).narrow(axes[0], 0, at + 1).any():
            culprit = op
            break
    return SEES_THE_FUTURE.finding(
        f"{_describe_cause(culprit)}, so each position can read the future item that it has to predict.",
        [*(culprit.place.where() if culprit else []), task.field],
        evidence={"experiment": f"changing input {answer} changes the prediction of it, at position {at}"},
        help="Pass is_causal=True or a causal mask, pad convolutions on the left only, and run RNNs one way.",
    )


def _describe_cause(culprit: Op | None) -> str:
    if culprit is None:
        return "The model is not causal"
    if "attention" in culprit.name or culprit.name in ("matmul", "bmm", "einsum"):
        return "Attention has no causal mask, or a wrong one"
    return f"{culprit.name} is not causal"
