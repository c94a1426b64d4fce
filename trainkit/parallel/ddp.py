"""Data parallelism: every rank holds the whole model, and gradients are averaged.

DDP wraps the whole objective, not only the model. The user's step_fn then gets their own model, and may call any
of its methods or layers without skipping the averaging.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.findings import SettingsError
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.parallel.strategy import Strategy, T

if TYPE_CHECKING:
    from trainkit.engine import Objective, Program


class DDP(Strategy):
    ranks: ProcessGroup
    _wrapper: DistributedDataParallel | None = None

    def wrap(self, program: Program) -> None:
        self.unwrap()
        self._program, self._groups = program, len(program.param_groups)
        self._frozen = [parameter for parameter in program.parameters if not parameter.requires_grad]
        # Looking for unused parameters also stops DDP from reordering its buckets after the first
        # step, which on three or more ranks would change the sums' rounding after a resume.
        self._wrapper = DistributedDataParallel(_Root(program, self.ranks.device), find_unused_parameters=True)

    def unwrap(self) -> None:
        if self._wrapper is not None:
            self._wrapper._remove_autograd_hooks()
            self._wrapper = None

    def forward(self, objective: Objective | None, model: Any, data: Any, last: bool) -> Any:
        if objective is not None and not torch.is_grad_enabled():  # in validation, ranks have unequal shares
            return objective(model, data)
        assert self._wrapper is not None
        self._wrapper.require_backward_grad_sync = last  # gradients cross the network once in a step
        return self._wrapper(objective, model, data)

    def empty_loss(self) -> Tensor:
        return self.forward(None, None, None, last=True)

    def gather(self, totals: T) -> list[T]:
        return self.ranks.gather(totals)

    def agree(self, *flags: int) -> Sequence[int]:
        # DDP averages only the parameters that were trainable when it was set up.
        unfrozen = len(self._program.param_groups) != self._groups or any(p.requires_grad for p in self._frozen)
        values = torch.tensor([unfrozen, *flags], dtype=torch.int64)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.ranks.group)
        if values[0]:
            self.wrap(self._program)
        return values[1:].tolist()

    def share_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)

    def suspects(self, fails_alone: Callable[[], bool]) -> list[int]:
        return [rank for rank, fails in enumerate(self.ranks.gather(fails_alone())) if fails] or [0]


class _Root(nn.Module):
    """Holds every parameter of the program, and runs an objective as its forward pass."""

    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__()
        model, parameters = program.model, program.parameters
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise SettingsError("SyncBatchNorm is not supported yet, because a rank may sit out a short step")
        if not all(isinstance(parameter, nn.Parameter) for parameter in parameters):
            raise SettingsError("on several ranks, every tensor in the optimizer must be an nn.Parameter")
        self.model, inside = model, set(model.parameters())
        self.outside = nn.ParameterList(parameter for parameter in parameters if parameter not in inside)
        # Always in the graph, so that a rank with no batch can still join the all-reduce.
        self.anchor = nn.Parameter(torch.zeros((), device=device))
        self.unused = nn.Parameter(torch.zeros((), device=device))  # or DDP warns that it finds none
        self._sparse = [
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad
        ]

    def forward(self, objective: Objective | None, model: Any, data: Any) -> Any:
        self.anchor.grad = None
        for weight in self._sparse:  # DDP needs a sparse gradient from every rank, even an empty one
            if weight.grad is None:
                rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
                weight.grad = torch.sparse_coo_tensor(rows, weight.new_empty(0, weight.shape[1]), weight.shape)
        if objective is None:
            return self.anchor * 0
        outcome = objective(model, data)
        # Only the loss may lead DDP to parameters: one that a metric alone uses gets no gradient.
        metrics = {name: v.detach() if isinstance(v, Tensor) else v for name, v in outcome.metrics.items()}
        loss = outcome.loss + self.anchor * 0 if outcome.loss.requires_grad else outcome.loss
        return outcome._replace(loss=loss, metrics=metrics, output=None, target=None)


def strategy_for(ranks: Ranks) -> Strategy:
    return Strategy(ranks) if ranks.is_alone else DDP(ranks)
