"""Phrases that many messages need."""

import difflib
from collections.abc import Collection, Iterable


def nearest(word: str, names: Iterable[str]) -> str:
    """A hint that names the closest valid name."""
    names = list(names)
    same_ending = [name for name in names if name.rsplit(".", 1)[-1] == word.rsplit(".", 1)[-1]]
    close = difflib.get_close_matches(word.lower(), same_ending or names, n=1, cutoff=0)
    return f"did you mean {close[0]}?" if close else "there are none"


def listed(names: Iterable[str], most: int = 4) -> str:
    """Such as `a, b and 3 more`."""
    parts = list(names)
    if len(parts) > most:
        parts[most - 1 :] = [f"{len(parts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def grouped(names: Collection[str], everything: Iterable[str]) -> list[str]:
    """The fewest module paths that cover these parameters and no others."""
    others = {parent for name in everything if name not in names for parent in _parents(name)}
    return list(dict.fromkeys(next((p for p in _parents(name) if p not in others), name) for name in names))


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def counted(count: int, noun: str) -> str:
    """Such as `1 layer` or `1,200 layers`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """The error in one line. A loader worker's error ends with that line, after the worker's traceback."""
    lines = str(error).strip().splitlines() or [""]
    if lines[0].startswith("Caught ") and "worker" in lines[0]:
        return lines[-1][:300]
    return f"{type(error).__name__}: {lines[0][:300]}".removesuffix(": ")
