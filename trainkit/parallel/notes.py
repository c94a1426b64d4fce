"""What the ranks tell each other beside their gradients: the sums behind the loss and the metrics, and some flags.

A note is a row of float64, whatever the gradients' type. The rows are gathered, and added on the host in the order of
the ranks, so the sums are exactly those of `Totals.merged`.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.parallel.strategy import Measurement, Sums

_MOST_NAMES = 256  # or metrics that are named after the step would make the row grow for ever


class Notes:
    """Each name that any rank has given has a place in the row. Its weight is zero in a step without it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._places: dict[str, int] = {}

    def have_room_for(self, measured: Iterable[Measurement]) -> bool:
        return all(name in self._places for name, _, _ in measured)

    def make_room(self, names_by_rank: Iterable[Iterable[str]]) -> None:
        kept = self._places if len(self._places) < _MOST_NAMES else ()
        names = dict.fromkeys([*kept, *(name for names in names_by_rank for name in names)])
        self._places = {name: 2 * number for number, name in enumerate(names)}

    def write(self, measured: Iterable[Measurement], flags: Sequence[bool]) -> Tensor:
        """It does not wait for values that are still on the accelerator."""
        sums: list[Any] = [0.0] * (2 * len(self._places))
        for name, value, weight in measured:
            if (place := self._places.get(name)) is not None:
                weight = _number(weight)
                sums[place] += _weighted(_number(value), weight)
                sums[place + 1] += weight
        known = struct.pack(f"{len(sums)}d", *(0.0 if isinstance(number, Tensor) else number for number in sums))
        bits = np.packbits(flags).tobytes()
        row = torch.frombuffer(bytearray(known + bits + bytes(-len(bits) % 8)), dtype=torch.float64)
        row = row.to(self._device, non_blocking=True)
        for place, number in enumerate(sums):
            if isinstance(number, Tensor):
                row[place] = number
        return row

    def read(self, rows: Tensor, norm: Tensor | float) -> tuple[Sums, list[int], float]:
        """The sums of all ranks, the flags that any has raised, and `norm`."""
        table, norm = _fetch_notes(rows, norm)
        end = 2 * len(self._places)
        with np.errstate(all="ignore"):  # a metric may be infinite
            totals = table[:, :end].sum(0).tolist()  # along this axis, NumPy adds one row after another
        sums = {name: (totals[place], totals[place + 1]) for name, place in self._places.items()}
        return sums, np.unpackbits(np.bitwise_or.reduce(table.view(np.uint8)[:, 8 * end :])).tolist(), norm


def _fetch_notes(rows: Tensor, norm: Tensor | float) -> tuple[np.ndarray, float]:
    """The step's one wait for the accelerator. The watchdog knows this function by its name."""
    if isinstance(norm, Tensor) and norm.device == rows.device:
        both = torch.cat([rows.view(-1), norm.double().view(1)]).cpu().numpy()
        return both[:-1].reshape(rows.shape), float(both[-1])
    return rows.cpu().numpy(), float(norm)


def _number(value: Any) -> Any:
    """A float, unless it lies on an accelerator. There it passes through float32, as in `to_floats`."""
    if not isinstance(value, Tensor):
        return float(value)
    return float(value.item()) if value.is_cpu else value.detach().float().double()


def _weighted(value: Any, weight: Any) -> Any:
    """A batch with no weight adds nothing, though its mean over no targets is NaN."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0)
    return value * weight if weight else 0.0
