"""Follows NaN and infinity through a step's operations, back to the one that made them.

Each non-finite tensor is tagged with its origin, which its results inherit. Only the tag that reaches
the loss or a gradient is blamed, so an infinity that a softmax absorbs is not.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.analysis.graph import Op
from trainkit.analysis.places import Place
from trainkit.analysis.recorder import Recorder
from trainkit.data import is_finite, tensors_in
from trainkit.parallel.sharding import is_borrowed

_SMALL_ELEMENTS = 4096
_MOST_KEPT = 4  # operations; a step that masks its NaN may make some in every layer


class Origin(NamedTuple):
    op: Op | None  # the one that made the value or, if it came from outside the step, first used it
    in_backward: bool = False
    source: str | None = None  # the batch field, weight or buffer that it came from
    mask: Place | None = None  # where an infinity was put in on purpose
    harmless: bool = False  # true while it is only a mask's infinity, or uninitialised memory


class OriginFinder(Recorder):
    keeps_values = follows_kernels = True

    def __init__(
        self, model: nn.Module, fields: Mapping[str, Tensor], stop_after: int | None = None, keep: int | None = None
    ) -> None:
        """The operation numbered `stop_after` raises, so that a debugger can stop there.

        Large arguments are kept only for an operation that raises, makes a bad value or is numbered `keep`. The
        others get meta tensors in their place, or all of the step's activations would stay alive.
        """
        super().__init__(model, fields)
        named = {**dict(model.named_parameters()), **dict(model.named_buffers()), **fields}
        self._names = {_key(tensor): name for name, tensor in named.items()}
        self._fields, self._stop_after = set(fields), stop_after
        self._origins: dict[int, Origin] = {}
        self._kept = {keep}

    def after(self, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if op.number == self._stop_after:
            raise FloatingPointError(f"{op.name} is where the non-finite value began")
        if op.number not in self._kept:
            op.args, op.kwargs = tree_map_only(Tensor, _lightened, (op.args, op.kwargs))

    def drop_graph(self) -> None:
        """Detaches the values that were kept. They would hold the pass's graph while the next one runs."""
        for op in filter(None, {*self.ops, self.current, *(origin.op for origin in self._origins.values())}):
            op.args, op.kwargs = tree_map_only(Tensor, Tensor.detach, (op.args, op.kwargs))

    def origin_of(self, tensor: Tensor | None) -> Origin | None:
        return self._origin(tensor) if tensor is not None and not is_finite(tensor) else None

    def kernel(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tree_leaves((args, kwargs))
        # An in-place operation overwrites its inputs, so look at them first.
        bad = self._bad_inputs(given) if function._schema.is_mutable else None
        result = function(*args, **kwargs)
        if outputs := [tensor for tensor in tensors_in(result) if not is_finite(tensor)]:
            bad = self._bad_inputs(given) if bad is None else bad
            origin = self._trace(function.__name__, given, bad, any(map(_has_nan, outputs)))
            self._origins |= {_key(output): origin for output in outputs}
            if origin.op is not None and not origin.harmless and len(self._kept) <= _MOST_KEPT:
                self._kept.add(origin.op.number)
        return result

    def _bad_inputs(self, given: list[Any]) -> list[tuple[Origin, bool, int]]:
        # For each non-finite input: its origin, whether it has NaN, and its size.
        return [(self._origin(leaf), _has_nan(leaf), leaf.numel()) for leaf in given if not is_finite(leaf)]

    def _trace(self, name: str, given: list[Any], bad: list[tuple[Origin, bool, int]], made_nan: bool) -> Origin:
        here = Origin(self._current_op(name.partition(".")[0]), self.in_backward)
        assert here.op is not None
        if "empty" in name:  # uninitialised memory, which is about to be overwritten
            return here._replace(harmless=True)
        if not bad:
            on_purpose = not made_nan and any(isinstance(leaf, float) and math.isinf(leaf) for leaf in given)
            return here._replace(mask=here.op.place, harmless=True) if on_purpose else here
        # Follow the worst input: a harmful one before a mask, and NaN before infinity.
        origin, had_nan, size = min(bad, key=lambda entry: (entry[0].harmless, not entry[1]))
        if origin.harmless and made_nan and not had_nan:  # this operation turned a mask's infinity into NaN
            return here._replace(mask=origin.mask)
        first_use = origin.source is not None and (origin.op is None or not origin.op.place.where())
        # If a mask's infinity reaches the loss, the last operation to pick it out is the one to show.
        return origin._replace(op=here.op) if first_use or (origin.harmless and size > 1) else origin

    def _current_op(self, name: str) -> Op:
        # A backward that the user wrote has a line of its own.
        place = self.locator.here() if self.in_backward or self.current is None else Place()
        if self.current is None:
            return Op(name, place)
        return replace(self.current, name=name, place=place) if place.file else self.current

    def _origin(self, tensor: Tensor) -> Origin:
        if _key(tensor) in self._origins:
            return self._origins[_key(tensor)]
        source, values = self._names.get(_key(tensor), "a constant"), _values(tensor)
        # A mask has infinities and at most one finite value. In a batch field, only -inf counts as one.
        is_mask = not _has_nan(values) and len(values[values.isfinite()].unique()) <= 1
        is_mask = is_mask and not (source in self._fields and values.isposinf().any())
        return Origin(None, source=source, mask=Place(source) if is_mask else None, harmless=is_mask)


def _lightened(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) or tensor.is_nested:
        return tensor
    if tensor.numel() <= _SMALL_ELEMENTS and not tensor._is_view() and not tensor.requires_grad:
        return tensor  # a view would keep its base alive, and a result its graph
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor.detach()


def _has_nan(tensor: Tensor) -> bool:
    return bool(_values(tensor).isnan().any())


def _key(tensor: Tensor) -> int:
    """Identifies a tensor by its storage, which views and autograd's saved copies share."""
    if is_borrowed(tensor):
        return id(tensor._shards)  # type: ignore[attr-defined]
    values = tensor._values() if tensor.is_sparse else tensor
    return values.untyped_storage()._cdata if values.layout == torch.strided else id(tensor)
