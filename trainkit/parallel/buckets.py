"""Dense gradients laid end to end, so that many travel in one message."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

# As in torch's DDP. The first layers' bucket is small, since no backward pass is left to overlap with it.
FIRST_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20


class Bucket:
    """The gradients of parameters of one type and device. Each has its parameter's strides."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.parameters, self._device = parameters, device
        self.dtype, self.is_elsewhere = _gradient_type(parameters[0]), parameters[0].device != device
        *offsets, self.length = accumulate((parameter.numel() for parameter in parameters), initial=0)
        self._places = [
            (parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            for parameter, offset in zip(parameters, offsets, strict=True)
        ]

    def pack(self, ranks: int) -> Tensor:
        """This rank's share of the mean, with zeros where it has no gradient.

        The memory is new each time, since it becomes the gradients, and a callback or an optimizer may keep those.
        """
        flat = torch.empty(self.length, dtype=self.dtype, device=self._device)
        parts, grads = [], []
        for parameter, place in zip(self.parameters, self._places, strict=True):
            part, grad = flat.as_strided(*place), parameter.grad
            if grad is None or grad.is_sparse or grad.shape != part.shape:
                part.zero_()
            else:
                parts.append(part)
                grads.append(grad)
        if grads:
            torch._foreach_copy_(parts, grads)
        return flat.div_(ranks)  # before the sum, which could overflow in fp16

    def unpack(self, flat: Tensor) -> None:
        flat = flat.to(self.parameters[0].device) if self.is_elsewhere else flat
        for parameter, place in zip(self.parameters, self._places, strict=True):
            parameter.grad = flat.as_strided(*place).detach()  # autograd refuses some changes in place to a view


def fill_buckets(parameters: Sequence[Tensor], device: torch.device) -> list[Bucket]:
    """In the order in which a backward pass is likely to finish them. It never changes, so the sums round alike."""
    groups: list[list[Tensor]] = []
    filling: dict[Any, list[Tensor]] = {}
    room: dict[Any, int] = {}  # in bytes
    for parameter in parameters:
        kind = _gradient_type(parameter), parameter.device
        if kind not in room or room[kind] <= 0:
            room[kind], filling[kind] = BUCKET_BYTES if kind in room else FIRST_BYTES, []
            groups.append(filling[kind])
        filling[kind].append(parameter)
        room[kind] -= parameter.nbytes
    return sorted((Bucket(group, device) for group in reversed(groups)), key=lambda bucket: bucket.is_elsewhere)


def _gradient_type(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype
