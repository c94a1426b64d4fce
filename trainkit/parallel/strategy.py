"""All that depends on how a model is spread over the ranks. The base class is one process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from trainkit.parallel.norms import total_norm
from trainkit.parallel.ranks import Ranks

if TYPE_CHECKING:
    from trainkit.engine import Objective, Outcome, Program

T = TypeVar("T")
Measurement = tuple[str, Any, Any]  # of one batch: the loss's or a metric's name, its value and its weight
Sums = dict[str, tuple[float, float]]  # for each name, a weighted sum and the sum of its weights


class Strategy:
    holds_collectives = False  # whether the user's step has been seen to communicate between the ranks
    gathers_samples = False  # and whether it gathers a row for each sample, so that batches must be of one size
    shards = 1  # how many ranks share one copy of the model
    blocks: Mapping[str, nn.Module] = MappingProxyType({})  # by path, the modules that are gathered one at a time

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.units: dict[str, dict[str, float]] = {}  # for each phase, the counts that ranks weigh their batches in
        self.flags: Callable[[], Sequence[int]] = tuple  # what the loop would ask the ranks to `agree` on just now

    def wrap(self, program: Program) -> None:
        """From now on, gradients are averaged over the ranks."""

    def unwrap(self) -> None:
        """From now on, this rank can run a step by itself, even after one that stopped halfway."""

    def solo(self) -> AbstractContextManager[Any]:
        """Inside, collectives in the user's code do not wait for the other ranks."""
        return nullcontext()

    def begin_step(self, batches: int, accumulate: int, ends_epoch: bool) -> bool:
        """Returns whether the ranks must compare their shares of the step's batches before they run them."""
        return False

    def forward(self, objective: Objective, model: Any, data: Any, last: bool) -> Outcome:
        """`last` is whether this is the rank's last batch before the update."""
        return objective(model, data)

    def end_backward(self) -> None:
        """Averages the gradients, unless the last backward pass has done so."""

    def average(self, measured: Sequence[Measurement], norm: Callable[[], Any]) -> tuple[Sums | None, Any]:
        """`end_backward`, then `norm()`. Also gives all ranks' sums, if they came along and the step is sound."""
        self.end_backward()
        return None, norm()

    def grad_norm(self, grads: Sequence[Tensor], exact: bool = False) -> Tensor | float:
        return total_norm(grads, exact)

    def gather(self, totals: T) -> list[T]:
        """Each rank's losses and metrics of a step."""
        return [totals]

    def has_news(self) -> bool:
        """False if no rank had one of its `flags` raised in the last `average`, so that there is no need to `agree`."""
        return not self.ranks.is_alone or any(self.flags())

    def agree(self, *flags: int) -> Sequence[int]:
        """The greatest value of each flag on any rank. It is called wherever callbacks may have changed the program."""
        return flags

    def share_buffers(self, model: nn.Module) -> None:
        """Gives every rank the same buffers, such as BatchNorm's statistics."""

    def suspects(self, fails_alone: Callable[[], bool], likely: Sequence[int] = ()) -> list[int]:
        """The ranks whose own batches spoiled a gradient that all now share. There may be none."""
        return [0]

    def release(self) -> None:
        """Ends the collectives of a sharded model that this rank waits in. Another thread calls it."""

    def regroup(self) -> bool:
        """After an exception on any rank, meets the others. Returns whether they all came."""
        return False

    def attended(self, work: Callable[[], T], leader: int = 0) -> T | None:
        """Runs work on one rank, where `solo` then gives it the whole model. Every rank must call it."""
        return work() if self.ranks.rank == leader else None

    def with_whole_model(self, work: Callable[[], T]) -> T:
        """Runs work that needs the whole model, such as saving it or preflight. All ranks get the result."""
        return self.ranks.on_main(work)
