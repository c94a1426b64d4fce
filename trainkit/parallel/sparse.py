"""Averages sparse gradients. NCCL takes none, so their rows and values travel as dense tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.parallel.messages import start_gather, wait_for_ranks
from trainkit.parallel.ranks import Ranks

_NO_ROW = -1  # pads the indices, since all ranks must send as many


def sparse_weights(model: nn.Module) -> set[Tensor]:
    """Those that are declared to get sparse gradients."""
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def average(parameters: Sequence[Tensor], ranks: Ranks, group: Any) -> None:
    """Replaces each gradient by the mean of all ranks'. It is dense if any rank's is, as when the weight is tied."""
    grads = [p.grad.coalesce() if p.grad is not None and p.grad.is_sparse else p.grad for p in parameters]
    agreed = ranks.greatest(*(number for grad in grads for number in _describe(grad)))
    for parameter, grad, is_dense, dimensions, rows in zip(
        parameters, grads, agreed[::3], agreed[1::3], agreed[2::3], strict=True
    ):
        if is_dense:
            dense = torch.zeros_like(parameter) if grad is None else grad.to_dense()
            mean = (dense / ranks.size).to(ranks.device).contiguous()
            dist.all_reduce(mean, group=group)
            parameter.grad = mean.to(parameter.device)
        elif dimensions:
            parameter.grad = _mean(parameter, grad, dimensions, max(rows, 1), ranks, group).to(parameter.device)


def _describe(grad: Tensor | None) -> tuple[bool, int, int]:
    """Whether it is dense, and else its number of sparse dimensions and of rows."""
    if grad is None or not grad.is_sparse:
        return grad is not None, 0, 0
    return False, grad.sparse_dim(), grad._nnz()


def _mean(parameter: Tensor, grad: Tensor | None, dimensions: int, rows: int, ranks: Ranks, group: Any) -> Tensor:
    indices = torch.full((rows, dimensions), _NO_ROW, device=ranks.device)
    values = torch.zeros((rows, *parameter.shape[dimensions:]), dtype=parameter.dtype, device=ranks.device)
    if grad is not None:
        indices[: grad._nnz()], values[: grad._nnz()] = grad.indices().T, grad.values() / ranks.size
    (indices, first), (values, second) = start_gather(indices, group), start_gather(values, group)
    wait_for_ranks(first, second)
    real = indices[..., 0] != _NO_ROW
    return torch.sparse_coo_tensor(indices[real].T, values[real], parameter.shape, check_invariants=False).coalesce()
