"""SyncBatchNorm on the CPU, where torch has no kernel for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def synchronised_on_cpu(model: nn.Module, alone: bool = False) -> Iterator[None]:
    """A rank that is `alone` uses its own statistics, with the ordinary operation that the checks know."""
    forward: Callable[..., Tensor] = _BatchNorm.forward if alone else _forward
    layers = [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    before = [vars(layer).get("forward") for layer in layers]
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(_subclass_or(forward, layer), layer)
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            if own is None:
                vars(layer).pop("forward", None)
            else:
                vars(layer)["forward"] = own


def _subclass_or(forward: Callable[..., Tensor], layer: nn.SyncBatchNorm) -> Callable[..., Tensor]:
    """A subclass's own forward pass may do more, such as an activation."""
    return forward if type(layer).forward is nn.SyncBatchNorm.forward else type(layer).forward


def _forward(layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    if not (layer.training and x.is_cpu):
        return nn.SyncBatchNorm.forward(layer, x)
    values = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    rows, group = values.flatten(0, -2), layer.process_group
    count = _Sum.apply(rows.new_tensor(len(rows)), group)
    mean = _Sum.apply(rows.sum(0), group) / count
    variance = _Sum.apply((rows - mean).square().sum(0), group) / count
    if layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1))
    values = (values - mean) * torch.rsqrt(variance + layer.eps)
    values = values if layer.weight is None else values * layer.weight
    values = values if layer.bias is None else values + layer.bias
    return values.movedim(-1, 1).to(x.dtype).contiguous()


def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
    layer.running_var.lerp_(variance.to(layer.running_var), momentum)


class _Sum(torch.autograd.Function):
    """The sum over the ranks. Its gradient is the sum of theirs."""

    @staticmethod
    def forward(context: Any, value: Tensor, group: Any) -> Tensor:
        context.group, total = group, value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, context.group), None
