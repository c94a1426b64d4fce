"""Under FSDP a callback sees DTensors, on which two common lines go wrong in silence."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit.analysis.places import Locator
from trainkit.engine import Step
from trainkit.findings import Code
from trainkit.parallel.fsdp.slots import current
from trainkit.parallel.sharding import is_sharded

_TO_NUMBER = {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__}

SHARD_READ_AS_WHOLE = Code(
    "shard-read-as-whole",
    severity="warning",
    stage="training",
    means="with `parallel=fsdp`, a callback turns a sharded tensor into a number, as `weight.norm().item()` does. "
    "That number is of this rank's rows alone.",
    measured="`item`, `float`, `int` or `bool` is called in a hook, on a DTensor that is not the same on all ranks. "
    "It is given once.",
    fix="call `.full_tensor()` first, on every rank. Or do the work inside `run.with_whole_model`.",
    limits="each rank's own number may be what you want. Say so with `.to_local()`.",
    about_learning=False,
)


def watched(hook: Callable[..., None], step: Step) -> Callable[..., None]:
    @functools.wraps(hook)
    def call(*arguments: Any) -> None:
        with _ShardReads(step):
            hook(*arguments)

    return call


class _ShardReads(TorchFunctionMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and is_sharded(tensor := current(args[0])):
            if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                tensor.detach().copy_(args[1])  # torch would leave the rows as they were
                return None
            if function in _TO_NUMBER and not all(each.is_replicate() for each in tensor.placements):  # type: ignore[attr-defined]
                self._report()
        return function(*args, **(kwargs or {}))

    def _report(self) -> None:
        if self._step.strategy.ranks.is_main:
            place = Locator(self._step.program.model).here()
            self._step.report_once(
                SHARD_READ_AS_WHOLE.finding(
                    "A callback reads a number from a sharded tensor, and gets that of this rank's rows alone.",
                    place.where(),
                    evidence={"line": place.source},
                    help="Call .full_tensor() before .item(), on every rank.",
                )
            )
