"""Holds a script at its first weights, so that each loss it computes can be computed again."""

import copy
import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit.data import has_values


class FirstState:
    """The weights, buffers, optimizers and schedulers, each as it was when it was first met."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # all that exist
        self.optimizers: dict[Optimizer, tuple[dict[Any, Any], list[dict[str, Any]]]] = {}
        self.schedulers: dict[LRScheduler, dict[str, Any]] = {}
        self.by_hand: dict[Tensor, float] = {}  # weights that changed with no optimizer, and about at which rate
        self._weights: dict[Tensor, Tensor] = {}
        self._buffers: dict[Tensor, Tensor] = {}
        self._early: dict[Tensor, Tensor] = {}  # buffers as they were before their module's latest call
        self._gradient_norms: dict[Tensor, float] = {}

    @property
    def trained(self) -> list[Tensor]:
        return [*self.by_hand, *(weight for optimizer in self.optimizers for weight in parameters_of(optimizer))]

    def before_call(self, module: nn.Module) -> None:
        """Until a backward pass shows that the training has begun, the script may still load or reset it."""
        self._early |= {b: _copy(b) for b in module.buffers() if b not in self._buffers and not is_lazy(b)}

    def keep(self, weights: Iterable[Tensor], modules: Iterable[nn.Module] = ()) -> None:
        self._weights |= {weight: _copy(weight) for weight in weights if weight not in self._weights}
        for buffer in (buffer for module in modules for buffer in module.buffers()):
            if buffer in self._early:
                self._buffers[buffer] = self._early.pop(buffer)

    def find_objects(self) -> None:
        """Nothing announces an optimizer that is never stepped, or the module that holds those that were called."""
        found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module | Optimizer | LRScheduler)]
        self.modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
        for each in found:
            if isinstance(each, LRScheduler) and each not in self.schedulers:
                self.schedulers[each] = _entries(vars(each))
            elif isinstance(each, Optimizer) and "param_groups" in vars(each):  # a wrapper has none of its own
                self.keep_optimizer(each)

    def keep_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            state = {key: copy.deepcopy(entry) for key, entry in optimizer.state.items()}
            self.optimizers[optimizer] = state, list(map(_entries, optimizer.param_groups))

    def note_gradients(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight not in self._gradient_norms and weight.grad is not None:
                self._gradient_norms[weight] = weight.grad.norm().item()

    def undo_update(self, optimizer: Optimizer) -> None:
        for weight in parameters_of(optimizer):
            _restore(weight, self._weights.get(weight))

    def undo_updates_by_hand(self, count: bool) -> bool:
        """Returns whether there were any. They do not `count` while an optimizer is trying out steps."""
        changed = [w for w, first in self._weights.items() if has_values(w) and not _is_same(w, first)]
        for weight in changed:
            if count and self._gradient_norms.get(weight):
                moved = (weight.detach().cpu() - self._weights[weight]).norm().item()
                self.by_hand.setdefault(weight, moved / self._gradient_norms[weight])
            _restore(weight, self._weights[weight])
        return count and any(weight in self.by_hand for weight in changed)

    def restore_buffers(self) -> None:
        for buffer, first in self._buffers.items():
            _restore(buffer, first)

    def restore_weights(self) -> None:
        for weight, first in self._weights.items():
            _restore(weight, first)

    def restore(self) -> None:
        self.restore_buffers()
        self.restore_weights()
        for weight in self._weights:
            weight.grad = None
        for optimizer, (state, groups) in self.optimizers.items():
            optimizer.state.clear()
            optimizer.state.update({key: copy.deepcopy(entry) for key, entry in state.items()})
            for group, first_group in zip(optimizer.param_groups, groups, strict=False):
                group.update(_entries(first_group))
        for scheduler, first_entries in self.schedulers.items():
            vars(scheduler).update(_entries(first_entries))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def weights_behind(losses: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these would give gradients to."""
    pending: list[Any] = [loss.grad_fn for loss in losses]
    seen, found = set(), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
    return found


def _entries(values: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) if type(value) is list else value for name, value in values.items()}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _is_same(tensor: Tensor, first: Tensor) -> bool:
    now = tensor.detach().cpu()
    return now.shape != first.shape or torch.equal(now, first) or bool(first.isnan().any())


def _restore(tensor: Tensor, first: Tensor | None) -> None:
    """Through `data`, so that a graph which is still to be run backward stays valid."""
    if first is not None and has_values(tensor) and tensor.shape == first.shape and not tensor.is_inference():
        tensor.data.copy_(first)
