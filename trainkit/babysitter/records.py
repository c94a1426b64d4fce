"""Measures every trainable parameter around one update, with one transfer from the accelerator."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis.memory import device_memory, resident_bytes
from trainkit.callbacks import Run
from trainkit.data.batches import to_device
from trainkit.parallel.norms import norms, stored_values
from trainkit.parallel.sharding import is_sharded, local, own_rows

_MAX_SAMPLED_TOTAL = 1 << 22  # the ratios use only a sample of the elements, to keep the copies to tens of MiB
_MAX_SAMPLED_EACH = 1 << 16
_LOGGED = ("grad_to_weight", "grad_norm", "update_to_weight")  # fields of a Weight
# In these, the first axis of each parameter counts output units.
_UNIT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Weight(NamedTuple):
    """One parameter in one update. A ratio that is undefined, as for weights that are all zero, is NaN."""

    name: str
    tensor: Tensor
    group: dict[str, Any] | None  # the optimizer's group that holds it
    norm: float  # after the update
    abs_sum: float  # of the sampled elements, after the update
    grad_norm: float | None
    grad_to_weight: float  # the mean of |grad / param|
    update_norm: float
    update_to_weight: float
    active: np.ndarray | None  # for each output unit, whether it got any gradient

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def is_matrix(self) -> bool:
        """Biases and scales may rightly be zero or get no gradient, so the alerts look only at matrices."""
        return self.tensor.ndim > 1

    @property
    def grad_rms(self) -> float:
        return (self.grad_norm or 0.0) / math.sqrt(self.tensor.numel())

    def setting(self, key: str) -> float:
        return float((self.group or {}).get(key) or 0)


class Reading(NamedTuple):
    """What one rank has measured of its own rows of a parameter."""

    grad_norm: float
    ratio_sum: float
    nonzero: float
    norm_before: float
    update: float
    norm: float
    abs_sum: float
    active: np.ndarray | None

    @classmethod
    def joined(cls, shards: Sequence["Reading"]) -> "Reading":
        grad_norm, ratio_sum, nonzero, norm_before, update, norm, abs_sum, active = zip(*shards, strict=True)
        return cls(
            grad_norm=math.hypot(*grad_norm),
            ratio_sum=sum(ratio_sum),
            nonzero=sum(nonzero),
            norm_before=math.hypot(*norm_before),
            update=math.hypot(*update),
            norm=math.hypot(*norm),
            abs_sum=sum(abs_sum),
            active=None if active[0] is None else np.concatenate(active),
        )


class Measurement:
    """Make it before the update, and `read` it afterwards. `without` is the ids of parameters to leave out."""

    @torch.no_grad()
    def __init__(
        self, model: nn.Module, *optimizers: torch.optim.Optimizer, units: bool = True, without: Collection[int] = ()
    ) -> None:
        self._groups = groups_by_parameter(optimizers)
        self._parameters = {name: p for name, p in trainable(model, *optimizers).items() if id(p) not in without}
        tensors = list(self._parameters.values())
        if not tensors:
            return
        self._device = next((p for p in tensors if not p.is_cpu), tensors[0]).device  # a scalar may be on the CPU
        self._sample_size = min(_MAX_SAMPLED_EACH, max(64, _MAX_SAMPLED_TOTAL // len(tensors)))
        # A sparse gradient is compared with the rows that it touches.
        self._sparse_rows = {
            i: tuple(p.grad.coalesce().indices())
            for i, p in enumerate(tensors)
            if p.grad is not None and p.grad.is_sparse
        }
        self._had_grad = [p.grad is not None for p in tensors]
        grads = list(map(_gradient, tensors))
        samples = self._sample_weights()
        self._sizes = [len(sample) for sample in samples]
        self._before = self._concatenate(samples)
        nonzero = self._before != 0
        ratios = torch.where(nonzero, self._concatenate(list(map(self._sample, grads, tensors))) / self._before, 0)
        # Four numbers for each parameter. They stay on the device until `read`, which unpacks them in this order.
        self._norms_before = [
            *norms([g if has else g.new_zeros(1) for g, has in zip(grads, self._had_grad, strict=True)]),
            *self._norms(ratios, 1),
            *self._norms(nonzero.to(ratios.dtype), 1),
            *self._norms(self._before, 2),
        ]
        layers = (m for m in model.modules() if isinstance(m, _UNIT_LAYERS)) if units else ()
        in_unit_layers = {id(p) for layer in layers for p in layer._parameters.values()}
        self._active_units = {
            i: _per_unit(grads[i]) != 0
            for i, p in enumerate(tensors)
            if id(p) in in_unit_layers and self._had_grad[i] and i not in self._sparse_rows and p.ndim
        }

    @torch.no_grad()
    def read(self) -> list[Reading]:
        if not self._parameters:
            return []
        after = self._concatenate(self._sample_weights())
        scalars = [
            *self._norms_before,
            *self._norms(after - self._before, 2),
            *torch._foreach_norm(list(map(local, self._parameters.values()))),
            *self._norms(after, 1),
        ]
        stacked = torch.stack(self._moved(scalars))
        fetched = self._concatenate([stacked, *self._active_units.values()]).cpu().numpy()  # the one synchronisation
        ends = np.cumsum([len(scalars), *map(len, self._active_units.values())]).tolist()
        active = {i: fetched[a:b] != 0 for i, a, b in zip(self._active_units, ends, ends[1:], strict=False)}
        rows = fetched[: len(scalars)].reshape(-1, len(self._parameters)).T.tolist()
        return [Reading._make([*row, active.get(i)]) for i, row in enumerate(rows)]

    def weights(self, own: list[Reading], shards: Sequence[list[Reading]], grad_scale: float) -> list[Weight]:
        """`shards` has the readings of all the ranks that hold rows of a sharded parameter.

        `grad_scale` is the factor by which loss scaling had multiplied the gradients.
        """
        weights = []
        for i, (name, tensor) in enumerate(self._parameters.items()):
            reading = Reading.joined([each[i] for each in shards]) if is_sharded(tensor) else own[i]
            grad_norm, ratio_sum, nonzero, norm_before, update, norm, abs_sum, active = reading
            has_grad = self._had_grad[i]
            weights.append(
                Weight(
                    name=name,
                    tensor=tensor,
                    group=self._groups.get(id(tensor)),
                    norm=norm,
                    abs_sum=abs_sum,
                    grad_norm=grad_norm / grad_scale if has_grad else None,
                    grad_to_weight=ratio_sum / nonzero / grad_scale if has_grad and nonzero else math.nan,
                    update_norm=update,
                    update_to_weight=update / norm_before if norm_before else math.nan,
                    active=active,
                )
            )
        return weights

    def _sample_weights(self) -> list[Tensor]:
        tensors = enumerate(self._parameters.values())
        return [self._sample(p[self._sparse_rows[i]] if i in self._sparse_rows else local(p), p) for i, p in tensors]

    def _sample(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        """All elements, or an evenly spread sample of a large tensor. Of a shard, its part of the whole's sample."""
        flat, size, start = tensor.reshape(-1), tensor.numel(), 0
        if is_sharded(parameter):
            size, start = parameter.numel(), own_rows(parameter).start * math.prod(parameter.shape[1:])
        if size > self._sample_size:
            stride = math.ceil(size / self._sample_size)
            while math.gcd(stride, size) > 1:  # or it would visit the same few columns of every row
                stride += 1
            flat = flat[-start % stride :: stride]
            flat = flat if tensor.is_contiguous() else flat.clone()
        return torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat

    def _concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(self._moved(tensors))
        return joined if joined.dtype == torch.float64 else joined.float()

    def _moved(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor if tensor.device == self._device else to_device(tensor, self._device) for tensor in tensors]

    def _norms(self, joined: Tensor, order: int) -> Sequence[Tensor]:
        return torch._foreach_norm(joined.split_with_sizes(self._sizes), order)


