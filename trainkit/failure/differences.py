"""How the failed step differs from those before it: in its batch, its learning rate or a climbing loss."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainkit.data import batches
from trainkit.storage.history import Row

BatchSpec = dict[str, tuple[str, str, tuple[int, ...]]]  # each field's dtype, device and shape

_LR_JUMP_RATIO, _CLIMB_RATIO = 3.0, 10.0


class RecentSteps(NamedTuple):
    rows: Sequence[Row] = ()  # the latest metrics
    specs: Sequence[BatchSpec] = ()  # of a selection of earlier batches
    lr: float | None = None  # of the failed step


class Climb(NamedTuple):
    name: str
    step: int
    start: float
    end: float

    def __str__(self) -> str:
        return f"the {self.name} had been climbing since step {self.step}, from {self.start:.3g} to {self.end:.3g}"


def spec_of(data: Any) -> BatchSpec:
    return {
        name: (str(tensor.dtype).removeprefix("torch."), tensor.device.type, tuple(tensor.shape))
        for name, tensor in batches.tensors(data).items()
        if not tensor.is_nested
    }


def differences(data: Any, size: int, batch_size: int | None, past: RecentSteps) -> Iterator[str]:
    if batch_size and size < batch_size:
        yield f"a short batch, of {size} samples instead of {batch_size}"
    for name, (dtype, device, shape) in spec_of(data).items():
        usual = [spec[name] for spec in past.specs if name in spec]
        if not usual:
            continue
        if all(dtype != earlier[0] for earlier in usual):
            yield f"{name} has dtype {dtype} instead of {usual[-1][0]}"
        if all(device != earlier[1] for earlier in usual):
            yield f"{name} is on device {device} instead of {usual[-1][1]}"
        if _is_unusual(shape, [earlier[2] for earlier in usual], size):
            yield f"{name} has an unusual length: shape {list(shape)}, after ones like {list(usual[-1][2])}"
    if jump := lr_jump(past):
        yield jump
    if rise := climb(past):
        yield str(rise)


def lr_jump(past: RecentSteps) -> str | None:
    rise = climb(past)
    for prefix in _prefixes(past.rows):
        rates = [(row["step"], row[f"{prefix}lr"]) for row in past.rows if row.get(f"{prefix}lr")]
        if not rates:
            continue
        if past.lr and not prefix:  # with phases, it may be another one's rate
            rates.append((rates[-1][0] + 1, past.lr))
        # Look at the last 20 steps, or from 5 steps before a climb if that began earlier.
        since = min(rates[-1][0] - 20, rise.step - 5) if rise else rates[-1][0] - 20
        for (_, before), (step, after) in itertools.pairwise(rates):
            if step > max(since, 2) and after > _LR_JUMP_RATIO * before:  # a warm-up's first steps jump too
                return f"the learning rate{_of_phase(prefix)} jumped from {before:.3g} to {after:.3g} at step {step}"
    return None


def climb(past: RecentSteps) -> Climb | None:
    # A phase's loss may be an adversary's, which can climb in a healthy run.
    norms = [(f"{prefix}grad_norm", f"gradient norm{_of_phase(prefix)}") for prefix in _prefixes(past.rows)]
    for key, name in (*norms, ("loss", "loss")):
        rows = [row for row in past.rows if row.get(key)]
        values = [abs(row[key]) for row in rows]
        if len(values) < 2:
            continue
        baseline = statistics.quantiles(values, n=4, method="inclusive")[0]
        # The climb starts at the last value near the lower quartile, or at a clearly lower one just before that.
        start = max(index for index, value in enumerate(values) if value <= 2 * baseline)
        while start and (low := min(values[max(start - 5, 0) : start])) < values[start] / 1.5:
            start = values.index(low, max(start - 5, 0))
        # It counts if it ends far above the highest of the 50 steps before it.
        if values[-1] > _CLIMB_RATIO * max(values[max(start - 50, 0) : start + 1]):
            return Climb(name, rows[start]["step"], rows[start][key], rows[-1][key])
    return None


def _prefixes(rows: Sequence[Row]) -> list[str]:
    """Those of the phases' metrics, or only the empty one."""
    names = dict.fromkeys(name for row in rows for name in row)
    found = [name.removesuffix("grad_norm") for name in names if name.endswith("/grad_norm")]
    return [""] if "loss" in names or not found else [prefix for prefix in found if f"{prefix}lr" in names]


def _of_phase(prefix: str) -> str:
    return f" of phase {prefix.removesuffix('/')}" if prefix else ""


def _is_unusual(shape: tuple[int, ...], usual: list[tuple[int, ...]], size: int) -> bool:
    alike = [earlier for earlier in usual if len(earlier) == len(shape)]
    return not alike or any(
        not min(lengths) <= length <= max(lengths)
        for length, lengths in zip(shape, zip(*alike, strict=True), strict=True)
        if length != size or max(lengths) < length  # skips the batch axis, since a short batch is reported apart
    )
