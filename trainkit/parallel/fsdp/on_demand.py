"""Gathers a weight that is used outside its block, as by a penalty on all weights or a call of a block's layer."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from trainkit.parallel.fsdp import errors
from trainkit.parallel.fsdp.order import Order
from trainkit.parallel.fsdp.slots import Moved, current

_READING = ("data", "T", "mT")  # the properties that give a tensor's values
_NOT_READING = {"dim", "element_size", "is_complex", "is_floating_point", "numel", "requires_grad_", "size", "__len__"}


class GatherOnDemand(TorchFunctionMode):
    """Each is kept to the end of the pass. Its gradient is averaged over the ranks, as those of the blocks are."""

    def __init__(
        self, names: Mapping[Tensor, str], twins: Mapping[Tensor, Tensor], order: Order, used: set[Tensor]
    ) -> None:
        super().__init__()
        self._names, self._twins, self._order, self._used = names, twins, order, used
        self.gathered: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _holds_sharded(args) or (kwargs and _holds_sharded(kwargs.values())):
            args, kwargs = tree_map_only(Moved, current, (args, kwargs))
            name = getattr(function, "__name__", "")
            is_access = name in ("__get__", "__set__")
            reads = getattr(function.__self__, "__name__", "") in _READING if is_access else name not in _NOT_READING
            if reads and name == "__set__" and args[0] in self._names:
                raise errors.written_in_pass(self._names[args[0]])
            if function is torch.autograd.grad:  # by a weight, it means the one that its block ran with
                args = tree_map_only(DTensor, lambda tensor: self._twins.get(tensor, tensor), args)
            if reads:
                args, kwargs = tree_map_only(DTensor, self._whole, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def _whole(self, tensor: DTensor) -> Tensor:
        if tensor not in self._names:  # such as a callback's copy of a weight
            self._order.reach("reads a sharded tensor")
            return tensor.full_tensor()
        if tensor not in self.gathered:
            self._order.reach("reads", self._names[tensor])
            with torch.enable_grad():
                whole = tensor.full_tensor(grad_placements=[Partial()] * tensor.device_mesh.ndim).clone()
            if whole.requires_grad:
                whole.register_hook(partial(self._before_reducing, tensor))
            self.gathered[tensor] = whole
        return self.gathered[tensor]

    def _before_reducing(self, parameter: DTensor, grad: Tensor) -> Tensor:
        self._order.reach("goes backward through", self._names[parameter])
        self._used.add(parameter)
        if not grad.is_cpu:  # torch may be adding to the same gradient, on a stream of its own
            torch.accelerator.synchronize()
        return grad / parameter.device_mesh.size()


def _holds_sharded(values: Iterable[Any]) -> bool:
    """Quicker than a walk by pytree, which would show in every operation."""
    for value in values:
        if (kind := type(value)) is DTensor or kind is Moved or (kind in (list, tuple) and _holds_sharded(value)):
            return True
    return False
