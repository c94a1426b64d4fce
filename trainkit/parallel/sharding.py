"""Tensors of which each rank holds only some rows. Every function here passes an ordinary tensor through."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from trainkit.engine import Program


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor. Asking by class would import much that a run on one rank never needs."""
    return isinstance(value, Tensor) and hasattr(type(value), "to_local")


def is_alike_everywhere(tensor: Any) -> bool:
    """Whether every rank holds all of this DTensor."""
    return all(placement.is_replicate() for placement in tensor.placements)


def is_by_rows(tensor: Any) -> bool:
    """Whether this DTensor is spread as the weights are."""
    return bool(tensor.placements[-1].is_shard(0))


def is_borrowed(value: Any) -> bool:
    """Whether it stands for a sharded tensor, in work that one rank does alone. See fsdp/borrowed.py."""
    return isinstance(value, Tensor) and hasattr(type(value), "fetched")


def has_rows(tensor: Tensor) -> bool:
    """Whether FSDP can shard it."""
    return bool(tensor.ndim and tensor.numel())


def local(tensor: Any) -> Tensor:
    """This rank's rows, in place."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All its rows. For a DTensor, every rank must call it."""
    if is_sharded(tensor):
        return tensor.detach().full_tensor()
    return tensor.fetched() if is_borrowed(tensor) else tensor


def identity(tensor: Any) -> tuple[int, int]:
    """Equal for a sharded tensor and its detached copies, even on a rank that holds none of its rows."""
    rows = local(tensor)
    return rows.untyped_storage()._cdata, int(rows.storage_offset())


def share_of(length: int, shard: int, shards: int) -> slice:
    """The rows that FSDP gives to one of the shards. The last may get fewer, or none."""
    size = -(-length // shards)
    return slice(min(shard * size, length), min((shard + 1) * size, length))


def own_rows(tensor: Any, length: int | None = None) -> slice:
    """Which rows this rank holds of a sharded tensor, or would hold if it had this length."""
    mesh = tensor.device_mesh
    return share_of(len(tensor) if length is None else length, mesh.get_coordinate()[-1], mesh.shape[-1])


def from_rows(rows: Tensor, shape: Any, like: Any) -> Tensor:
    """The tensor of this shape that is spread as `like` is, and of which this rank holds these rows."""
    from torch.distributed.tensor import DTensor

    shape = torch.Size(shape)
    rows, strides = rows.to(like.device).contiguous(), torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, like.device_mesh, like.placements, shape=shape, stride=strides)


def spread_like(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank has whole, if `like` is sharded."""
    if is_sharded(tensor) or not is_sharded(like):
        return tensor
    return from_rows(tensor[own_rows(like, len(tensor))].clone(), tensor.shape, like)


def sharded_tensors(program: Program) -> dict[str, Tensor]:
    """The parameters and their optimizers' state, by names that are the same on every rank."""
    found: dict[str, Tensor] = {}
    for name, parameter in program.model.named_parameters():
        found[name] = parameter
        for number, optimizer in enumerate(program.optimizers):
            entries = optimizer.state.get(parameter, {})
            for key, value in entries.items() if isinstance(entries, dict) else ():
                found[f"{name}/{key}{'+' * number}"] = value
    return {name: tensor for name, tensor in found.items() if is_sharded(tensor)}
