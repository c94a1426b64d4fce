"""Each rank holds a slice of every weight, of its gradient and of its optimizer's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication

from trainkit.config import Config
from trainkit.findings import SettingsError, counted, logger
from trainkit.parallel import collectives, meta, sharding
from trainkit.parallel.batch_norm import synchronised_on_cpu
from trainkit.parallel.blank_memory import ZeroedMemory
from trainkit.parallel.buffers import SharedBuffers
from trainkit.parallel.fsdp import errors, lending, refusals, slots
from trainkit.parallel.fsdp.grid import Grid
from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.order import Order
from trainkit.parallel.fsdp.passes import Passes
from trainkit.parallel.fsdp.remote import Follower, Leader
from trainkit.parallel.fsdp.serving import Serving
from trainkit.parallel.norms import total_norm
from trainkit.parallel.ranks import ProcessGroup
from trainkit.parallel.strategy import Strategy, T

if TYPE_CHECKING:
    from trainkit.engine import Objective, Outcome, Program


class FSDP(Strategy):
    """Making it shards the model, for good."""

    ranks: ProcessGroup
    holds_collectives = True  # so a rank with no batch runs a stand-in

    def __init__(self, ranks: ProcessGroup, program: Program, config: Config) -> None:
        super().__init__(ranks)
        self._program, self._grid = program, Grid(ranks, config.fsdp.shards)
        self.shards = self._grid.shards
        self._sharded = ShardedModel(program, config.fsdp, self._grid)
        self.blocks = self._sharded.blocks
        self._order = Order(self._grid, config.stall_after)
        self._serving = Serving(self._sharded, self._order, self._leading_a_hook, self._following_a_hook)
        self._passes = Passes(self._sharded, self._order, self._serving, program)
        self._buffers = SharedBuffers(program.model, ranks)
        self._leader: Leader | None = None  # while the other ranks attend this one
        self._wrapped, self._between_passes = ExitStack(), ExitStack()
        if self._sharded.blank:
            self._initialise(config.seed or 0)
        self.share_buffers(program.model)

    def wrap(self, program: Program) -> None:
        if self._grid.is_broken:
            raise SettingsError("this trainer's ranks were parted by a failure; build a new one, with resume")
        self.unwrap()
        self._wrapped.enter_context(synchronised_on_cpu(program.model))
        self._wrapped.enter_context(self._between_passes)
        self._between_passes.enter_context(implicit_replication())
        logger.debug("The model is in %d shards, and has %s", self.shards, counted(len(self.blocks), "block"))

    def unwrap(self) -> None:
        self._wrapped.close()

    @contextmanager
    def solo(self, room: float | None = None) -> Iterator[None]:
        """The model has values only if the other ranks are attending."""
        leader, self._leader = self._leader, None
        was_alone, self._order.is_alone = self._order.is_alone, True
        try:
            with (
                collectives.mirrored(),
                synchronised_on_cpu(self._program.model, alone=True),
                lending.lent(self._program, self._sharded, leader, room) if leader else self._sharded.unhooked(),
                ZeroedMemory(),
            ):
                yield
        finally:
            self._leader, self._order.is_alone = leader, was_alone

    def attended(self, work: Callable[[], T], leader: int = 0) -> T | None:
        if self.ranks.rank != leader:
            Follower(self._grid, leader, self._lendable).serve()
            return None
        with self._leading():
            return work()

    def with_whole_model(self, work: Callable[[], T]) -> T:
        if self._serving.is_in_hook:
            work = partial(lending.for_a_user, self._program.model, work)
        lead = partial(self.attended, self.solo()(work))
        if not self.ranks.is_main:
            lead()
        result = self.ranks.on_main(lead)
        self._copy_to_replicas()  # only the first took part, and the work may have changed its weights
        return result  # type: ignore[return-value]

    def in_hook(self) -> AbstractContextManager[Any]:
        """Around a hook of the user's."""
        return self._serving.in_hook()

    def end_hooks(self) -> None:
        """After those of one kind. Every rank must call it, even one that has none."""
        self._serving.end_hooks()
        for optimizer in self._program.optimizers:  # a hook may have given it parameters from before the sharding
            slots.follow(optimizer)
        for parameter in filter(refusals.has_hooks, self._sharded.slots):
            raise errors.hooked(self._sharded.names[parameter])

    def begin_step(self, batches: int, accumulate: int, ends_epoch: bool) -> bool:
        self._between_passes.close()
        self._passes.begin_step()
        return True

    def forward(self, objective: Objective, model: Any, data: Any, last: bool) -> Outcome:
        return self._passes.run(partial(objective, model, data))

    def end_backward(self) -> None:
        """As in one process, a parameter that no rank has used keeps no gradient."""
        parameters = self._program.parameters
        own = [p in self._passes.used if sharding.is_sharded(p) else p.grad is not None for p in parameters]
        for parameter, is_used in zip(parameters, self.ranks.greatest(*own), strict=True):
            if not is_used:
                parameter.grad = None
            elif not sharding.is_sharded(parameter):
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                parameter.grad = grad.contiguous().div_(self.ranks.size)
                dist.all_reduce(parameter.grad)
        # Callbacks and optimizers may combine a sharded tensor with one that every rank has whole.
        self._between_passes.enter_context(implicit_replication())

    def grad_norm(self, grads: Sequence[Tensor], exact: bool = False) -> Tensor | float:
        counted_here = (grad for grad in grads if sharding.is_sharded(grad) or not self._grid.shard)
        own = total_norm([rows for rows in map(sharding.local, counted_here) if rows.numel()], exact)
        if exact:
            return math.hypot(*self.ranks.gather(own)[: self.shards])
        own = torch.as_tensor(own, dtype=torch.float32, device=self.ranks.device)
        return torch.linalg.vector_norm(self._grid.gather(own.view(1), self.shards))

    def gather(self, totals: T) -> list[T]:
        return self.ranks.gather(totals)

    def agree(self, *flags: int) -> Sequence[int]:
        if name := self._sharded.replaced():
            raise errors.replaced(name)
        changed, *agreed = self.ranks.greatest(self._buffers.have_changed(), *flags)
        if changed:
            self._buffers.compare()
        self._buffers.broadcast()
        return agreed

    def share_buffers(self, model: nn.Module) -> None:
        self._buffers.compare()
        self._buffers.broadcast()

    def suspects(self, fails_alone: Callable[[], bool], likely: Sequence[int] = ()) -> list[int]:
        """The ranks must take turns, so it ends at the first."""
        for rank in likely or range(self.ranks.size):
            if self.ranks.broadcast(self.attended(self.solo()(fails_alone), rank), rank):
                return [rank]
        return []

    def release(self) -> None:
        self._grid.release()

    def regroup(self) -> bool:
        if not self._grid.regroup():
            return False
        # torch would otherwise add the failed block's gradient to the next step's.
        for parameter in self._program.model.parameters():
            parameter.grad = None
        with suppress(RuntimeError):
            self._passes.reset()
        return True

    def state_dict(self) -> dict[str, Any]:
        """With DDP's keys, so that either resumes the other's run."""
        return {"holds_collectives": False, "gathers_samples": self.gathers_samples, "units": self.units}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.gathers_samples, self.units = state["gathers_samples"], state.get("units", {})

    @contextmanager
    def _leading(self) -> Iterator[None]:
        self._leader = own = Leader(self._grid, self._lendable)
        try:
            yield
        finally:
            self._leader = None
            own.finish()

    @contextmanager
    def _leading_a_hook(self, whole: bool) -> Iterator[None]:
        model = self._program.model
        with self._leading(), self.solo(math.inf if whole else None):
            yield
            trained = [parameter.requires_grad for parameter in model.parameters()]
        for parameter, is_trained in zip(model.parameters(), trained, strict=True):
            parameter.requires_grad_(is_trained)  # the rest of the hook has run on the other ranks too
        self._copy_to_replicas()

    def _following_a_hook(self, leader: int) -> None:
        Follower(self._grid, leader, self._lendable).serve()
        self._copy_to_replicas()

    def _lendable(self) -> dict[str, Tensor]:
        return {name: sharding.local(each).detach() for name, each in sharding.sharded_tensors(self._program).items()}

    def _initialise(self, seed: int) -> None:
        """The first rank draws the weights, one at a time, just as one process would."""

        def draw() -> None:
            assert self._leader is not None
            with lending.lent(self._program, self._sharded, self._leader, room=0):
                meta.initialise(self._program.model, self._sharded.blank, seed)

        problem = None
        try:
            self.attended(draw)
        except SettingsError as error:
            problem = error
        if problem := self.ranks.broadcast(problem):
            raise problem
        self._copy_to_replicas()

    def _copy_to_replicas(self) -> None:
        for parameter in self._program.model.parameters():
            if sharding.is_sharded(parameter):
                self._grid.copy_to_replicas(sharding.local(parameter).detach())
            else:
                dist.broadcast(parameter.detach(), 0)
