"""The cause of a batch that could not be loaded or collated."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from trainkit.data import IndexedSource
from trainkit.data.batches import leaves
from trainkit.data.seeding import reseed
from trainkit.failure import exceptions
from trainkit.failure.attempt import Failure
from trainkit.failure.blame import other_indices
from trainkit.failure.inquiry import MEND_SAMPLE, Inquiry
from trainkit.findings import Finding

_REFERENCES = 8  # samples from outside the batch, which settle what is usual when the batch is small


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
        references = _forms(source, other_indices(source, batch, _REFERENCES), batch.epoch, batch.number)
        if found := _misshapen(inquiry, [form or {} for form in forms], list(filter(None, references))):
            return found
        inquiry.experiment()
    if not inquiry.rows:
        return exceptions.symptom(inquiry)
    message = f"{inquiry.guilty} cannot be loaded: {inquiry.failure.headline}"
    return inquiry.finding(code="unreadable-sample", message=message, hint=MEND_SAMPLE)


def _misshapen(inquiry: Inquiry, forms: list[dict[str, str]], references: list[dict[str, str]]) -> Finding | None:
    verdicts = []
    for field in dict.fromkeys(name for form in forms for name in form):
        found = [form.get(field, "missing") for form in forms]
        if len(set(found)) > 1:
            votes = Counter([*found, *(form.get(field, "missing") for form in references)])
            usual, count = votes.most_common(1)[0]
            verdicts.append((count / votes.total(), usual != "missing", field, found, usual))
    if not verdicts:
        return None
    # The field on which the samples agree best, since a collate_fn may pad the others.
    agreement, _, field, found, usual = max(verdicts, key=lambda verdict: verdict[:2])
    inquiry.fields, inquiry.evidence["error"] = [field], inquiry.failure.headline
    if agreement <= 0.5:
        some = ", then ".join(list(dict.fromkeys(found))[:3])
        message = f"the samples cannot be collated, because {field} varies: it is {some}."
        hint = "Bring the samples to one size, or pad them in a collate_fn."
    else:
        inquiry.rows = [row for row, form in enumerate(found) if form != usual]
        message = f"in {inquiry.guilty}, {field} is {found[inquiry.rows[0]]}; in the others it is {usual}."
        hint = MEND_SAMPLE
    return inquiry.finding(code="misshapen-sample", message=message, hint=hint)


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
