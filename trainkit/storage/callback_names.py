"""Tells callbacks of one class apart by how they were built, so that each gets its own state on a resume."""

import zlib
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

from trainkit.analysis import objects

Marks = Mapping[str, Sequence[int]]  # by the name of a callback


def marks_of(callback: Any) -> list[int]:
    """A checksum of each plain attribute. The value itself is not stored, since it may be a tracker's key."""
    texts = ((name, _text(value)) for name, value in objects.attributes(callback).items())
    return [zlib.crc32(ascii((name, text)).encode()) for name, text in texts if text is not None]


def match(saved: Marks, live: Marks) -> tuple[dict[str, str], list[str]]:
    """The name under which each of today's callbacks was saved, or else a free one. Also those that are a guess."""
    names, guessed = dict[str, str](), list[str]()
    for kind in dict.fromkeys(name.rstrip("+") for name in live):
        old, new = ({name: set(side[name]) for name in side if name.rstrip("+") == kind} for side in (saved, live))
        # A mark that only one side has, such as the time of day, tells nothing.
        known = set().union(*old.values()) & set().union(*new.values())
        for label in [*(marks & known for marks in new.values()), None]:  # None takes all that are left
            before, now = ([name for name in side if label in (None, side[name] & known)] for side in (old, new))
            if len(before) != len(now):
                guessed += before[: len(now)]
            for was, name in zip(before, now, strict=False):
                names[name] = was
                del old[was], new[name]
        for name in new:
            names[name] = kind
            while names[name] in saved or [*names.values()].count(names[name]) > 1:
                names[name] += "+"
    return names, guessed


def _text(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) <= objects.MAX_ITEMS:
        return repr([_text(item) for item in value if not isinstance(item, list | tuple)])
    if isinstance(value, int | float | str | Enum | PurePath):
        return repr(value)
    return getattr(value, "__qualname__", None) if callable(value) else None
