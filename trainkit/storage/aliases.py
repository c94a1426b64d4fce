"""Encodes callbacks' states so that what was one object, or one piece of memory, comes back as one."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis.copies import Region, is_dense
from trainkit.storage.encoder import Encoded, Encoder

_LINKED = (None, "dict", "counter", "deque", "set", "record", "object", "generator", "module", "stateful", "objects")
_GAPS = 1 << 20  # bytes between strided views that are worth storing; they may be columns of a whole dataset


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    value: Any
    node: Any

    @classmethod
    def of(cls, value: Any, node: Any) -> "_Span":
        region = Region("", value)
        return cls(str(region.device), region.start, region.start + region.nbytes, value, node)


class LinkingEncoder(Encoder):
    """Call it on each state, and give the nodes to `linked`."""

    def __init__(self, shared: Mapping[str, Any]) -> None:
        super().__init__(shared)
        self._weights = {name: value for name, value in shared.items() if isinstance(value, Tensor)}
        self._met: dict[int, tuple[Any, Any]] = {}  # holding the values keeps their ids unique
        self._links: dict[int, Any] = {}  # by the id of a node, the one to put in its place
        self._repeated: dict[int, int] = {}  # likewise, a number for one that occurs twice
        self._inside = False  # a module or a tensor, which is loaded as a whole

    def __call__(self, value: Any, path: str = "") -> Any:
        if self._inside:
            return super().__call__(value, path)
        if id(value) in self._met:
            return self._repeat(self._met[id(value)][1])
        is_whole = self._inside = isinstance(value, nn.Module | Tensor | np.ndarray | np.generic)
        try:
            node = super().__call__(value, path)
        finally:
            self._inside = False
        if isinstance(node, list) or (isinstance(node, dict) and (is_whole or node.get("$") in _LINKED)):
            self._met[id(value)] = value, node
        return node

    def linked(self, nodes: Mapping[str, Any]) -> dict[str, Encoded]:
        self._link_views()
        tensors = {str(key): tensor for key, tensor in enumerate(self.tensors)}
        return {name: Encoded(self._link(node), tensors, self.unsaved, self.stateful) for name, node in nodes.items()}

    def _repeat(self, node: Any) -> Any:
        self._repeated.setdefault(id(node), len(self._repeated))
        return node

    def _link(self, node: Any) -> Any:
        new = self._links.get(id(node), node)
        if isinstance(new, list):
            new = [self._link(item) for item in new]
        elif isinstance(new, dict):
            new = {key: self._link(item) for key, item in new.items()}
        number = self._repeated.get(id(node))
        return new if number is None else {"$": "same", "number": number, "value": new}

    def _link_views(self) -> None:
        met = (entry for entry in self._met.values() if _is_memory(entry[0]))
        spans = [_Span.of(value, node) for value, node in met if node["$"] != "shared" and "parameter" not in node]
        weights = (entry for entry in self._weights.items() if spans and _is_memory(entry[1]))
        anchors = [_Span.of(weight, {"$": "shared", "name": name}) for name, weight in weights]
        for group in _overlapping(spans + anchors):
            own = [span for span in group if span.node["$"] != "shared"]
            first, end = group[0], max(span.end for span in group)
            if len(own) < len(group):
                for anchor in (span for span in group if span.node["$"] == "shared" and span.value.is_contiguous()):
                    self._view(anchor.node, anchor.start, anchor.end, own, anchor.value.dtype)
            elif len(own) > 1 and end - first.start <= sum(span.value.nbytes for span in own) + _GAPS:
                self._view(self._repeat(self(_bytes_from(first.value, end - first.start))), first.start, end, own)

    def _view(self, base: Any, start: int, end: int, spans: list[_Span], only: torch.dtype | None = None) -> None:
        """Stores those of `spans` that lie in `base` as views of it. Offsets and strides count elements."""
        for span in spans:
            value, is_tensor = span.value, isinstance(span.value, Tensor)
            offset, misaligned = divmod(span.start - start, value.itemsize)
            if misaligned or offset < 0 or span.end > end or (only and not (is_tensor and value.dtype == only)):
                continue
            strides = value.stride() if is_tensor else [stride // value.itemsize for stride in value.strides]
            node = {"$": "view", "base": base, "offset": offset, "shape": [*value.shape], "strides": [*strides]}
            if not only:
                node["dtype"] = Encoder()(value.dtype) if is_tensor else span.node["dtype"]
            self._links[id(span.node)] = node


def _is_memory(value: Any) -> bool:
    """Whether its dtype, shape and strides say all that there is to it, given its bytes."""
    if type(value) is np.ndarray:
        is_plain = value.flags.writeable and value.nbytes > 0 and not value.dtype.hasobject
        return is_plain and all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    if type(value) not in (Tensor, nn.Parameter) or is_lazy(value) or not is_dense(value):
        return False
    return value.numel() > 0 and not (value.is_meta or value.is_conj() or value.is_neg() or value.is_inference())


def _overlapping(spans: list[_Span]) -> Iterator[list[_Span]]:
    group: list[_Span] = []
    end = 0
    for span in sorted(spans, key=lambda span: span[:2]):
        if group and (span.device != group[0].device or span.start >= end):
            yield group
            group, end = [], 0
        group.append(span)
        end = max(end, span.end)
    if group:
        yield group


def _bytes_from(value: Any, size: int) -> Tensor:
    """On the CPU they may go past its storage, since an array and a tensor made from it each have their own."""
    first = Region("", value).words().view(torch.uint8)
    if not first.is_cpu:
        return first.as_strided((size,), (1,))
    return torch.from_numpy(np.lib.stride_tricks.as_strided(first.numpy(), (size,), (1,)))
