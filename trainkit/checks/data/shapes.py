"""Samples whose shape or dtype gets through the collate function, and then breaks the step."""

import re
from collections import Counter, defaultdict
from typing import Any

from trainkit.analysis.arrays import Rows
from trainkit.data import Batch, IndexedSource, batches
from trainkit.findings import check
from trainkit.preflight import Results, Survey, keeps_row_order, misshapen_finding, unique_indices

Form = tuple[tuple[str, str], ...]  # each field's name, with its dtype and its shape for one sample

_MAX_FORMS = 4  # more than these is data of varying length
_MAX_BATCHES = 32


class Shapes:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._counts: Counter[Form] = Counter()
        self._batches: dict[Form, list[Batch]] = defaultdict(list)  # only the first keeps its data

    def see(self, rows: Rows) -> None:
        if len(self._counts) <= _MAX_FORMS:
            form = _form(rows.batch.data)
            self._counts[form] += 1
            if len(kept := self._batches[form]) < _MAX_BATCHES:
                kept.append(rows.batch._replace(data=None) if kept else rows.batch)

    def findings(self) -> Results:
        source = self._survey.source
        if not 1 < len(self._counts) <= _MAX_FORMS or not isinstance(source, IndexedSource):
            return
        odd = self._odd_forms()
        good = [form for form, _ in self._counts.most_common() if form not in odd]
        sound = [form for each in good if odd for _, form in _sample_forms(source, self._batches[each][0]) if form]
        if not sound:
            return
        usual, varies = sound[0], len(set(sound)) > 1
        forms = [pair for form in odd for batch in self._batches[form] for pair in _sample_forms(source, batch)]
        # If no sample is flagged, the batch's size is to blame. Where sound samples differ in length, a length is not.
        known = {_kind(form) if varies else form for form in sound}
        if flagged := [(i, form) for i, form in forms if form and (_kind(form) if varies else form) not in known]:
            found, expected = dict(flagged[0][1] or ()), dict(usual)
            field = next(name for name in expected | found if found.get(name) != expected.get(name))
            yield misshapen_finding(
                source,
                "error" if self._survey.step else "warning",
                field,
                samples=unique_indices([index for index, _ in flagged]),
                found=found.get(field, "missing"),
                usual=expected.get(field, "missing"),
            )

    def _odd_forms(self) -> list[Form]:
        if self._survey.step is not None:
            return [form for form, kept in self._batches.items() if self._survey.fails(kept[0])]
        # With no step to try them on, only rare forms count, and only where nothing pads.
        rare = [form for form, count in self._counts.items() if count <= self._counts.total() / 10]
        return rare if keeps_row_order(self._survey.source) else []


@check("data scan", reads="batches")
def watch_shapes(survey: Survey) -> list[Shapes]:
    return [Shapes(survey)]


def _sample_forms(source: IndexedSource, batch: Batch) -> list[tuple[Any, Form | None]]:
    fetched = ((index, source.fetch([index], batch.epoch, batch.number)) for index in batch.indices or ())
    return [(index, None if one.error else _form(one.data)) for index, one in fetched]


def _kind(form: Form) -> Form:
    """Without the sizes."""
    return tuple((name, re.sub(r"(?<=[\[ ])\d+", "", text)) for name, text in form)


def _form(data: Any) -> Form:
    return tuple(
        (name, f"{str(tensor.dtype).removeprefix('torch.')}{[] if tensor.is_nested else list(tensor.shape[1:])}")
        for name, tensor in batches.tensors(data).items()
    )
