"""The tail of a forward pass: all that runs between the last layer and the loss. It can be run again on other values.

The roles come from its dataflow. The target is the data that joins the layer's output, and the prediction is the last
value that the output becomes before it does.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainkit.analysis.graph import Op
from trainkit.data import has_values, tensors_in


class Call(NamedTuple):
    op: Op
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    outputs: list[Tensor]


class Tail:
    """`calls` begin with the layer. They hold their tensors, and so the whole graph, alive."""

    def __init__(self, calls: Sequence[Call], loss: Tensor, maker: Callable[[Tensor], Op]) -> None:
        self.layer, self.scores, self.loss = calls[0].op, calls[0].outputs[0], loss
        upstream, learned = set(maker(loss).ancestors()), {self.layer}
        self.calls: list[Call] = []  # those on the way from the scores to the loss
        self.makers: dict[Tensor, Op] = {self.scores: maker(self.scores)}
        for call in (call for call in calls[1:] if call.op in upstream):
            given = [tensor for tensor in tensors_in(call.arguments) if has_values(tensor)]
            self.makers |= {tensor: maker(tensor) for tensor in (*given, *call.outputs)}
            if not learned.isdisjoint(call.op.inputs):
                learned.add(call.op)
                self.calls.append(call)
        # What comes from the batch, or from a teacher, and takes no gradient.
        self.data = [t for t, op in self.makers.items() if op.fields and op not in learned and not t.requires_grad]
        self._learned = learned

    @property
    def values(self) -> list[Tensor]:
        """The scores, and each tensor with a gradient that they become, in order."""
        made = (output for call in self.calls for output in call.outputs if output.requires_grad)
        return list(dict.fromkeys([self.scores, *made]))

    @cached_property
    def joins(self) -> list[Op]:
        """The operations at which a field that the model has not read meets its output."""
        ops = (call.op for call in self.calls)
        return [op for op in ops if any(s.fields - self.layer.fields for s in op.inputs if s not in self._learned)]

    @cached_property
    def target_fields(self) -> frozenset[str]:
        return frozenset().union(*(op.fields for op in self.joins)) - self.layer.fields

    @cached_property
    def prediction(self) -> Tensor:
        sides = [s for op in self.joins for s in op.inputs if s in self._learned and s.fields <= self.layer.fields]
        found = self._last_common(self.values, sides)
        return self.scores if found is None else found

    @cached_property
    def target(self) -> Tensor | None:
        """None if the output meets no data of its own, or data from several sources."""
        sides = [s for op in self.joins for s in op.inputs if s not in self._learned and s.fields - self.layer.fields]
        return self._last_common(self.data, sides) if sides and len(self.target_fields) == 1 else None

    def loss_with(self, tensor: Tensor, values: Tensor) -> float:
        """The loss, had `tensor` held these values."""
        if (loss := self.run_with(tensor, values).get(self.loss)) is None:
            raise RuntimeError("the way to the loss cannot be run again")  # as when it leads through a view's base
        return loss.item()

    @torch.no_grad()
    def run_with(self, tensor: Tensor, values: Tensor) -> dict[Tensor, Tensor]:
        """Every tensor that depends on `tensor`, as it would then be. Half precision is raised, to spare rounding."""
        known = {tensor: _widened(values.to(tensor).reshape(tensor.shape))}

        def current(given: Tensor) -> Tensor:
            return _widened(known.get(given, given))

        for call in self.calls:
            if any(given in known for given in tensors_in(call.arguments)):
                args, kwargs = tree_map_only(Tensor, current, call.arguments)
                result = call.op.function(*args, **kwargs)
                known.update(zip(call.outputs, tensors_in(args[0] if result is None else result), strict=True))
        return known

    def _last_common(self, tensors: Sequence[Tensor], sides: Sequence[Op]) -> Tensor | None:
        common = set.intersection(*(set(side.ancestors()) for side in sides)) if sides else set()
        shared = [tensor for tensor in tensors if self.makers[tensor] in common]
        return max(shared, key=lambda tensor: self.makers[tensor].number, default=None)


def _widened(tensor: Tensor) -> Tensor:
    """A copy, since the operation may write to it."""
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to(torch.float32 if is_half else tensor.dtype, copy=True)
