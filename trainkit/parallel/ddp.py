"""Data parallelism: every rank holds the whole model, and gradients are averaged.

DDP wraps the whole objective, not only the model. The user's step_fn then gets their own model, and may call any
of its methods or layers without skipping the averaging.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.findings import SettingsError
from trainkit.parallel import collectives
from trainkit.parallel.batch_norm import synchronised_on_cpu
from trainkit.parallel.blank_memory import ZeroedMemory
from trainkit.parallel.buffers import SharedBuffers
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.parallel.reentry import ReentryProbe, noticing_checkpoints
from trainkit.parallel.strategy import Strategy, T

if TYPE_CHECKING:
    from trainkit.engine import Objective, Program


class DDP(Strategy):
    """Gradients are averaged during a step's last backward pass, or after it where that would not be safe."""

    ranks: ProcessGroup

    def __init__(self, ranks: Ranks, model: nn.Module) -> None:
        super().__init__(ranks)
        self._model, self._buffers = model, SharedBuffers(model, ranks)
        self._wrapped = ExitStack()
        self._reentrant = False  # whether a backward pass starts others, as reentrant activation checkpointing does
        self._averaged = False  # in this step
        self._checkpointed = False  # in this forward pass

    def wrap(self, program: Program) -> None:
        self.unwrap()
        self._program = program
        # A phase may freeze the others' parameters for its turn, and DDP follows only those that are trainable now.
        toggled = [
            p for p in program.optimized if len(program.phases) > 1 and p.is_floating_point() and not p.requires_grad
        ]
        for parameter in toggled:
            parameter.requires_grad_(True)
        try:
            self._wrap(program)
        finally:
            for parameter in toggled:
                parameter.requires_grad_(False)

    def _wrap(self, program: Program) -> None:
        self._trained = {parameter: parameter.shape for parameter in program.parameters if parameter.requires_grad}
        # Looking for unused parameters also stops DDP from reordering its buckets after the first
        # step, which on three or more ranks would change the sums' rounding after a resume.
        root = _Root(program, self.ranks.device, self._after_forward)
        self._wrapper = _Wrapper(root, find_unused_parameters=True)
        self._wrapped.callback(self._wrapper._remove_autograd_hooks)
        self._wrapped.enter_context(synchronised_on_cpu(self._model))
        self._wrapped.enter_context(noticing_checkpoints(self._note_checkpoint))
        self._first_step: ReentryProbe | None = ReentryProbe(root.parameters(), root.anchor)
        self._probed = 0  # phases
        self._wrapped.callback(self._first_step.close)
        self.share_buffers(self._model)

    def unwrap(self) -> None:
        self._wrapped.close()

    @contextmanager
    def solo(self) -> Iterator[None]:
        with collectives.mirrored(), ZeroedMemory(), synchronised_on_cpu(self._model, alone=True):
            yield

    def begin_step(self, batches: int, accumulate: int, ends_epoch: bool) -> bool:
        self._buffers.broadcast()
        self._averaged = False
        may_be_uneven = ends_epoch or batches < accumulate * self.ranks.size
        return self.holds_collectives or self._first_step is not None or may_be_uneven

    def forward(self, objective: Objective, model: Any, data: Any, last: bool) -> Any:
        if not torch.is_grad_enabled():  # in validation, ranks have unequal shares
            return objective(model, data)
        self._averaged = last and not self._reentrant and self._first_step is None
        self._wrapper.require_backward_grad_sync, self._checkpointed = self._averaged, False
        return self._wrapper(objective, model, data)

    def _note_checkpoint(self) -> None:
        self._checkpointed = True

    def _after_forward(self) -> None:
        """The last moment to keep DDP out of the backward pass."""
        if self._averaged:
            # The step's own collectives must come in the same order among DDP's on all ranks.
            late = self.ranks.anywhere(self._checkpointed) if self.holds_collectives else self._checkpointed
            self._wrapper.require_backward_grad_sync = self._averaged = not late

    def end_backward(self) -> None:
        self._probed += 1
        if self._first_step is not None and self._probed >= len(self._program.phases):
            self._reentrant, self._first_step = any(self.ranks.gather(self._first_step.close())), None
        if not self._averaged:
            self._wrapper.require_backward_grad_sync = True
            self._wrapper(None, None, None).backward()

    def gather(self, totals: T) -> list[T]:
        return self.ranks.gather(totals)

    def agree(self, *flags: int) -> Sequence[int]:
        # DDP averages only the parameters that were trainable when it was set up, in the shapes that they had.
        unknown = any(p.requires_grad and self._trained.get(p) != p.shape for p in self._program.parameters)
        rewrap, compare, *agreed = self.ranks.greatest(unknown, self._buffers.have_changed(), *flags)
        if rewrap:
            self.wrap(self._program)
        elif compare:
            self._buffers.compare()
        return agreed

    def share_buffers(self, model: nn.Module) -> None:
        self._buffers.compare()
        self._buffers.broadcast()

    def suspects(self, fails_alone: Callable[[], bool]) -> list[int]:
        with self.solo():
            own = fails_alone()
        return [rank for rank, fails in enumerate(self.ranks.gather(own)) if fails]

    def with_whole_model(self, work: Callable[[], T]) -> T:
        return self.ranks.on_main(self.solo()(work))

    def state_dict(self) -> dict[str, Any]:
        """What it has seen of the step, so that a resumed run pads and weighs its batches as a straight one does."""
        return {
            "holds_collectives": self.holds_collectives,
            "gathers_samples": self.gathers_samples,
            "units": self.units,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.holds_collectives, self.gathers_samples = state["holds_collectives"], state["gathers_samples"]
        self.units = state.get("units", {})


class _Wrapper(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch refuses SyncBatchNorm on the CPU here."""


class _Root(nn.Module):
    """Holds every parameter of the program, and runs an objective as its forward pass."""

    def __init__(self, program: Program, device: torch.device, after_forward: Callable[[], None]) -> None:
        super().__init__()
        self._after_forward = after_forward
        model, parameters = program.model, program.parameters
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

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        return iter(())  # hidden from DDP, since SharedBuffers sends them

    def forward(self, objective: Objective | None, model: Any, data: Any) -> Any:
        self.anchor.grad = None
        for weight in self._sparse:  # DDP needs a sparse gradient from every rank, even an empty one
            if weight.grad is None:
                rows = torch.empty(1, 0, dtype=torch.long, device=weight.device)
                weight.grad = torch.sparse_coo_tensor(rows, weight.new_empty(0, weight.shape[1]), weight.shape)
        if objective is None:
            return self.anchor * 0
        outcome = objective(model, data)
        self._after_forward()
        # Only the loss may lead DDP to parameters: one that a metric alone uses gets no gradient.
        metrics = {name: v.detach() if isinstance(v, Tensor) else v for name, v in outcome.metrics.items()}
        loss = outcome.loss + self.anchor * 0 if outcome.loss.requires_grad else outcome.loss
        return outcome._replace(loss=loss, metrics=metrics, output=None, target=None)


@contextmanager
def without_a_launcher(model: nn.Module) -> Iterator[None]:
    """Lets one process run a step that was written for several ranks, and so asks for a process group."""
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        with collectives.mirrored(), synchronised_on_cpu(model, alone=True):
            yield


def strategy_for(ranks: Ranks, model: nn.Module) -> Strategy:
    return Strategy(ranks) if ranks.is_alone else DDP(ranks, model)
