"""Makes the ranks' parameters equal, and settles which of them have their gradients averaged."""

from __future__ import annotations

from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.findings import SettingsError
from trainkit.parallel.messages import gather_alike
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.sparse import sparse_weights

if TYPE_CHECKING:
    from trainkit.engine import Program

_BROADCAST_BYTES = 250 << 20  # as in torch's DDP


class Replicas:
    """Every rank must make it. A parameter that is trainable on one rank is averaged on all."""

    def __init__(self, program: Program, ranks: Ranks) -> None:
        self._program = program
        if not all(isinstance(parameter, nn.Parameter) for parameter in program.parameters):
            raise SettingsError("on several ranks, every tensor in the optimizer must be an nn.Parameter")
        parameters = [parameter for parameter in program.parameters if not is_lazy(parameter)]
        # A phase may freeze the others' parameters for its turn.
        in_phases = {p for p in program.optimized if p.is_floating_point()} if len(program.phases) > 1 else set()
        declared = sparse_weights(program.model)
        trainable = [p.requires_grad or p in in_phases for p in parameters]
        sparse = [p in declared or p.is_sparse or _has_sparse_gradient(p) for p in parameters]
        everyone = gather_alike(ranks, (list(map(_layout, parameters)), trainable, sparse))
        self._require_same_layouts(parameters, [layouts for layouts, _, _ in everyone])
        trained = _chosen_by_any(parameters, [flags for _, flags, _ in everyone])
        self._sparse = set(_chosen_by_any(parameters, [flags for _, _, flags in everyone]))
        self._layouts = {parameter: _layout(parameter) for parameter in trained}
        self.dense = [parameter for parameter in trained if parameter not in self._sparse]
        self.sparse = [parameter for parameter in trained if parameter in self._sparse]
        _broadcast([parameter.detach() for parameter in parameters if not parameter.is_sparse], ranks.device)

    def are_outdated(self) -> bool:
        """Whether this rank has unfrozen, added or changed a parameter, or one has begun to get sparse gradients."""
        return any(
            self._layouts.get(parameter) != _layout(parameter)
            or (_has_sparse_gradient(parameter) and parameter not in self._sparse)
            for parameter in self._program.parameters
            if parameter in self._layouts or (parameter.requires_grad and not is_lazy(parameter))
        )

    def _require_same_layouts(self, parameters: list[Tensor], layouts_by_rank: list[list[Any]]) -> None:
        for rank, layouts in enumerate(layouts_by_rank):
            for number, (first, other) in enumerate(zip_longest(layouts_by_rank[0], layouts)):
                if first != other:
                    names: dict[Tensor, str] = {p: name for name, p in self._program.model.named_parameters()}
                    name = names.get(parameters[number]) if number < len(parameters) else None
                    raise RuntimeError(
                        f"all ranks must have the same parameters, but {name or f'number {number}'} is "
                        f"{_described(first)} on rank 0, and {_described(other)} on rank {rank}"
                    )


def _layout(parameter: Tensor) -> tuple[Any, ...]:
    return parameter.shape, parameter.dtype, parameter.stride(), parameter.is_cpu


def _described(layout: tuple[Any, ...] | None) -> str:
    if layout is None:
        return "missing"
    shape, dtype, strides, is_cpu = layout
    return f"{dtype}{list(shape)} with strides {list(strides)} on the {'CPU' if is_cpu else 'accelerator'}"


def _has_sparse_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse


def _chosen_by_any(parameters: list[Tensor], flags_by_rank: list[list[bool]]) -> list[Tensor]:
    return [parameter for parameter, *flags in zip(parameters, *flags_by_rank, strict=True) if any(flags)]


def _broadcast(values: list[Tensor], device: torch.device) -> None:
    """From the first rank. A back end sends only from its own device, where a CPU scalar of a GPU model is not."""
    sendable = [value.to(device) for value in values]
    if sendable:
        dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), sendable, _BROADCAST_BYTES, 0)
    for value, sent in zip(values, sendable, strict=True):
        if sent is not value:
            value.copy_(sent)
