"""Messages that a step can afford: one collective each, and nothing pickled."""

import hashlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit.parallel.ranks import FEW_RANKS, Ranks

T = TypeVar("T")

FEW_BYTES = 256 << 10  # up to here, a message's delay counts for more than its size

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


def start_gather(own: Tensor, group: Any) -> tuple[Tensor, Any]:
    """Every rank's tensor, stacked, and the work to wait for before it is read."""
    size = dist.get_world_size(group)
    everyone = own.new_empty(size, *own.shape)
    if size <= FEW_RANKS and own.nbytes <= FEW_BYTES:
        return everyone, dist.all_to_all_single(everyone, torch.stack([own] * size), group=group, async_op=True)
    return everyone, _all_gather(everyone.view(-1), own.contiguous().view(-1), group, async_op=True)


def wait_for_ranks(*works: Any) -> None:
    """On an accelerator only its stream waits, and the host goes on. The watchdog knows this function by its name."""
    for work in works:
        work.wait()


def gather_alike(ranks: Ranks, value: T, is_plain: bool = True) -> list[T]:
    """`ranks.gather` for a value that is usually the same on all ranks. It `is_plain` if its repr gives it in full."""
    digest = int.from_bytes(hashlib.blake2s(ascii(value).encode(), digest_size=7).digest()) if is_plain else 0
    highest, negated_lowest = ranks.greatest(digest, -digest)
    return [value] * ranks.size if highest == -negated_lowest != 0 else ranks.gather(value)
