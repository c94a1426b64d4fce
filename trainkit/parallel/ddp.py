"""Data parallelism: every rank holds the whole model, and gradients are averaged.

Nothing is wrapped around the model, so a step_fn may call any of its methods or layers. A healthy step sends its
gradients, and with them a note of its loss, its metrics and its flags. Only a raised flag leads to more messages.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.parallel import collectives
from trainkit.parallel.batch_norm import synchronised_on_cpu
from trainkit.parallel.blank_memory import ZeroedMemory
from trainkit.parallel.buckets import BUCKET_BYTES
from trainkit.parallel.buffers import SharedBuffers
from trainkit.parallel.notes import Notes
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.parallel.reducer import Reducer
from trainkit.parallel.replicas import Replicas
from trainkit.parallel.strategy import Measurement, Strategy, Sums, T

if TYPE_CHECKING:
    from trainkit.engine import Objective, Program


class _Flags(NamedTuple):
    """What a rank can tell the others in its note. After these comes a flag for each parameter that it has used."""

    new_parameters: bool
    sent_too_soon: bool
    new_metrics: bool
    new_buffers: bool
    news: bool  # for the loop, such as a signal


class DDP(Strategy):
    """Gradients are averaged during a step's last backward pass, or after it where that would not be safe."""

    ranks: ProcessGroup

    def __init__(self, ranks: Ranks, model: nn.Module) -> None:
        super().__init__(ranks)
        self._model, self._buffers, self._notes = model, SharedBuffers(model, ranks), Notes(ranks.device)
        self._wrapped = ExitStack()
        self._overlaps, self._has_news = True, False

    def wrap(self, program: Program) -> None:
        self.unwrap()
        self._program, self._replicas = program, Replicas(program, self.ranks)
        self._reducer = Reducer(self._replicas.dense, self._replicas.sparse, self.ranks)
        self._wrapped.callback(self._reducer.close)
        self._wrapped.enter_context(synchronised_on_cpu(self._model))
        self._unseen_phases = len(program.phases)  # which may turn out to hold collectives
        self.share_buffers(self._model)

    def unwrap(self) -> None:
        self._wrapped.close()

    @contextmanager
    def solo(self) -> Iterator[None]:
        with collectives.mirrored(), ZeroedMemory(), synchronised_on_cpu(self._model, alone=True):
            yield

    def begin_step(self, batches: int, accumulate: int, ends_epoch: bool) -> bool:
        self._buffers.broadcast()
        if self.holds_collectives and self._reducer.can_overlap:
            self._reducer.group = _own_group(dist.group.WORLD)
        is_first, self._unseen_phases = self._unseen_phases > 0, self._unseen_phases - 1
        return self.holds_collectives or is_first or ends_epoch or batches < accumulate * self.ranks.size

    def forward(self, objective: Objective, model: Any, data: Any, last: bool) -> Any:
        if not torch.is_grad_enabled():
            return objective(model, data)
        with _compiled_by_bucket():
            outcome = objective(model, data)
        if last and self._overlaps:
            self._reducer.overlap_next_pass()
        return outcome

    def end_backward(self) -> None:
        self.average((), float)

    def average(self, measured: Sequence[Measurement], norm: Callable[[], Tensor | float]) -> tuple[Sums | None, float]:
        """It gives no sums where the step must `gather` them: for a new name, or to find the rank that failed."""
        flags, sums, total_norm = self._try_to_average(measured, norm)
        while flags.new_parameters or flags.sent_too_soon:
            self._overlaps &= not flags.sent_too_soon  # it would happen again, and double the traffic
            if flags.new_parameters:
                self.wrap(self._program)
            flags, sums, total_norm = self._try_to_average(measured, norm)
        self._has_news = flags.news
        if flags.new_buffers:
            self._buffers.compare()
        if flags.new_metrics:
            self._notes.make_room(self.ranks.gather(list(dict.fromkeys(name for name, _, _ in measured))))
            return None, total_norm
        total, weight = sums.get("loss", (0, 0))
        return sums if weight and math.isfinite(total + total_norm) else None, total_norm

    def _try_to_average(
        self, measured: Sequence[Measurement], norm: Callable[[], Tensor | float]
    ) -> tuple[_Flags, Sums, float]:
        """The flags come back only with the norm, so that the host waits once. If they say so, the mean is undone."""
        reducer, count = self._reducer, len(_Flags._fields)
        grads = [parameter.grad for parameter in reducer.parameters]
        own = _Flags(
            self._replicas.are_outdated(),
            reducer.sent_too_soon(),
            not self._notes.have_room_for(measured),
            self._buffers.have_changed(),
            any(self.flags()),
        )
        note = self._notes.write(measured, [*own, *(grad is not None for grad in grads)])
        notes = reducer.finish(note, keep=not own.new_parameters)
        sums, raised, total_norm = self._notes.read(notes, 0.0 if own.new_parameters else norm())
        flags = _Flags(*map(bool, raised[:count]))
        for parameter, grad, is_used in zip(reducer.parameters, grads, raised[count:], strict=False):
            if flags.new_parameters or flags.sent_too_soon or not is_used:
                parameter.grad = grad
        return flags, sums, total_norm

    def has_news(self) -> bool:
        return self._has_news

    def gather(self, totals: T) -> list[T]:
        return self.ranks.gather(totals)

    def agree(self, *flags: int) -> Sequence[int]:
        rewrap, compare, *agreed = self.ranks.greatest(
            self._replicas.are_outdated(), self._buffers.have_changed(), *flags
        )
        if rewrap:
            self.wrap(self._program)
        elif compare:
            self._buffers.compare()
        return agreed

    def share_buffers(self, model: nn.Module) -> None:
        self._buffers.compare()
        self._buffers.broadcast()

    def suspects(self, fails_alone: Callable[[], bool], likely: Sequence[int] = ()) -> list[int]:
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


@cache
def _own_group(world: Any) -> Any:
    """For a step with collectives in its backward pass, among which each rank's buckets may leave at another place."""
    return dist.new_group()


@contextmanager
def _compiled_by_bucket() -> Iterator[None]:
    """Has torch.compile cut its graph as it does for torch's DDP, or all gradients would come at the pass's end."""
    wrapper: Any = DistributedDataParallel
    outer, wrapper._active_ddp_module = wrapper._active_ddp_module, SimpleNamespace(bucket_bytes_cap=BUCKET_BYTES)
    try:
        yield
    finally:
        wrapper._active_ddp_module = outer


@contextmanager
def without_a_launcher(model: nn.Module) -> Iterator[None]:
    """Lets one process run a step that was written for several ranks, and so asks for a process group."""
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        with collectives.mirrored(), synchronised_on_cpu(model, alone=True):
            yield
