"""The user's `metrics`, each over a whole validation set, with every sample once on any number of ranks."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data import map_leaves, named_parts
from trainkit.engine.objective import full_precision
from trainkit.findings import first_line
from trainkit.parallel.ranks import Ranks

_MOST_VALUES = 1000  # of one metric, such as one for each class
_PADDING = -100  # of labels, which torch's losses ignore


class MetricError(RuntimeError):
    """One of the user's metrics raised, or gave something other than numbers."""


class Scores:
    """TorchMetrics objects are updated batch by batch. For any other metric, the predictions are kept to the end."""

    def __init__(self, metrics: Mapping[str, Any], ranks: Ranks) -> None:
        self._metrics, self._ranks = metrics, ranks
        self._running = {name: _fresh(m).to(ranks.device) for name, m in metrics.items() if _is_torchmetrics(m)}
        self._kept: list[tuple[tuple[int, int], int, Any]] = []  # a batch's place, its samples, and its pair
        self._is_empty = True

    def add(self, round_: int, samples: int, prediction: Any, target: Any) -> None:
        pair, self._is_empty = map_leaves(full_precision, (prediction, target)), False
        for name, metric in self._running.items():
            with _naming(name):
                metric.update(*pair)
        if len(self._running) < len(self._metrics):
            self._kept.append(((round_, self._ranks.rank), samples, map_leaves(on_cpu, pair)))

    def compute(self) -> dict[str, float]:
        """Every rank must call it, and all get the first one's results."""
        if not self._metrics:
            return {}
        states = {
            name: [map_leaves(on_cpu, m.metric_state) for m in _parts(own)] for name, own in self._running.items()
        }
        everyone = [own for own in self._ranks.gather(None if self._is_empty else (states, self._kept)) if own]
        kept = sorted((batch for _, own in everyone for batch in own), key=lambda batch: batch[0])
        results: dict[str, float] = {}
        for name, metric in self._metrics.items() if everyone else ():
            with _naming(name):
                if name in self._running:
                    value = self._merged(self._running[name], [own[name] for own, _ in everyone]).compute()
                else:  # joined for each, since a metric may write to its arguments
                    value = _apply(metric, *_joined([pair for *_, pair in kept], [samples for _, samples, _ in kept]))
                results.update(_numbers(name, value))
        return self._ranks.broadcast(results)

    def _merged(self, metric: Any, ranks: Sequence[Sequence[Mapping[str, Any]]]) -> Any:
        """As TorchMetrics' own synchronisation does, which hangs or fails if a rank had no batch."""
        if self._ranks.is_alone:
            return metric
        for part, states in zip(_parts(metric), zip(*ranks, strict=True), strict=True):
            part.distributed_available_fn, part._update_count = lambda: False, 1
            for name, reduce in part._reductions.items():
                each = [state[name] for state in states]
                value: Any = torch.stack(each) if isinstance(each[0], Tensor) else [v for own in each for v in own]
                setattr(part, name, reduce(value) if reduce and isinstance(value, Tensor) else value)
        return metric.to(self._ranks.device)


def is_metric(value: Any) -> bool:
    if isinstance(value, type) or _accumulates(value):
        return not isinstance(value, type)
    try:
        inspect.signature(value).bind("prediction", "target")
    except TypeError:
        return False
    except ValueError:  # one that is built in may have no signature
        pass
    return True


def on_cpu(leaf: Any) -> Any:
    """A copy, since a compiled model writes its next output to the same memory."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MetricError(f"the metric {name!r} raised {first_line(error)}") from error


def _accumulates(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _is_torchmetrics(metric: Any) -> bool:
    return isinstance(metric, nn.Module) and _accumulates(metric) and bool(_parts(metric))


def _parts(metric: nn.Module) -> list[Any]:
    """Itself, and the metrics that it wraps."""
    return [part for part in metric.modules() if hasattr(part, "_reductions")]


def _fresh(metric: Any) -> Any:
    """A copy, since the user's step may feed the same object in training."""
    metric = copy.deepcopy(metric)
    metric.reset()
    return metric


def _apply(metric: Any, prediction: Any, target: Any) -> Any:
    if not _accumulates(metric):
        return metric(prediction, target)
    metric = _fresh(metric)
    metric.update(prediction, target)
    return metric.compute()


def _joined(parts: Sequence[Any], samples: Sequence[int]) -> Any:
    """The batches' values as those of one large batch."""
    first = parts[0]
    if isinstance(first, Tensor) or type(first).__module__ == "numpy":
        return _concatenated([torch.atleast_1d(torch.as_tensor(part)) for part in parts])
    if (fields := named_parts(first)) is not None:
        return {name: _joined([(named_parts(part) or {})[name] for part in parts], samples) for name in fields}
    if not isinstance(first, list | tuple):
        return list(parts)
    # A list with an entry for each sample, as of texts or of a detector's boxes, against a tuple of fields.
    are_texts = all(isinstance(entry, str) for entry in first)
    if are_texts or (isinstance(first, list) and [*map(len, parts)] == [*samples]) or len({*map(len, parts)}) > 1:
        return [entry for part in parts for entry in part]
    return tuple(_joined(field, samples) for field in zip(*parts, strict=True))


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """Batches that were padded to different lengths are padded to the longest."""
    rank = max(tensor.ndim for tensor in tensors)
    tensors = [tensor if tensor.ndim == rank else tensor[None] for tensor in tensors]  # one sample, squeezed
    sizes = [max(tensor.shape[axis] for tensor in tensors) for axis in range(rank)]
    filling = _PADDING if tensors[0].dtype.is_signed and not tensors[0].is_floating_point() else 0

    def padded(tensor: Tensor) -> Tensor:
        margins = [margin for axis in range(rank - 1, 0, -1) for margin in (0, sizes[axis] - tensor.shape[axis])]
        return F.pad(tensor, margins, value=filling) if any(margins) else tensor

    return torch.cat([padded(tensor) for tensor in tensors])


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A dict gives `name/key`, and a vector `name/0` and so on."""
    if (fields := value._asdict() if hasattr(value, "_asdict") else named_parts(value)) is not None:
        for key, part in fields.items():
            yield from _numbers(f"{name}/{key}", part)
        return
    try:
        values = torch.as_tensor(on_cpu(value), dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"it must give a number, a vector or a dict of those, not {type(value).__name__}") from None
    if len(values) > _MOST_VALUES:
        raise ValueError(f"it gives {len(values):,} numbers, and at most {_MOST_VALUES:,} are logged")
    yield from [(name, values[0])] if len(values) == 1 else ((f"{name}/{n}", v) for n, v in enumerate(values))
