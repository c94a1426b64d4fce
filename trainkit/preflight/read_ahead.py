"""Training gets the batches that preflight has read from a stream. This tells when it would have read others."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from trainkit.analysis import objects
from trainkit.analysis.precision import real_precision
from trainkit.analysis.snapshot import Snapshot
from trainkit.data import StreamSource
from trainkit.engine import Step
from trainkit.findings import Finding, listed
from trainkit.preflight.witness import PREFLIGHT_LEFT_TRACE

_HELP = "If the runs must be equal, use debug=only, and then train in a fresh process without it."


class ReadAhead:
    """Surrounds preflight, for one stream."""

    def __init__(self, stream: StreamSource, step: Step, snapshot: Snapshot, has_callbacks: bool) -> None:
        self._stream, self._snapshot = stream, snapshot
        optimized = {parameter for parameter in step.program.optimized if parameter.requires_grad}
        self._trained = {m for m in step.program.model.modules() if not optimized.isdisjoint(m.parameters(False))}
        self._runs_model = False
        self._owners = list(_owners(stream, step.program.model)) if has_callbacks else []
        self._own_state: set[str] = set()  # what reading changes, such as its position

    def __enter__(self) -> "ReadAhead":
        self._stream.around_peek = self._reading
        return self

    def __exit__(self, *_: Any) -> None:
        self._stream.around_peek = nullcontext
        self._own_state.update(self._changed())
        self._stream.before_peeked = self._compare

    def findings(self) -> Iterator[Finding]:
        if self._runs_model:
            yield PREFLIGHT_LEFT_TRACE.finding(
                f"The {self._stream.split} stream runs the model, so the batches that preflight has read from it are "
                "not those that it gives in training, and this run will differ from one without debug.",
                [f"{self._stream.split}_loader"],
                help=_HELP,
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The stream's state must not be wound back, even if the step holds it."""
        with self._snapshot.for_good(), real_precision(), register_module_forward_pre_hook(self._notice):
            yield

    def _notice(self, module: nn.Module, inputs: Any) -> None:
        self._runs_model |= module in self._trained

    def _compare(self, number: int, left: int) -> None:
        # Workers have their own copy of the dataset, which no later change would have reached.
        if (number == 0 or not getattr(self._stream.loader, "num_workers", 0)) and (changed := self._changed()):
            self._owners = []
            self._stream.report_once(
                PREFLIGHT_LEFT_TRACE.finding(
                    f"{listed(changed)} changed after preflight had read the stream's next {left} batches, so this "
                    "run may differ from one without debug.",
                    changed,
                    help=_HELP,
                )
            )

    def _changed(self) -> list[str]:
        return [
            f"{path}.{name}"
            for path, owner, before in self._owners
            for name, value in _plain_attributes(owner).items()
            if not _is_same(before.get(name, getattr(type(owner), name, None)), value)
            and f"{path}.{name}" not in self._own_state
        ]


def _owners(stream: StreamSource, model: nn.Module) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The objects in the stream, each with its path and its plain attributes."""
    for path, owner in objects.reachable({"model": model, "dataset": stream.dataset}):
        if path.startswith("dataset") and not isinstance(owner, nn.Module):
            yield path, owner, _plain_attributes(owner)


def _plain_attributes(owner: Any) -> dict[str, Any]:
    found = list(objects.attributes(owner).items())  # at once, since a thread of the stream's may add to them
    return {name: value for name, value in found if isinstance(value, int | float | str)}


def _is_same(before: Any, now: Any) -> bool:
    return isinstance(before, int | float | str) and (before == now or before is now)  # NaN equals nothing
