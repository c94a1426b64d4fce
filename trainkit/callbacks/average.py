"""The built-in callback behind `ema`: an exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from trainkit.callbacks import Run
from trainkit.data import has_values, is_finite
from trainkit.parallel.sharding import is_sharded, local, spread_like
from trainkit.storage import weights
from trainkit.storage.run_folder import AVERAGE


class WeightAverager:
    """Averages the parameters that are trained, and normalisation's statistics. The rest is the model's own."""

    first_rank_serves = True  # a checkpoint holds only that rank's state

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._averages: dict[str, Tensor] = {}
        self._trained: set[Tensor] = set()  # by a phase, which may leave them frozen for the next

    def before_update(self, run: Run) -> None:
        if run.phase is not None:
            groups = (group for optimizer in run.optimizers for group in optimizer.param_groups)
            self._trained.update(p for group in groups for p in group["params"] if p.grad is not None)

    @torch.no_grad()
    def on_step(self, run: Run, metrics: Mapping[str, Any]) -> None:
        averages, values = [], []
        for name, value in self._tracked(run.model):
            dtype = torch.promote_types(value.dtype, torch.float32)  # in half precision, small steps round away
            if (average := self._averages.get(name)) is not None and average.shape == value.shape:
                average = self._averages[name] = spread_like(average.to(value.device, dtype), value)
                if dtype == value.dtype:
                    averages.append(local(average))
                    values.append(local(value))
                else:
                    average.lerp_(value.to(dtype), 1 - self._decay)
            elif is_sharded(value) or is_finite(value):  # the ranks must keep the same ones
                self._averages[name] = value.to(dtype, copy=True)
        if averages:
            torch._foreach_lerp_(averages, values, 1 - self._decay)

    def on_end(self, run: Run) -> None:
        assert run.run_dir is not None
        with self.applied(run.model):
            state = run.model.state_dict()  # on every rank, since it may be a collective
            weights.write(state, run.run_dir / AVERAGE if run.is_main else None)
        run._ranks.wait()  # the user's hook comes next, and may hold a collective

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        own = {
            name: (value.detach(), value.detach().to("cpu", copy=True))
            for name, value in self._tracked(model)
            if name in self._averages and self._averages[name].shape == value.shape
        }
        try:
            for name, (value, _) in own.items():
                value.copy_(spread_like(self._averages[name], value))
            yield
        finally:
            for value, before in own.values():
                value.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = dict(state["averages"])

    def _tracked(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in model.named_parameters():
            if (parameter.requires_grad or name in self._averages or parameter in self._trained) and has_values(
                parameter
            ):
                yield name, parameter
        for path, module in model.named_modules():
            if isinstance(module, _NormBase):
                statistics = module.named_buffers(path, recurse=False)
                yield from (
                    (name, value) for name, value in statistics if value.is_floating_point() and has_values(value)
                )
