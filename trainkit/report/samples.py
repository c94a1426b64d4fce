"""Writes samples.json: a few samples as the model saw them, so that the report needs no dataset."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.analysis.fields import describe
from trainkit.data import Batch, class_names, file_of, has_values, leaves, named_parts, row_count
from trainkit.report import thumbnails
from trainkit.storage import store

SAMPLES = "samples.json"
_MAX_SAMPLES, _MAX_FIELDS, _MAX_VALUES = 24, 8, 6
_TARGET = re.compile(r"\b(y|labels?|targets?)\W*$")


class _BatchRow(NamedTuple):
    sample: Any  # the dataset index; None in a stream
    data: Any = None  # the whole batch; None if it was not loaded
    row: int = 0
    rows: int = 1


def save_samples(folder: Path, batches: Sequence[Batch], dataset: Any, guilty: Sequence[Any] = ()) -> None:
    """The `guilty` dataset indices come first. Reads no sample from `dataset`, only its names and files."""
    failed = [batch.failed_index for batch in batches if batch.failed_index is not None]
    blamed = {_json_index(index): index for index in (*guilty, *failed)}
    entries = [entry for batch in batches for entry in _batch_rows(batch)]
    present = {_json_index(entry.sample) for entry in entries}
    entries += [_BatchRow(index) for key, index in blamed.items() if key not in present]
    shown = sorted(entries, key=lambda entry: _json_index(entry.sample) not in blamed)[:_MAX_SAMPLES]

    contents = [{} if p.data is None else dict(_fields(p.data, p.row, p.rows)) for p in shown]
    images = [_first_image(fields) for fields in contents]
    scale = thumbnails.shared_scale([pixels for pixels in images if pixels is not None])
    classes, records = class_names(dataset), []
    for entry, fields, pixels in zip(shown, contents, images, strict=True):
        record: dict[str, Any] = {
            "index": _json_index(entry.sample),
            "guilty": _json_index(entry.sample) in blamed,
            "label": _label(fields, classes),
            "file": file_of(dataset, entry.sample),
            "fields": {name: _describe(value) for name, value in list(fields.items())[:_MAX_FIELDS]},
        }
        if pixels is not None:
            record |= {
                "thumbnail": thumbnails.thumbnail(pixels, *scale),
                "range": thumbnails.value_range(pixels),
                "non_finite": int((~np.isfinite(pixels)).sum()),
            }
        records.append(record)
    store.write_text(Path(folder) / SAMPLES, json.dumps({"total": len(entries), "scale": scale, "samples": records}))


def _batch_rows(batch: Batch) -> list[_BatchRow]:
    indices = batch.indices or [None] * (0 if batch.data is None else row_count(batch.data))
    return [_BatchRow(index, batch.data, row, len(indices)) for row, index in enumerate(indices)]


def _fields(value: Any, row: int, rows: int, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """One sample's part of each field. A field that has no part for each sample is given whole."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if isinstance(value, Tensor):
        yield name, value[row] if _has_rows(value, rows) and not value.is_sparse else value
    elif (parts := value._asdict() if hasattr(value, "_fields") else named_parts(value)) is not None:
        for key, part in parts.items():
            step = f"[{key!r}]" if hasattr(value, "keys") else f".{key}"
            yield from _fields(part, row, rows, name + step)
    elif not isinstance(value, list | tuple):
        yield name, value
    elif len(value) == rows and not all(_has_rows(part, rows) for part in value):
        yield from leaves(value[row], name)  # a list of samples: strings, or images of different sizes
    else:
        for number, part in enumerate(value):
            yield from _fields(part, row, rows, f"{name}[{number}]")


def _has_rows(value: Any, rows: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0 and len(value) == rows
    if isinstance(value, list | tuple):
        return len(value) == rows and len({type(item) for item in value}) == 1  # not one (x, y) pair
    return any(_has_rows(part, rows) for part in (named_parts(value) or {}).values())


def _first_image(fields: dict[str, Any]) -> thumbnails.Pixels | None:
    return next((pixels for pixels in map(thumbnails.as_image, fields.values()) if pixels is not None), None)


def _label(fields: dict[str, Any], classes: Sequence[Any]) -> str | None:
    """A single value in a field that is named as a target, or else in the second or third of a tuple."""
    names = [*filter(_TARGET.search, fields), "batch[1]", "batch[2]"]
    candidates = (_values(fields.get(name)) for name in names)
    label = next((values[0] for values in candidates if values and len(values) == 1), None)
    if label is None:
        return None
    if isinstance(label, int) and len(classes):
        return str(classes[label]) if 0 <= label < len(classes) else f"{label} (no such class)"
    return _describe(label)


def _values(value: Any) -> list[Any] | None:
    """The content of a field that is short enough to quote."""
    if isinstance(value, str | int | float):
        return [value]
    is_short = isinstance(value, Tensor) and has_values(value) and value.numel() <= _MAX_VALUES
    return value.flatten().tolist() if is_short else None


def _describe(value: Any) -> str:
    if isinstance(value, str):
        return value if len(value) <= 120 else f"{value[:119]}…"
    if (values := _values(value)) is None:
        return describe(value)
    return ", ".join(f"{number:.4g}" if isinstance(number, float) else str(number) for number in values)


def _json_index(index: Any) -> int | str | None:
    """A sampler may give NumPy or torch integers, or keys of any kind."""
    index = index.tolist() if hasattr(index, "tolist") else index
    return index if isinstance(index, int | None) else str(index)
