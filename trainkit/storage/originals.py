"""Tells settings and data from state, in the objects that a callback's or a scheduler's state_dict returns whole.

A `self.args` is both: what the run has not changed in it must be as today's program builds it.
"""

import zlib
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from omegaconf import DictConfig
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainkit.analysis import objects
from trainkit.data.contents import checksum
from trainkit.parallel.values import is_dense
from trainkit.storage import classes
from trainkit.storage.buffers import foreign_types

_LARGE = 1 << 20  # bytes


class Mark(NamedTuple):
    checksum: int
    is_data: bool = False  # large, and held beside a dataset or a loader


class Originals:
    """The plain objects that `part` held when the trainer was built, each known by the place where it held it."""

    def __init__(self, part: Any = None) -> None:
        held = objects.nearest(part)
        self._objects = {place: value for place, value in held if place and _is_plain_class(type(value))}
        self._places = {id(value): place for place, value in self._objects.items()}
        self._marks = {place: marks_of(value) for place, value in self._objects.items()}

    def describe(self, value: Any) -> dict[str, Any]:
        """What a checkpoint notes about one: its place, its unchanged fields, and the checksums of its data."""
        if (place := self._places.get(id(value))) is None:
            return {}
        same = self._unchanged(place)
        data = [[name, mark.checksum] for name, mark in same.items() if mark.is_data]
        return {"place": place, "unchanged": list(same), "data": data}

    def find(self, node: dict[str, Any]) -> tuple[Any, set[str]]:
        """Today's object for a saved one, if there is one, and the fields in which it keeps today's values."""
        value = self._objects.get(node["place"]) if "place" in node else None
        if value is None or not classes.is_named(type(value), node):
            return None, set()
        return value, self._unchanged(node["place"]).keys() & node["unchanged"]

    def _unchanged(self, place: str) -> dict[str, Mark]:
        built, now = self._marks[place], marks_of(self._objects[place])
        return {name: mark for name, mark in now.items() if built.get(name) == mark}


def marks_of(value: Any) -> dict[str, Mark]:
    """For each field that may be a setting or data. A `DictConfig` is one field, since it may be read-only."""
    fields: dict[str, Any] = {"": repr(value)} if isinstance(value, DictConfig) else objects.attributes(value)
    holds_data = any(isinstance(field, Dataset | DataLoader) for field in fields.values())
    marks = {}
    for name, field in fields.items():
        if _is_setting(field):
            text = ascii(field).encode()
            marks[name] = Mark(zlib.crc32(text), holds_data and len(text) > _LARGE)
        elif holds_data and type(field) in (Tensor, np.ndarray) and _is_large(field):
            marks[name] = Mark(checksum((tuple(field.shape), field)), True)
    return marks


def _is_plain_class(kind: type) -> bool:
    return kind in (*classes.NAMESPACES.values(), DictConfig) or classes.is_users_own(kind)


def _is_setting(value: Any) -> bool:
    return next(foreign_types(value, (Enum, PurePath), objects.MAX_DEPTH), None) is None


def _is_large(array: Any) -> bool:
    return (isinstance(array, np.ndarray) or is_dense(array)) and array.nbytes > _LARGE
