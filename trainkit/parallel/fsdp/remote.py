"""One rank leads, and the others do to their shards what it does to its own.

Only the leader runs the user's code and ours, so no clock, hash or rounding can make the ranks part ways.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainkit.parallel import collectives
from trainkit.parallel.fsdp.grid import Grid

Command = tuple[Any, ...]  # the name of a Follower's method, and its arguments
_MOST_WAITING = 1000  # commands
_numbers = itertools.count()  # never used twice, since a tensor may outlive the work that made it


@dataclass(frozen=True)
class Ref:
    """The same on every rank, for the rows that each holds of one tensor."""

    key: Any


class Follower:
    """`lendable` gives this rank's rows of the model's and the optimizers' tensors, by name."""

    def __init__(self, grid: Grid, leader: int, lendable: Callable[[], dict[str, Tensor]]) -> None:
        self._grid, self._leader, self._lendable = grid, leader, lendable
        self.held: dict[Ref, Tensor] = {}

    @torch.no_grad()
    def serve(self) -> None:
        """Returns when the leader is done."""
        takes_part = self._leader // self._grid.shards == self._grid.replica
        while (commands := self._grid.ranks.broadcast(None, self._leader)) is not None:
            for name, *arguments in commands if takes_part else ():
                getattr(self, name)(*arguments)

    def _lend(self) -> None:
        self.held |= {Ref(name): rows for name, rows in self._lendable().items()}

    def _free(self, ref: Ref) -> None:
        self.held.pop(ref, None)

    def _call(self, name: str, args: Any, kwargs: Any, refs: Sequence[Ref]) -> Any:
        packet, overload = name.split(".")
        args, kwargs = tree_map(self._own, (args, kwargs))
        result = getattr(getattr(torch.ops.aten, packet), overload)(*args, **kwargs)
        self.held |= zip(refs, tree_leaves(result), strict=False)
        return result

    def _gather(self, ref: Ref, length: int) -> Tensor:
        return self._grid.gather(self.held[ref], length)

    def _scatter(self, ref: Ref, shape: Sequence[int]) -> None:
        self.held[ref].copy_(self._grid.scatter(self.held[ref].new_empty(shape), self._leader))

    def _own(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return self._grid.ranks.device
        if isinstance(value, _Scalar):
            return torch.tensor(value.number, dtype=value.dtype, device=self._own(value.device))
        return self.held[value] if isinstance(value, Ref) else value


class Leader(Follower):
    """Commands wait until one needs an answer, so an optimizer's step is one message."""

    def __init__(self, grid: Grid, lendable: Callable[[], dict[str, Tensor]]) -> None:
        super().__init__(grid, grid.ranks.rank, lendable)
        self._waiting: list[Command] = []

    def lend(self) -> None:
        self._waiting.append(("_lend",))
        self._lend()

    def free(self, ref: Ref) -> None:
        if isinstance(ref.key, int):  # the rest are the run's own
            self._waiting.append(("_free", ref))
            self._free(ref)

    def call(self, op: Any, args: Any, kwargs: Any, keep: bool) -> Any:
        """Runs an operation on every rank's rows. With `keep` it returns its result, with Refs for tensors."""
        sent = tree_map_only(Tensor, _Scalar.of, (args, kwargs))
        refs = [Ref(next(_numbers))] if keep else []
        result = self._call(op.__name__, args, kwargs, refs)
        self._waiting.append(("_call", op.__name__, *sent, refs))
        if len(self._waiting) > _MOST_WAITING:
            with collectives.let_through():
                self._send()
        return tree_map_only(Tensor, lambda _: refs[0], result) if keep else None

    def gather(self, ref: Ref, length: int) -> Tensor:
        with collectives.let_through(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._send(("_gather", ref, length))
            return self._gather(ref, length)

    def scatter(self, tensor: Tensor, into: Ref) -> None:
        with collectives.let_through(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._send(("_scatter", into, tuple(tensor.shape)))
            self.held[into].copy_(self._grid.scatter(tensor, self._leader))

    def finish(self) -> None:
        if self._waiting:
            self._send()
        self._grid.ranks.broadcast(None, self._leader)

    def _send(self, *last: Command) -> None:
        commands, self._waiting = self._waiting, []
        self._grid.ranks.broadcast([*commands, *last], self._leader)


@dataclass(frozen=True)
class _Scalar:
    """A tensor of one number, such as a rate or a count of steps."""

    number: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Scalar":
        return cls(tensor.item(), tensor.dtype, tensor.device)
