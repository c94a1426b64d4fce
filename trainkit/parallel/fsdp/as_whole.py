"""Lets a callback change weights as if they were whole. All ranks run its code, each on its own DTensors.

Left to itself, a DTensor loses a write to a slice of its rows, draws the same random rows on every rank, cannot be
copied into an ordinary tensor, and communicates without warning.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.parallel.fsdp.operations import is_elementwise, one_at_a_time, written_by
from trainkit.parallel.sharding import is_alike_everywhere, local

aten = torch.ops.aten
_KEEPING_ROWS = {aten.detach, aten.alias, aten.t, aten.transpose, aten.permute, aten.unsqueeze}  # of the views


class AsWhole(TorchDispatchMode):
    """`ask` comes before each collective, and raises unless all ranks have come. `note` gets what is written to."""

    def __init__(self, ask: Callable[[], Any], note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._ask, self._note = ask, note
        self._origins: WeakKeyDictionary[Any, DTensor] = WeakKeyDictionary()  # by the storage of a gathered copy

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "_c10d_functional" and op.__name__.startswith(("all_", "reduce_")):
            self._ask()
        if any(kind is not DTensor for kind in types):  # as when DTensor works out a result's shape
            return op(*args, **kwargs)
        has_sharded = DTensor in types
        written = written_by(op, args, kwargs) if has_sharded or self._origins else []
        for tensor in filter(_is_split, written):
            self._note(tensor)
        if has_sharded and not _needs_whole(op, written) and any(map(_is_split, tree_leaves((args, kwargs)))):
            return NotImplemented  # so DTensor runs it, and its collectives come back here
        result = self._on_whole(op, args, kwargs, written) if has_sharded else op(*args, **kwargs)
        for tensor in map(local, written):
            if tensor.layout == torch.strided and (origin := self._origins.get(tensor.untyped_storage())) is not None:
                _take_rows(origin, tensor.as_strided([origin.numel()], [1], 0).view(origin.shape))
        return result

    def _on_whole(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        sharded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
        mesh = sharded[0].device_mesh
        if op.__name__.startswith("_foreach_") and written and len(args[0]) > 1:  # so that few are whole at a time
            for own in one_at_a_time(args):
                with self:
                    op(*own, **kwargs)
            return None
        wholes: dict[Any, Tensor] = {tensor: self._gathered(tensor) for tensor in dict.fromkeys(sharded)}
        plain_args, plain_kwargs = tree_map_only(DTensor, wholes.__getitem__, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for tensor in (tensor for tensor in written if tensor in wholes and _is_split(tensor)):
            _take_rows(tensor, wholes[tensor])
        if written:
            return (written[0] if len(op._schema.returns) == 1 else tuple(written)) if op._schema.returns else None
        if op.is_view and _is_split(args[0]):
            self._origins[wholes[args[0]].untyped_storage()] = args[0]
        return tree_map_only(Tensor, lambda each: _replicated(each, mesh), result)

    def _gathered(self, tensor: DTensor) -> Tensor:
        if not _is_split(tensor):
            return local(tensor)
        self._ask()
        with torch.no_grad():
            return tensor.full_tensor().clone(memory_format=torch.contiguous_format)


def _needs_whole(op: Any, written: list[Tensor]) -> bool:
    if op.is_view:
        return op.overloadpacket not in _KEEPING_ROWS
    if written:
        return not (is_elementwise(op) and all(_is_split(t) and not t.placements[-1].is_partial() for t in written))  # type: ignore[attr-defined]
    return torch.Tag.nondeterministic_seeded in op.tags


def _is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not is_alike_everywhere(tensor)


def _replicated(tensor: Tensor, mesh: Any) -> DTensor:
    with torch.no_grad():
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


@torch.no_grad()
def _take_rows(tensor: Any, whole: Tensor) -> None:
    """It sends nothing."""
    local(tensor).copy_(local(_replicated(whole, tensor.device_mesh).redistribute(placements=tensor.placements)))
