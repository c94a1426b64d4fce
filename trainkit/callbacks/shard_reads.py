"""Under FSDP a callback sees DTensors, on which some common lines go wrong in silence."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit.analysis.places import Locator
from trainkit.engine import Step
from trainkit.findings import Code
from trainkit.parallel.fsdp.slots import current
from trainkit.parallel.sharding import is_alike_everywhere, is_sharded, whole

if TYPE_CHECKING:
    from trainkit.parallel.fsdp.strategy import FSDP

_READS = {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__format__, Tensor.__reduce_ex__}

SHARD_READ_AS_WHOLE = Code(
    "shard-read-as-whole",
    severity="warning",
    stage="training",
    means="with `parallel=fsdp`, a callback turns a sharded tensor into a number, as `weight.norm().item()` does, or "
    "saves one. The result is of this rank's rows alone.",
    measured="`item`, `float`, `int`, `bool`, `format` or `torch.save` is called in a hook, on a DTensor that is not "
    "the same on all ranks. It is given once.",
    fix="call `.full_tensor()` first, on every rank. Or do the work inside `run.with_whole_model`.",
    limits="each rank's own number may be what you want. Say so with `.to_local()`.",
    about_learning=False,
)


def watched(hook: Callable[..., None], step: Step) -> Callable[..., None]:
    @functools.wraps(hook)
    def call(*arguments: Any) -> None:
        with cast("FSDP", step.strategy).in_hook(), _ShardReads(step):
            hook(*arguments)
            for metrics in (each for each in arguments if isinstance(each, dict)):  # which will be read as numbers
                metrics |= {name: whole(value) for name, value in metrics.items() if is_sharded(value)}

    return call


def end_hooks(step: Step, *_: Any) -> None:
    cast("FSDP", step.strategy).end_hooks()


class _ShardReads(TorchFunctionMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = current(args[0]) if args else None
        if function == Tensor.data.__set__ and (is_sharded(tensor) or is_sharded(args[1])):  # type: ignore[attr-defined]
            args[0].detach().copy_(args[1])  # torch would leave the rows as they were
            return None
        if is_sharded(tensor):
            if function == Tensor.grad.__set__ and args[1] is not None:  # type: ignore[union-attr]
                args = tensor, torch.empty_like(tensor).copy_(args[1])  # type: ignore[arg-type]
            elif function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
                args = whole(tensor), *args[1:]
            elif function in _READS and not is_alike_everywhere(tensor):
                self._report()
        return function(*args, **(kwargs or {}))

    def _report(self) -> None:
        if self._step.strategy.ranks.is_main:
            place = Locator(self._step.program.model).here()
            self._step.report_once(
                SHARD_READ_AS_WHOLE.finding(
                    "A callback reads or saves a sharded tensor, and gets this rank's rows alone.",
                    place.where(),
                    evidence={"line": place.source},
                    help="Call .full_tensor() first, on every rank, or do it inside run.with_whole_model.",
                )
            )
