"""A sharded tensor as one rank sees it while it works alone: it acts as an ordinary one, but holds no values.

An operation on each element is done where the shards lie, by all ranks. For any other, the tensor is fetched, and
dropped again. A view fetches nothing, so a graph that is saved for backward holds no whole weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.parallel.fsdp.operations import ON_LISTS, is_elementwise, one_at_a_time, written_by
from trainkit.parallel.fsdp.remote import Leader, Ref

aten = torch.ops.aten


class _Shards:
    """The rows on all ranks. They are freed with the last tensor that is a view of them."""

    def __init__(self, ref: Ref, shape: Sequence[int]) -> None:
        self.ref, self.shape = ref, tuple(shape)

    def __del__(self) -> None:
        if Borrowed.leader is not None:
            Borrowed.leader.free(self.ref)


class Borrowed(Tensor):
    leader: ClassVar[Leader | None] = None  # not an attribute of each, where a snapshot would find and rewind it
    _shards: _Shards
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(ref: Ref, shape: Sequence[int]) -> Borrowed:
        rows = _leader().held[ref]
        return _view(_Shards(ref, shape), torch.empty(shape, dtype=rows.dtype, device="meta"), rows.device)

    def fetched(self) -> Tensor:
        return self._within(_leader().gather(self._shards.ref, self._shards.shape[0]))

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetched().numpy(force=force)

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Borrowed(shape={list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetched().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return as_parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        try:
            with torch._C.DisableTorchFunction():
                is_on_lists = op.overloadpacket.__name__.startswith(ON_LISTS)
                return (_one_by_one if is_on_lists else _run)(op, args, kwargs or {})
        except Exception as error:  # failures are told apart by their last frames
            raise error.with_traceback(None) from None

    @property
    def _is_all(self) -> bool:
        """Whether it has its shards' own layout."""
        dtype = _leader().held[self._shards.ref].dtype
        return (self.shape, self.dtype) == (self._shards.shape, dtype) and self.is_contiguous()

    def _within(self, whole: Tensor) -> Tensor:
        view = torch.empty(0, dtype=self.dtype, device=whole.device)
        return view.set_(whole.untyped_storage(), self.storage_offset(), self.shape, self.stride())


def as_parameter(tensor: Tensor, requires_grad: bool) -> Tensor:
    parameter = nn.Parameter(tensor, tensor.is_floating_point())
    if isinstance(tensor, Borrowed) and parameter.requires_grad:  # a frozen one too, since an experiment may thaw it
        parameter.register_hook(partial(_scattered, tensor.detach()))
    return parameter.requires_grad_(requires_grad)


def _scattered(like: Tensor, grad: Tensor) -> Tensor:
    """Keeps whole gradients from piling up on this rank."""
    if isinstance(grad, Borrowed) or grad.is_sparse or grad.requires_grad:
        return grad
    return torch.zeros_like(like).copy_(grad)


def _leader() -> Leader:
    if Borrowed.leader is None:
        raise RuntimeError("this tensor stood for a sharded one inside with_whole_model, and has no values outside it")
    return Borrowed.leader


def _view(shards: _Shards, layout: Tensor, device: torch.device) -> Borrowed:
    view: Any = Tensor._make_wrapper_subclass(
        Borrowed, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )
    view._shards = shards
    return view


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    borrowed = [tensor for tensor in tensors if isinstance(tensor, Borrowed)]
    if not borrowed:
        return op(*args, **kwargs)
    first = borrowed[0]
    if op.is_view:
        whole = torch.empty(first._shards.shape, dtype=_leader().held[first._shards.ref].dtype, device="meta")
        layouts = op(first._within(whole), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda layout: _view(first._shards, layout, first.device), layouts)
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op.overloadpacket.__name__} cannot run on a sharded tensor")
    if op is aten.new_empty_strided.default and (tuple(args[1]), tuple(args[2])) == (first.shape, first.stride()):
        op, args = aten.empty_like.default, args[:1]  # as autograd makes room for a gradient
    if (
        op is aten.copy_.default and first is args[0] and len(borrowed) == 1 and first._is_all
    ):  # there is no need to fetch it
        _leader().scatter(args[1].to(first.device, first.dtype).expand(first.shape), into=first._shards.ref)
        return first
    are_alike = all(t._is_all and t.shape == first.shape if isinstance(t, Borrowed) else not t.ndim for t in tensors)
    if are_alike and is_elementwise(op) and all(isinstance(t, Borrowed) for t in written_by(op, args, kwargs)[:1]):
        return _on_shards(op, args, kwargs, first.shape)
    return _on_whole(op, args, kwargs)


def _on_shards(op: Any, args: Any, kwargs: dict[str, Any], shape: Sequence[int]) -> Any:
    if "memory_format" in kwargs:
        kwargs = kwargs | {"memory_format": torch.contiguous_format}
    written = written_by(op, args, kwargs)
    args, kwargs = tree_map_only(Borrowed, lambda tensor: tensor._shards.ref, (args, kwargs))
    refs = _leader().call(op, args, kwargs, keep=not written)
    if written:
        return written[0] if op._schema.returns else None
    return tree_map_only(Ref, lambda ref: Borrowed.of(ref, shape), refs)


def _on_whole(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wholes: dict[_Shards, Tensor] = {}
    originals: dict[int, Borrowed] = {}

    def fetch(tensor: Borrowed) -> Tensor:
        if (shards := tensor._shards) not in wholes:
            wholes[shards] = _leader().gather(shards.ref, shards.shape[0])
        originals[id(view := tensor._within(wholes[shards]))] = tensor
        return view

    plain_args, plain_kwargs = tree_map_only(Borrowed, fetch, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for shards in dict.fromkeys(t._shards for t in written_by(op, args, kwargs) if isinstance(t, Borrowed)):
        _leader().scatter(wholes[shards], into=shards.ref)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An optimizer's operation on lists, which would otherwise fetch all of a list together."""
    results: list[Tensor] = []
    for own in one_at_a_time(args):
        results += _run(op, own, kwargs) or []
    return results if op._schema.returns else None
