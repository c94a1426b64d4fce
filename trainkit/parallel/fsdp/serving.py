"""A callback often uses the model on one rank alone, to sample from it or to save it. The others then lend it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from trainkit.parallel import sharding
from trainkit.parallel.fsdp import whole_modules
from trainkit.parallel.fsdp.as_whole import AsWhole
from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.order import Order


class Serving:
    """Inside `lead(whole)` this rank has the model to itself, while the others `follow` it."""

    def __init__(
        self,
        sharded: ShardedModel,
        order: Order,
        lead: Callable[[bool], AbstractContextManager[Any]],
        follow: Callable[[int], None],
    ) -> None:
        self._sharded, self._order, self._lead, self._follow = sharded, order, lead, follow
        self._hook: ExitStack | None = None  # ends with the hook that is running
        self._is_inside = False  # a call that the ranks have agreed on

    @property
    def is_in_hook(self) -> bool:
        return self._hook is not None

    @contextmanager
    def in_hook(self) -> Iterator[None]:
        ask = partial(self._order.outside_a_step, "reads all of a sharded tensor")
        lent = {sharding.identity(each) for p in self._sharded.slots for each in (p, p.grad) if each is not None}
        with ExitStack() as stack, AsWhole(ask, partial(self._note_write, lent)):
            # Hooks on these would come too late: a block's own are on their way, and state_dict's cannot be removed.
            for path, module in self._sharded.model.named_modules():
                for method in ("state_dict", "_call_impl")[: 1 + (path in self._sharded.blocks)]:
                    if method not in vars(module):
                        vars(module)[method] = whole_modules.Added(self._run, module, method, path or "the model")
                        stack.callback(vars(module).pop, method)
            try:
                with ExitStack() as self._hook:
                    yield
            finally:
                self._hook = None

    def end_hooks(self) -> None:
        while (leader := self._order.end_hooks()) is not None:
            self._follow(leader)

    def leads(self, verb: str, path: str, whole: bool = False) -> bool:
        """False if all ranks do this together. Otherwise the model is this rank's, until its hook ends."""
        if not self._order.outside_a_step(verb, path, may_lead=self.is_in_hook):
            return False
        assert self._hook is not None
        self._hook.enter_context(self._lead(whole))
        return True

    def _run(self, module: nn.Module, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        saves, was_inside = method == "state_dict", self._is_inside
        if not was_inside and self._order.is_between_passes:
            self.leads("takes the weights of" if saves else "calls", path, whole=saves)
        self._is_inside = True
        try:
            return getattr(type(module), method)(module, *args, **kwargs)
        finally:
            self._is_inside = was_inside

    def _note_write(self, lent: set[tuple[int, int]], tensor: Any) -> None:
        self._order.writes += sharding.identity(tensor) in lent
