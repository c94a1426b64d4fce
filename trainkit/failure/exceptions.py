"""The cause of an exception in a step."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainkit.analysis import cures
from trainkit.analysis.graph import Op
from trainkit.analysis.memory import read_memory
from trainkit.data import IndexedSource, take_rows, tensors
from trainkit.failure import blame, numerics
from trainkit.failure.attempt import Attempt
from trainkit.failure.differences import climb
from trainkit.failure.inquiry import FIX_SAMPLE_HINT, Inquiry
from trainkit.findings import FAILED_STEP, Code, Finding

_ACTIVITY_NAMES = {"load": "loading", "update": "the update", "callback": "a callback", "between": "the run"}


LABEL_OUT_OF_RANGE = Code(
    "label-out-of-range",
    severity="error",
    stage="data scan",
    means="a class label is negative or not below the number of outputs, or a binary cross-entropy target is outside "
    "0 to 1.",
    measured="each label, against the scores and `ignore_index` that reach the loss. Where the loss is unknown, "
    "one negative value in under 10% of samples is a warning.",
    fix='correct the labels, subtract 1 if they count from 1, or pass the code for "no label" as `ignore_index`.',
    limits="a loss of your own may use a rare negative label on purpose. Labels that the step recodes are not checked.",
    symptoms=(*FAILED_STEP, "targets-not-probabilities"),
    cure=cures.mend_fields(torch.zeros_like),
)

INDEX_OUT_OF_RANGE = Code(
    "index-out-of-range",
    severity="error",
    stage="data scan",
    means="a token or other id has no row in the embedding that it is looked up in.",
    measured="each field, or column of one, against the size of its table.",
    fix="make the embedding as large as the vocabulary, added tokens included, and pad with a real id.",
    limits="ids that the model changes before the lookup are not checked.",
    symptoms=FAILED_STEP,
    cure=cures.mend_fields(torch.zeros_like),
)

EXCEPTION = Code(
    "exception",
    severity="error",
    stage="failure",
    means="loading, the forward or backward pass, the update or a callback raised, and no other code fits.",
    measured="`where` has the module and your line. For a pass, samples are blamed if other batches pass and a search "
    "of about 100 subsets at most finds the ones that fail. If the analysis itself fails, `evidence` has `not "
    "explained`.",
    fix="mend the named samples or pass `skip_samples`. If there are none, mend the code, and replay the step to test "
    "it.",
    limits="a named sample may be valid, and only the first to meet a bug in the code.",
)

SHORT_LAST_BATCH = Code(
    "short-last-batch",
    severity="error",
    stage="failure",
    means="the step cannot take the smaller batch at the end of an epoch.",
    measured="the batch is under the loader's size, and passes when its samples are repeated up to that size. `where` "
    "is the operation that raised, or an earlier `view` or `reshape` that asks for the full size. In preflight it is "
    "a warning if the run ends before that batch, or with `on_failure=skip`.",
    fix="take the batch size from the input, as `x.shape[0]`, or set `drop_last=True`.",
    limits="a batch that `skip_samples` has shortened gets this code too, with that as its cause.",
)

OUT_OF_MEMORY = Code(
    "out-of-memory",
    severity="error",
    stage="failure",
    means="an allocation failed, in main memory or on a device.",
    measured="by the exception's type or text. The step is not run again, and `evidence` has a reading of the memory.",
    fix="lower the batch size and raise `accumulate` to match, or use `precision=bf16`.",
    limits="the cause may be a leak, one very long sample, or another process on the device.",
)

WORKER_DIED = Code(
    "worker-died",
    severity="error",
    stage="failure",
    means="a worker process of the loader crashed, or the system killed it for its memory.",
    measured="by torch's error, or by a connection to a worker that breaks during loading. `evidence` has a reading "
    "of the memory.",
    fix="replay without workers to see where it crashes. If memory is short, use fewer workers.",
    limits="the worker may have been loading a later batch than the step's.",
)


def cause(inquiry: Inquiry) -> Finding:
    finder, _ = inquiry.trace()
    inquiry.op = finder.current
    if finder.in_backward and finder.current is not None and not inquiry.place.file:
        inquiry.place = finder.current.place
    if found := _out_of_range(inquiry) or _empty_batch(inquiry) or _short_batch(inquiry, finder.ops):
        return found
    # Once the weights have diverged, some sample is the first to fail a range check, but it is not the cause.
    effect = f"the {inquiry.failure.activity} pass raises {inquiry.failure.headline}"
    if climb(inquiry.past) and _passes_with_small_weights(inquiry) and (found := numerics.divergence(inquiry, effect)):
        return found
    inquiry.search_for_samples()
    if not inquiry.rows:
        return _only_in_eval_mode(inquiry) or symptom(inquiry)
    message = f"{inquiry.sample_names} made the {inquiry.failure.activity} pass raise {inquiry.failure.headline}"
    return inquiry.finding(EXCEPTION, message, FIX_SAMPLE_HINT)


def symptom(inquiry: Inquiry) -> Finding:
    failure = inquiry.failure
    subject = _ACTIVITY_NAMES.get(failure.activity, f"the {failure.activity} pass")
    if is_out_of_memory(failure.error):
        inquiry.evidence |= {"error": failure.headline, "memory": str(read_memory())}
        hint = "Lower the batch size and raise `accumulate` to match, or use precision=bf16."
        return inquiry.finding(OUT_OF_MEMORY, f"{subject} ran out of memory.", hint)
    if failure.is_dead_worker:
        inquiry.evidence |= {"error": failure.headline, "memory": str(read_memory())}
        hint = "It crashed, or the system killed it for its memory. Replay without workers to see where."
        return inquiry.finding(WORKER_DIED, "a worker of the loader died.", hint)
    if failure.activity == "update":
        inquiry.evidence["blame"] = "no sample is to blame: the loss and gradients were fine"
    hint = "Mend the line that raised, or what it was given."
    return inquiry.finding(EXCEPTION, f"{subject} raised {failure.headline}", hint)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and ("can't allocate memory" in str(error) or "out of memory" in str(error)):
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _only_in_eval_mode(inquiry: Inquiry) -> Finding | None:
    if not inquiry.attempt.validating or not (inside := _outputs_by_mode(inquiry)):
        return None
    in_training, in_eval = inside
    message = (
        f"in eval mode the model returns a {in_eval}, where in training it returns a {in_training}, "
        f"so validation raises {inquiry.failure.headline}"
    )
    hint = (
        'A detector gives no loss in eval mode. When not model.training, return {"prediction": ..., "target": ...} '
        "from a step_fn, and score those with metrics."
    )
    return inquiry.finding(EXCEPTION, message, hint)


def _outputs_by_mode(inquiry: Inquiry) -> list[str] | None:
    """The types that the model returns in training and in eval mode, if they differ and only the first works."""
    types: list[str] = []
    model, attempt = inquiry.step.program.model, inquiry.attempt
    for validating in (False, True):
        seen: list[str] = []
        attempt.reset()
        # Through the base class, since a scripted model refuses hooks, and yet calls them.
        with torch.nn.Module.register_forward_hook(model, lambda *call, seen=seen: seen.append(type(call[2]).__name__)):
            fails = Attempt(inquiry.step, lambda: None, validating)([inquiry.batch]) is not None
        if fails != validating or not seen:
            return None
        types.append(seen[0])
    return types if len(set(types)) > 1 else None


def _passes_with_small_weights(inquiry: Inquiry) -> bool:
    def shrink() -> None:
        inquiry.attempt.reset()
        for parameter in inquiry.step.program.optimized:
            if parameter.is_floating_point():
                parameter.detach().clamp_(-0.01, 0.01)

    passes = replace(inquiry.attempt, reset=shrink)([inquiry.batch]) is None
    inquiry.attempt.reset()
    return passes


def _empty_batch(inquiry: Inquiry) -> Finding | None:
    fields = [field for field in tensors(inquiry.batch.data).values() if field.ndim and not field.is_nested]
    if not fields or any(len(field) for field in fields):
        return None
    inquiry.rows = [0] if blame.size_of(inquiry.batch) == 1 else []
    return inquiry.finding(
        EXCEPTION,
        f"the batch is empty: every field has 0 rows, so the {inquiry.failure.activity} pass raises "
        f"{inquiry.failure.headline}",
        "Count the batches with ceil(samples / size), and leave out one that a filter has emptied.",
    )


def _short_batch(inquiry: Inquiry, ops: list[Op]) -> Finding | None:
    batch = inquiry.batch
    size, full = blame.size_of(batch), inquiry.source.batch_size if inquiry.source else None
    if not full or size >= full:
        return None
    repeated = take_rows(batch.data, blame.repeat_to_size(range(size), full), size)
    if inquiry.attempt([batch._replace(data=repeated)]):
        return None
    # A reshape to a hard-coded batch size often succeeds, and only a later operation raises.
    if reshape := next((op for op in ops if _reshapes_to_full(op, size, full)), None):
        inquiry.op, inquiry.place = reshape, reshape.place
    inquiry.evidence |= {
        "error": inquiry.failure.headline,
        "blame": f"no sample is to blame: repeated up to {full}, the same samples pass",
    }
    has_skips = isinstance(inquiry.source, IndexedSource) and inquiry.source.has_skipped_samples(batch)
    split = "validation " if inquiry.attempt.validating else ""
    subject = "this batch, less skip_samples, has" if has_skips else f"the short last {split}batch has"
    return inquiry.finding(
        SHORT_LAST_BATCH,
        f"{subject} {size} of {full} samples, a size that the step cannot take.",
        f"Take the batch size from the input, as x.shape[0]{'' if has_skips else ', or set drop_last=True'}.",
    )


def _reshapes_to_full(op: Op, size: int, full: int) -> bool:
    """Whether it asks for the full batch size on the axis that holds the short batch."""
    if op.name not in ("view", "reshape"):
        return False
    asked = [length for length in tree_leaves((op.args, op.kwargs)) if isinstance(length, int)]
    shape = list(op.tensors[0].shape)
    return size in shape and size not in asked and asked[shape.index(size) :][:1] == [full]


def _out_of_range(inquiry: Inquiry) -> Finding | None:
    op = inquiry.op
    if op is None or (found := _indices_and_limit(op)) is None:
        return None
    indices, limit = found[0].cpu().long(), found[1]
    ignored = indices == op.kwargs.get("ignore_index", 0)
    outside = indices[((indices < 0) | (indices >= limit)) & ~ignored]
    if not outside.numel():
        return None
    fields = {name: t.cpu().long() for name, t in tensors(inquiry.batch.data).items() if not t.is_floating_point()}
    # Find the field that the indices came from. An exact copy beats one that only contains the bad values.
    holders = [name for name, field in fields.items() if torch.isin(outside, field).all()]
    holders = [name for name in holders if torch.equal(fields[name].flatten(), indices.flatten())][:1] or holders
    if len(holders) == 1:
        inquiry.fields = holders
        inquiry.rows = blame.rows_where(torch.isin(fields[holders[0]], outside), inquiry.batch)
    else:
        inquiry.search_for_samples()
    inquiry.evidence["error"] = inquiry.failure.headline
    values = ", ".join(map(str, outside.unique()[:5].tolist()))
    if op.name == "embedding":
        return inquiry.finding(
            INDEX_OUT_OF_RANGE,
            f"{inquiry.samples_have} index {values}, but the embedding has rows 0 to {limit - 1}.",
            "Mend the indices, or enlarge the embedding.",
        )
    return inquiry.finding(
        LABEL_OUT_OF_RANGE,
        f"{inquiry.samples_have} label {values}, out of range for classes 0 to {limit - 1}.",
        "Mend the labels, or give the model one output for each class.",
    )


def _indices_and_limit(op: Op) -> tuple[Tensor, int] | None:
    """What this operation uses as indices, and how many rows or classes they may pick from."""
    match op.name, op.tensors:
        case "cross_entropy" | "nll_loss", [scores, target, *_] if scores.ndim and not target.is_floating_point():
            fits = target.shape == scores.shape[:1] + scores.shape[2:]
            return (target, scores.shape[1]) if fits and scores.ndim > 1 else None
        case "embedding", [indices, weight] if not indices.is_floating_point():
            return indices, len(weight)
        # The default of num_classes is -1, which sets no limit.
        case "one_hot", [indices] if (classes := [*op.args[1:], *op.kwargs.values(), -1][0]) > 0:
            return indices, classes
    return None
