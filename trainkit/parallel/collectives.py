"""The collectives in a user's step: noticing them, and answering them when one rank runs the step alone.

Both work on torch's dispatcher, which every collective passes, in any process group and in the backward pass too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves

OWN_GROUP = "trainkit"  # describes the process groups that carry weights, and never samples

_KEY = torch.DispatchKey.BackendSelect  # the last stop before the kernel, on any device

# The first argument of each holds the results. In a gather and a scatter, the second is what this rank sends.
_GATHERS = ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "gather_")
_EXCHANGES = ("alltoall_", "alltoall_base_", "scatter_")
_REDUCTIONS = ("allreduce_", "allreduce_coalesced_", "reduce_")
_SCATTERED_REDUCTIONS = ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
_MESSAGES = ("send", "recv_")
_ALL = (*_GATHERS, *_EXCHANGES, *_REDUCTIONS, *_SCATTERED_REDUCTIONS, *_MESSAGES, "broadcast_", "barrier")

_kernels: list[Callable[..., Any]] = []


class Collective(NamedTuple):
    sent: list[Tensor]  # what a gather or a message hands over whole, or else what a reduction or broadcast does
    gathers: bool  # whether it is a gather or a message
    size: int | None  # a number of values that must be equal on all ranks; None if some take no part, or it is free


def listening(notice: Callable[[Collective], None]) -> AbstractContextManager[None]:
    """Calls `notice` before each collective. It may communicate."""
    busy = False

    def kernel(name: str, keys: Any, *arguments: Any) -> Any:
        nonlocal busy
        if not busy:
            busy = True
            try:
                notice(_describe(name, arguments))
            finally:
                busy = False
        return _send(name, keys, *arguments)

    return _intercepted(kernel)


def _describe(name: str, arguments: tuple[Any, ...]) -> Collective:
    sent = tree_leaves(arguments[1 if name in (*_GATHERS, *_SCATTERED_REDUCTIONS) else 0])
    group = dist.ProcessGroup.unbox(next(value for value in arguments if isinstance(value, torch.ScriptObject)))
    if group.group_desc == OWN_GROUP:
        return Collective([], False, None)
    is_free = name in _MESSAGES or name.startswith("alltoall") or any(tensor.is_sparse for tensor in sent)
    # An all-gather's parts may differ in size, if every rank expects that.
    size = sum(tensor.numel() for tensor in (tree_leaves(arguments[0]) if "allgather" in name else sent))
    is_comparable = not is_free and group.size() == dist.get_world_size()
    return Collective(sent, name in (*_GATHERS, *_MESSAGES), size if is_comparable else None)


def mirrored() -> AbstractContextManager[None]:
    """Every collective returns at once, as if each of the other ranks held the same values as this one."""
    return _intercepted(_mirror)


def let_through() -> AbstractContextManager[None]:
    """Inside `mirrored`, these collectives are real."""
    return _intercepted(_send) if _kernels else nullcontext()


def _send(name: str, keys: Any, *arguments: Any) -> Any:
    return getattr(torch.ops.c10d, name).default.redispatch(keys.remove(_KEY), *arguments)


@contextmanager
def _intercepted(kernel: Callable[..., Any]) -> Iterator[None]:
    """The innermost kernel gets every collective. torch allows only one registration, so the outermost makes it."""
    with ExitStack() as stack:
        if not _kernels:
            library = torch.library.Library("c10d", "IMPL")
            stack.callback(library._destroy)
            for name in _ALL:
                library.impl(name, partial(_dispatch, name), _KEY.name, with_keyset=True)
        _kernels.append(kernel)
        stack.callback(_kernels.remove, kernel)
        yield


def _dispatch(*arguments: Any) -> Any:
    return _kernels[-1](*arguments)


@torch.no_grad()
def _mirror(name: str, keys: Any, *arguments: Any) -> Any:
    results = tree_leaves(arguments[0])
    if name in (*_GATHERS, *_EXCHANGES):
        _fill(results, tree_leaves(arguments[1]))
    elif name == "recv_":
        _fill(results, [])
    elif name in _REDUCTIONS and _is_sum(arguments[2]):
        for result in results:
            result.mul_(dist.ProcessGroup.unbox(arguments[1]).size())
    elif name in _SCATTERED_REDUCTIONS:  # the backward pass of a gather, so every copy's gradient counts
        parts = _joined(tree_leaves(arguments[1])).view(dist.ProcessGroup.unbox(arguments[2]).size(), -1)
        _fill(results, [parts.sum(0) if _is_sum(arguments[3]) else parts[0]])
    done = torch.futures.Future[list[Tensor]]()
    done.set_result(results)
    work = _create_work_from_future(done).boxed()
    returns_results = len(getattr(torch.ops.c10d, name).default._schema.returns) == 2
    return (arguments[0], work) if returns_results else work


def _fill(results: list[Tensor], sent: list[Tensor]) -> None:
    """Repeats the values that were sent until the results are full. If this rank sent none, they are zero."""
    values = _joined(sent) if any(tensor.numel() for tensor in sent) else torch.zeros(1)
    sizes = [result.numel() for result in results]
    repeated = values.repeat(sum(sizes) // len(values) + 1)[: sum(sizes)]
    for result, part in zip(results, repeated.split(sizes), strict=True):
        result.copy_(part.view_as(result))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _is_sum(operation: Any) -> bool:
    return operation.op() == dist.ReduceOp.SUM.value
