"""The cause of a batch that could not be loaded or collated."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from trainkit.data import Batch, IndexedSource, leaves, reseed
from trainkit.failure import exceptions
from trainkit.failure.attempt import Failure
from trainkit.failure.blame import other_indices
from trainkit.failure.inquiry import FIX_SAMPLE_HINT, Inquiry
from trainkit.findings import FAILED_STEP, Code, Finding

_REFERENCE_SAMPLES = 8  # samples from outside the batch, since a small batch cannot show what is usual


UNREADABLE_SAMPLE = Code(
    "unreadable-sample",
    severity="error",
    stage="data scan",
    means="the dataset or the collate function raises on these samples.",
    measured="each sample of a batch that fails is loaded again alone.",
    fix="repair or remove the file, or pass `skip_samples`.",
    limits="the cause may have been temporary, such as a network error.",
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
    again = source.fetch(batch.indices, batch.epoch, batch.number)  # in this process, to get a traceback
    if again.error is not None:
        inquiry.set_failure(Failure(again.error, "load"))
    else:
        inquiry.evidence["re-run"] = "it loads now, in the main process"
    specs = _sample_specs(source, batch.indices, batch.epoch, batch.number)
    unreadable = {row for row, spec in enumerate(specs) if spec is None}
    if batch.failed_index is not None:
        unreadable.add(batch.indices.index(batch.failed_index))
    inquiry.rows = sorted(unreadable)
    if not unreadable and again.error is not None:
        if misfit := find_misfit(source, batch):
            return _misshapen(inquiry, misfit)
        inquiry.search_for_samples()
    if not inquiry.rows:
        return exceptions.symptom(inquiry)
    message = f"{inquiry.sample_names} cannot be loaded: {inquiry.failure.headline}"
    return inquiry.finding(UNREADABLE_SAMPLE, message, FIX_SAMPLE_HINT)


def find_misfit(source: IndexedSource, batch: Batch) -> Misfit | None:
    """Picks the varying field on which most samples agree. One that varies more may be padded by a collate_fn."""
    own = batch.indices or []
    specs = _sample_specs(source, own + other_indices(source, batch, _REFERENCE_SAMPLES), batch.epoch, batch.number)
    voters = [spec or {} for row, spec in enumerate(specs) if spec or row < len(own)]
    candidates = []  # for each field that varies in the batch; the first two items rank them
    for field in dict.fromkeys(name for spec in voters for name in spec):
        found = [spec.get(field, "missing") for spec in voters]
        if len(set(found[: len(own)])) > 1:
            usual, count = Counter(found).most_common(1)[0]
            candidates.append((count, usual != "missing", field, found[: len(own)], usual))
    if not candidates:
        return None
    count, _, field, found, usual = max(candidates, key=lambda candidate: candidate[:2])
    if count <= len(voters) / 2:
        return Misfit([], field, ", then ".join(list(dict.fromkeys(found))[:3]), None)
    rows = [row for row, spec in enumerate(found) if spec != usual]
    return Misfit(rows, field, found[rows[0]], usual)


def _misshapen(inquiry: Inquiry, misfit: Misfit) -> Finding:
    inquiry.rows, inquiry.fields, inquiry.evidence["error"] = misfit.rows, [misfit.field], inquiry.failure.headline
    if misfit.usual is None:
        message = f"the samples cannot be collated, because {misfit.field} varies: it is {misfit.found}."
        return inquiry.finding(MISSHAPEN_SAMPLE, message, "Bring the samples to one size, or pad them in a collate_fn.")
    message = f"in {inquiry.sample_names}, {misfit.field} is {misfit.found}; in the others it is {misfit.usual}."
    return inquiry.finding(MISSHAPEN_SAMPLE, message, FIX_SAMPLE_HINT)


def _sample_specs(source: IndexedSource, indices: list[Any], epoch: int, number: int) -> list[dict[str, str] | None]:
    """For each sample, its fields' shapes or types; None if it raises. The seeds are the batch's own."""
    reseed(source.seed, f"{source.split}/fetch", epoch, number)
    specs: list[dict[str, str] | None] = [None] * len(indices)
    for row, index in enumerate(indices):
        with suppress(Exception):
            specs[row] = {name: _describe_leaf(leaf) for name, leaf in leaves(source.dataset[index])}
    return specs


def _describe_leaf(leaf: Any) -> str:
    if len(getattr(leaf, "shape", ())):
        return f"of shape {list(leaf.shape)}"
    return "a number" if isinstance(leaf, int | float) or hasattr(leaf, "shape") else type(leaf).__name__
