"""The cause of a batch that could not be loaded or collated."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from trainkit.data import Batch, IndexedSource, leaves, reseed
from trainkit.failure import exceptions
from trainkit.failure.attempt import Failure
from trainkit.failure.blame import other_indices
from trainkit.failure.inquiry import MEND_SAMPLE, Inquiry
from trainkit.findings import FAILED_STEP, Code, Finding

_REFERENCES = 8  # samples from outside the batch, which settle what is usual when the batch is small


UNREADABLE_SAMPLE = Code(
    "unreadable-sample",
    severity="error",
    stage="data scan",
    means="the dataset or the collate function raises on these samples.",
    measured="each sample of a batch that fails is loaded again alone.",
    fix="repair or remove the file, or pass `skip_samples`.",
    limits="if the cause has passed, as a network error may.",
    symptoms=FAILED_STEP,
)

MISSHAPEN_SAMPLE = Code(
    "misshapen-sample",
    severity="error",
    stage="data scan",
    means="a sample's shape, dtype or fields differ from the others', and collating or the step fails on it.",
    measured="the samples of a failing batch vote on what is usual. Lengths that the collate function pads, or that "
    "the step accepts, are not reported.",
    fix="convert the sample (a grey image among colour ones, float64 among float32), or pad in a `collate_fn`.",
    limits="without a step, a rare shape at batch size 1 is a warning even if the model accepts it.",
    symptoms=FAILED_STEP,
)


class Misfit(NamedTuple):
    """Samples that cannot be collated with the rest of their batch."""

    rows: list[int]
    field: str
    found: str
    usual: str | None  # None if the samples agree on nothing


def cause(inquiry: Inquiry) -> Finding:
    batch, source = inquiry.batch, inquiry.source
    if not isinstance(source, IndexedSource) or not batch.indices:
        return exceptions.symptom(inquiry)
    again = source.fetch(batch.indices, batch.epoch, batch.number)  # here, where its frames can be seen
    if again.error is not None:
        inquiry.take(Failure(again.error, "load"))
    else:
        inquiry.evidence["re-run"] = "it loads now, in the main process"
    forms = _forms(source, batch.indices, batch.epoch, batch.number)
    unreadable = {row for row, form in enumerate(forms) if form is None}
    if batch.failed_index is not None:
        unreadable.add(batch.indices.index(batch.failed_index))
    inquiry.rows = sorted(unreadable)
    if not unreadable and again.error is not None:
        if misfit := find_misfit(source, batch):
            return _misshapen(inquiry, misfit)
        inquiry.experiment()
    if not inquiry.rows:
        return exceptions.symptom(inquiry)
    message = f"{inquiry.guilty} cannot be loaded: {inquiry.failure.headline}"
    return inquiry.finding(UNREADABLE_SAMPLE, message, MEND_SAMPLE)


def find_misfit(source: IndexedSource, batch: Batch) -> Misfit | None:
    """The field on which the samples agree best short of wholly, since a collate_fn may pad the others."""
    own = batch.indices or []
    forms = _forms(source, own + other_indices(source, batch, _REFERENCES), batch.epoch, batch.number)
    voters = [form or {} for row, form in enumerate(forms) if form or row < len(own)]
    verdicts = []
    for field in dict.fromkeys(name for form in voters for name in form):
        found = [form.get(field, "missing") for form in voters]
        if len(set(found[: len(own)])) > 1:
            usual, count = Counter(found).most_common(1)[0]
            verdicts.append((count, usual != "missing", field, found[: len(own)], usual))
    if not verdicts:
        return None
    count, _, field, found, usual = max(verdicts, key=lambda verdict: verdict[:2])
    if count <= len(voters) / 2:
        return Misfit([], field, ", then ".join(list(dict.fromkeys(found))[:3]), None)
    rows = [row for row, form in enumerate(found) if form != usual]
    return Misfit(rows, field, found[rows[0]], usual)


def _misshapen(inquiry: Inquiry, misfit: Misfit) -> Finding:
    inquiry.rows, inquiry.fields, inquiry.evidence["error"] = misfit.rows, [misfit.field], inquiry.failure.headline
    if misfit.usual is None:
        message = f"the samples cannot be collated, because {misfit.field} varies: it is {misfit.found}."
        return inquiry.finding(MISSHAPEN_SAMPLE, message, "Bring the samples to one size, or pad them in a collate_fn.")
    message = f"in {inquiry.guilty}, {misfit.field} is {misfit.found}; in the others it is {misfit.usual}."
    return inquiry.finding(MISSHAPEN_SAMPLE, message, MEND_SAMPLE)


def _forms(source: IndexedSource, indices: list[Any], epoch: int, number: int) -> list[dict[str, str] | None]:
    """For each sample, its fields' shapes or types; None if it raises. Random crops fall as they did."""
    reseed(source.seed, f"{source.split}/fetch", epoch, number)
    forms: list[dict[str, str] | None] = [None] * len(indices)
    for row, index in enumerate(indices):
        with suppress(Exception):
            forms[row] = {name: _form(leaf) for name, leaf in leaves(source.dataset[index])}
    return forms


def _form(leaf: Any) -> str:
    if len(getattr(leaf, "shape", ())):
        return f"of shape {list(leaf.shape)}"
    return "a number" if isinstance(leaf, int | float) or hasattr(leaf, "shape") else type(leaf).__name__
