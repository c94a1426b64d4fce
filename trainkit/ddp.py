"""Puts the whole objective, not only the model, under DistributedDataParallel.

The user's step_fn then gets their own model, and may call any of its methods or layers without
skipping the synchronisation of gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.findings import SettingsError
from trainkit.objective import Objective, Outcome


class SyncedObjective(nn.Module):
    def __init__(
        self, model: nn.Module, objective: Objective, parameters: Sequence[Tensor], device: torch.device
    ) -> None:
        super().__init__()
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise SettingsError("SyncBatchNorm is not supported yet, because a rank may sit out a short step")
        if not all(isinstance(parameter, nn.Parameter) for parameter in parameters):
            raise SettingsError("on several ranks, every tensor in the optimizer must be an nn.Parameter")
        self.model, self.objective = model, objective
        inside = set(model.parameters())
        self.outside = nn.ParameterList(parameter for parameter in parameters if parameter not in inside)
        # Always in the graph, so that a rank with no batch can still join the all-reduce.
        self.anchor = nn.Parameter(torch.zeros((), device=device))
        self.unused = nn.Parameter(torch.zeros((), device=device))  # or DDP warns that it finds none
        self._sparse = [
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad
        ]

    def wrap(self) -> DistributedDataParallel:
        # Looking for unused parameters also stops DDP from reordering its buckets after the first
        # step, which on three or more ranks would change the sums' rounding after a resume.
        return DistributedDataParallel(self, find_unused_parameters=True)

    def forward(self, model: Any = None, data: Any = None) -> Outcome:
        self.anchor.grad = None
        for weight in self._sparse:  # DDP needs a sparse gradient from every rank, even an empty one
            if weight.grad is None:
                rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
                weight.grad = torch.sparse_coo_tensor(rows, weight.new_empty(0, weight.shape[1]), weight.shape)
        if model is None:
            return Outcome(self.anchor * 0, {})
        loss, metrics, *_ = self.objective(model, data)
        # Only the loss may lead DDP to parameters: one that a metric alone uses gets no gradient.
        metrics = {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        return Outcome(loss + self.anchor * 0 if loss.requires_grad else loss, metrics)

    @staticmethod
    def stand_by(synced: DistributedDataParallel, scaler: torch.amp.GradScaler | None) -> None:
        """Takes part in a step with no batch of this rank's own."""
        synced.require_backward_grad_sync = True
        nothing = synced().loss
        (scaler.scale(nothing) if scaler else nothing).backward()