def groups_by_parameter(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, dict[str, Any]]:
    """By the parameter's id."""
    return {id(p): group for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def trainable(model: nn.Module, *optimizers: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The model's parameters by name, then those that only an optimizer holds."""
    named: dict[str, Tensor] = {name.replace("_orig_mod.", ""): p for name, p in model.named_parameters()}
    inside = set(map(id, named.values()))
    for g, group in enumerate(group for optimizer in optimizers for group in optimizer.param_groups):
        named |= {f"param_groups[{g}][{i}]": p for i, p in enumerate(group["params"]) if id(p) not in inside}
    return {name: p for name, p in named.items() if p.requires_grad and not is_lazy(p) and p.numel()}


def log_statistics(run: Run, weights: Sequence[Weight]) -> None:
    # Of the phases that see a parameter, one that gives it a gradient comes last, and so is the one recorded.
    weights = sorted(weights, key=lambda weight: weight.grad_norm is not None)
    values = {f"{kind}/{weight.name}": getattr(weight, kind) for weight in weights for kind in _LOGGED}
    values["memory/process_MiB"] = resident_bytes() / 2**20
    for device in device_memory():
        if device.cached:  # a device with nothing cached belongs to another rank
            values[f"memory/{device.name}_allocated_MiB"] = device.allocated / 2**20
            values[f"memory/{device.name}_cached_MiB"] = device.cached / 2**20
    run.log({tag: value for tag, value in values.items() if value is not None and math.isfinite(value)}, run.step)


def _gradient(parameter: Tensor) -> Tensor:
    """A missing one counts as zeros, which take no memory when they are expanded."""
    rows = local(parameter)
    return rows.new_zeros(()).expand_as(rows) if parameter.grad is None else stored_values(local(parameter.grad))


def _per_unit(grad: Tensor) -> Tensor:
    return grad if grad.ndim == 1 else torch.linalg.vector_norm(grad, dim=tuple(range(1, grad.ndim)))
