"""A run's metrics, read from its metrics.jsonl, so that they take no memory while it trains."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

Row = dict[str, Any]


def read_lines(path: Path) -> Iterator[Row]:
    """The records of a JSON Lines file, without any that a kill or a full disk cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        while lines := file.readlines(1 << 18):
            try:  # parsing many lines in one call is much faster for a long run
                yield from json.loads(b"[%b]" % b",".join(lines))
            except ValueError:
                for line in lines:
                    with suppress(ValueError):
                        yield json.loads(line)


def cut_after(path: Path, step: int, keep: Callable[[Row], None]) -> int:
    """Removes the rows after `step`, and any that is damaged. Gives the rest to `keep`, and returns the last's size."""
    end = size = 0
    with path.open("r+b") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                break
            if row["step"] > step or not line.endswith(b"\n"):
                break
            keep(row)
            end, size = end + len(line), len(line)
        file.truncate(end)
    return size


class History(Sequence[Row]):
    """A row for each step: `history[-1]["loss"]`. A name gives a column: `history["val/loss"]`."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._cached: tuple[Any, list[Row]] = (None, [])

    def __iter__(self) -> Iterator[Row]:
        return read_lines(self.path) if self.path else iter(())

    def __len__(self) -> int:
        return len(self._rows())

    @overload
    def __getitem__(self, key: int) -> Row: ...
    @overload
    def __getitem__(self, key: slice) -> list[Row]: ...
    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    def __getitem__(self, key: int | slice | str) -> Any:
        if not isinstance(key, str):
            return self._rows()[key]
        if column := [row[key] for row in self if key in row]:
            return column
        raise KeyError(key)

    def __contains__(self, item: object) -> bool:
        return any(item in row if isinstance(item, str) else item == row for row in self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"History({str(self.path)!r})"

    def _rows(self) -> list[Row]:
        stat = self.path.stat() if self.path and self.path.exists() else None
        version = stat and (stat.st_size, stat.st_mtime_ns)
        if version != self._cached[0]:
            self._cached = (version, list(iter(self)))  # list(self) would call __len__, and so recurse
        return self._cached[1]
