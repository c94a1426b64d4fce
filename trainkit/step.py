"""The one step that training, preflight and replay all run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit.config import Config
from trainkit.data import Batch
from trainkit.ddp import SyncedObjective
from trainkit.objective import Objective, Outcome
from trainkit.seeding import reseed


class Measured(NamedTuple):
    """What one rank found in its share of a window, before any update."""

    sums: dict[str, float]  # "loss" and the user's metrics, summed over this rank's batches
    counts: dict[str, int]
    grad_norm: float


class NonFiniteError(FloatingPointError):
    """A loss, a gradient or a weight is NaN or infinite."""


class Step:
    """The model, its objective and its optimizer. A step is `backward`, a check, then `update`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        objective: Objective,
        scheduler: Any,
        config: Config,
        device: torch.device,
    ) -> None:
        assert config.seed is not None
        self.model, self.optimizer, self.objective, self.scheduler = model, optimizer, objective, scheduler
        self.seed, self.clip_norm, self.device = config.seed, config.clip_norm, device
        self.scaler = torch.amp.GradScaler(device.type) if config.precision == "fp16" else None
        self.phase = "forward"  # where the step is, or was when it raised
        self.batch: Batch | None = None  # the batch it is, or was, working on
        self.compiled: Any = None  # training calls this in the model's place; checks never do
        self.synced: DistributedDataParallel | None = None  # likewise, on several ranks
        self._frozen: list[Tensor] = []  # when `synced` was made
        self.find_parameters()

    def find_parameters(self) -> None:
        """Call again after giving the optimizer other parameters."""
        self.optimized: list[Tensor] = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.parameters: list[Tensor] = list(dict.fromkeys([*self.model.parameters(), *self.optimized]))
        self._group_count = len(self.optimizer.param_groups)

    def forward(self, batch: Batch, purpose: str = "train/model") -> Outcome:
        """The loss of one batch, with the generators seeded from its position."""
        self.batch, self.phase = batch, "load"
        if batch.error is not None:
            raise batch.error
        self.phase = "forward"
        reseed(self.seed, purpose, batch.epoch, batch.number, self.device)
        model = self.model if self.compiled is None else self.compiled
        return (self.synced or self.objective)(model, batch.data)

    def backward(self, batches: Sequence[Batch], weight: float | None = None) -> Measured:
        """Leaves the gradient of `weight` times the batches' summed loss; by default, of their mean."""
        weight = 1 / len(batches) if weight is None else weight
        self.zero_grad()
        if self.scaler:  # forget a step that got as far as unscaling and was then dropped
            self.scaler._per_optimizer_states.clear()
        names: list[str] = []
        values: list[Any] = []
        for batch in batches:
            if self.synced:  # gradients cross the network once, with the last batch
                self.synced.require_backward_grad_sync = batch is batches[-1]
            loss, metrics, *_ = self.forward(batch)
            self.phase = "backward"
            weighted = loss if weight == 1 else loss * weight
            (self.scaler.scale(weighted) if self.scaler else weighted).backward()
            names += ("loss", *metrics)
            values += (loss, *metrics.values())
        if self.synced and not batches:
            SyncedObjective.stand_by(self.synced, self.scaler)
        if self.scaler and (batches or self.synced):
            self.scaler.unscale_(self.optimizer)
        *numbers, norm = to_floats([*values, self._grad_norm()])  # the step's one host synchronisation
        if norm == math.inf:  # perhaps only the sum of squares overflowed
            norm = float(self._grad_norm(torch.float64))
        sums: dict[str, float] = {}
        counts: dict[str, int] = {}
        for name, number in zip(names, numbers, strict=True):
            sums[name], counts[name] = sums.get(name, 0.0) + number, counts.get(name, 0) + 1
        return Measured(sums, counts, norm)

    def overflowed(self, loss: float, grad_norm: float) -> bool:
        """Whether this is ordinary fp16 overflow, for `lower_scale`. Any other non-finite value raises."""
        if not math.isfinite(loss):
            self.phase = "forward"
            raise NonFiniteError(f"the loss is {loss}")
        if math.isfinite(grad_norm):
            return False
        if self.may_overflow():
            return True
        self.phase = "backward"
        raise NonFiniteError(f"the loss is {loss:.4g}, but the gradient's norm is {grad_norm}")

    def may_overflow(self) -> bool:
        """A gradient that is not finite even at a scale of 1 is no overflow."""
        return self.scaler is not None and self.scaler.get_scale() > 1

    def update(self, grad_norm: float) -> None:
        self.phase = "update"
        if self.clip_norm is not None and grad_norm > self.clip_norm:
            torch._foreach_mul_(self._gradients(), self.clip_norm / (grad_norm + 1e-6))
        self.optimizer.step()
        if self.scaler:
            self.scaler.update()
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def lower_scale(self) -> None:
        """In place of an update, after an overflow."""
        assert self.scaler
        self.scaler.update()

    def run(self, batches: Sequence[Batch]) -> float:
        """A whole step in this process alone. Returns the mean loss."""
        while True:
            sums, _, grad_norm = self.backward(batches)
            if not self.overflowed(sums["loss"], grad_norm):
                self.update(grad_norm)
                return sums["loss"] / len(batches)
            self.lower_scale()

    def zero_grad(self) -> None:
        if len(self.optimizer.param_groups) != self._group_count:  # a callback has unfrozen more layers
            self.find_parameters()
        for parameter in self.parameters:
            parameter.grad = None

    def synchronise(self, ranks: int) -> None:
        """From now on, gradients are averaged over the ranks. Every rank must call it."""
        if ranks > 1:
            self.desynchronise()
            self.find_parameters()
            self._frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
            self.synced = SyncedObjective(self.model, self.objective, self.parameters, self.device).wrap()

    def has_unsynchronised(self) -> bool:
        """DDP averages only the parameters that were trainable when it was set up."""
        if self.synced is None:
            return False
        return len(self.optimizer.param_groups) != self._group_count or any(p.requires_grad for p in self._frozen)

    def desynchronise(self) -> None:
        """Without DDP's hooks, this rank can run a step again on its own, even one that stopped halfway."""
        if self.synced is not None:
            self.synced._remove_autograd_hooks()
            self.synced = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Runs steps eagerly and in this process only, where tracing sees them and no rank waits."""
        kept, self.compiled, self.synced = (self.compiled, self.synced), None, None
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.compiled, self.synced = kept

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode without gradients. Afterwards each module has its own mode again."""
        modes = [(module, module.training) for module in self.model.modules()]
        synced, self.synced = self.synced, None
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.synced = synced
            self.model.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def is_lazy(self) -> bool:
        return any(is_lazy(tensor) for tensor in (*self.parameters, *self.model.buffers()))

    def _gradients(self) -> list[Tensor]:
        return [grad for parameter in self.optimized if (grad := parameter.grad) is not None]

    def _grad_norm(self, dtype: torch.dtype | None = None) -> Tensor | float:
        gradients = [g.coalesce().values() if g.is_sparse else g for g in self._gradients()]
        if not gradients:
            return 0.0
        if dtype is not None:
            return math.hypot(*(torch.linalg.vector_norm(g.cpu().abs(), dtype=dtype).item() for g in gradients))
        norms = torch._foreach_norm(gradients)
        if norms[0].is_cpu:
            return math.hypot(*map(Tensor.item, norms))
        return torch.linalg.vector_norm(torch.stack(norms))


def to_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats, with one transfer from the accelerator."""
    remote = [v.detach().float() for v in values if isinstance(v, Tensor) and not v.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [(float(v.item()) if v.is_cpu else next(fetched)) if isinstance(v, Tensor) else float(v) for v in values]
