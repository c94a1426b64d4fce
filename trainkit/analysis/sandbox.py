"""The one way to experiment on a user's objects and leave no trace."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainkit.analysis.holdings import holdings, is_outside
from trainkit.analysis.places import users_thread_is_running
from trainkit.analysis.snapshot import Snapshot
from trainkit.analysis.tapes import is_sealed_iterator
from trainkit.data import IndexedSource, Source, generators_kept
from trainkit.engine import Step, checked_ranges, numbered
from trainkit.findings import listed, logger


@contextmanager
def sandbox(roots: Mapping[str, Any], traceable: bool = True, on_disk: bool = False) -> Iterator[Snapshot]:
    """Undoes whatever the body does to `roots`, to all that they hold, and to the global generators.

    The snapshot's `restore` starts over in between. `traceable` also turns off what would hide operations from
    the recorder, and keeps a bad index from ruining the device. `on_disk` spares main memory a copy of the weights.
    What could not be put back is logged.
    """
    changed: list[str] = []
    with ExitStack() as stack:
        snapshot = Snapshot(roots, on_disk)
        stack.enter_context(snapshot.taping_iterators())
        for device in {torch.device("cpu"), *(tensor.device for tensor in snapshot.weights if not tensor.is_meta)}:
            stack.enter_context(generators_kept(device))
            if traceable:
                stack.enter_context(checked_ranges(device))
        if traceable:
            stack.enter_context(eager())
            stack.enter_context(torch.inference_mode(False))
            # The fused path of torch's transformer layers is one operation.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        # The values come back, so a graph that the caller has yet to run backward through stays valid.
        versioned = tuple(tensor for tensor in snapshot.weights if not (is_lazy(tensor) or tensor.is_inference()))
        stack.enter_context(torch.autograd._unsafe_preserve_version_counter(versioned))
        stack.callback(lambda: changed.extend(snapshot.unrestored()))
        stack.callback(snapshot.restore, thorough=True)
        for tensor in snapshot.weights:  # those that have no values, which the snapshot passes over
            if is_lazy(tensor):
                stack.callback(_make_lazy, tensor, type(tensor), tensor.data)
            elif tensor.is_meta:
                stack.callback(setattr, tensor, "grad", tensor.grad)
        if traceable:  # it would slow down, or recompile, a step that is being timed
            stack.enter_context(snapshot.copying_on_write())
        yield snapshot
    if changed:
        logger.info("An experiment changed %s, which could not be put back.", listed(changed))


def is_self_contained(roots: Mapping[str, Any]) -> bool:
    """Whether a step can be repeated with no effect on an iterator, a queue, a file or a thread of the user's."""
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    held = (each.value for each in holdings(roots) if not any(each.value is stream for stream in streams))
    reaches_out = any(is_sealed_iterator(v) or (is_outside(v) and not getattr(v, "closed", False)) for v in held)
    return not reaches_out and not users_thread_is_running()


def try_fetching(source: Source) -> None:
    """Fetches the first batch of a map-style dataset in this process, and raises what that does."""
    if isinstance(source, IndexedSource):
        source.set_epoch(0)
        if (ticket := next(source.tickets(0), None)) and (error := source.fetch(ticket.indices or []).error):
            raise error


def step_objects(step: Step, with_data: bool = True) -> dict[str, Any]:
    """By name, all that running this step may change."""
    program = step.program
    data = numbered(entry for source in program.sources if with_data for entry in source.objects().items())
    return (
        {"model": program.model} | program.update_objects() | {"scaler": step.scaler} | program.forward_objects() | data
    )


def eager() -> AbstractContextManager[Any]:
    """Compiled code fires no hooks and has no lines. Without Dynamo, which is slow to load, there is none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _make_lazy(tensor: Tensor, kind: type[Tensor], empty: Tensor) -> None:
    if not is_lazy(tensor):
        tensor.grad, tensor.data, tensor.__class__ = None, empty, kind
