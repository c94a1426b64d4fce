"""`profile_training`: where the time of a training step goes."""

from __future__ import annotations

import copy
import itertools
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from trainkit import batches
from trainkit.data import Batch, IndexedSource, Source, StreamSource
from trainkit.findings import SettingsError
from trainkit.objective import Outcome
from trainkit.state.snapshot import no_trace
from trainkit.step import Step
from trainkit.tools import probe
from trainkit.tools.result import Part, Result, Table, counted
from trainkit.trainer import Trainer

_PHASES = ("loading", "forward", "backward", "update")
_WARM_UP_STEPS = 3  # they pay for workers, compilation and the optimizer's state
_TRACED_STEPS = 5
_REUSED_BATCHES = 16


@dataclass(frozen=True, repr=False)
class TrainingProfile(Result):
    steps: int
    samples: int
    loading_seconds: float  # each over all the steps
    forward_seconds: float
    backward_seconds: float
    update_seconds: float
    samples_per_second: float
    bottleneck: str  # "loading", "forward", "backward" or "update"
    explanation: str
    trace: Path | None

    def _headline(self) -> str:
        return f"{self.samples_per_second:,.1f} samples a second, over {counted(self.steps, 'step')}"

    def _parts(self) -> Iterator[Part]:
        seconds = {phase: getattr(self, f"{phase}_seconds") for phase in _PHASES}
        total = sum(seconds.values())
        rows = [
            [
                phase,
                f"{1000 * spent / self.steps:.2f}",
                f"{spent / total:.0%}",
                "█" * round(30 * spent / total),
            ]
            for phase, spent in seconds.items()
        ]
        rows.append(["step", f"{1000 * total / self.steps:.2f}", "", ""])
        yield Table(["", ">ms a step", ">share", ""], rows, [_PHASES.index(self.bottleneck)])
        yield self.explanation
        if self.trace:
            yield f"The trace is in {self.trace}; Perfetto and chrome://tracing open it."


def profile_training(
    trainer: Trainer, num_steps: int = 100, *, trace: str | os.PathLike[str] | None = None
) -> TrainingProfile:
    """Times the trainer's own steps in this process, then undoes them.

    With `trace`, a few more steps run under `torch.profiler`, and their trace is written to that file.
    """
    session = probe.session_of(trainer)
    probe.require_counts(num_steps=num_steps)
    if trace is not None and not (isinstance(trace, str | os.PathLike) and Path(trace).parent.is_dir()):
        raise SettingsError(f"trace must be the path of a file in an existing folder, not {trace!r}")
    with session.opened(write=False), closing(_batches(session.train)) as stream:
        timer = _Timer(session.step, stream, session.config.accumulate)
        # Unlike a check, a profile must run the model as training will: compiled, if it is.
        with no_trace(session.step, session.train), torch.compiler.set_stance("default"):
            timer.run(min(_WARM_UP_STEPS, num_steps))
            steps, samples, seconds = timer.run(num_steps)
            if read_already := not steps:  # a short stream, by the warm-up or by preflight
                timer.stream = _again(session.train)
                steps, samples, seconds = timer.run(num_steps)
            if not steps:
                raise SettingsError("train_loader gives no batches")
            if trace is not None:
                with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
                    timer.run(min(_TRACED_STEPS, num_steps), labelled=True)
                profiler.export_chrome_trace(os.fspath(trace))
    bottleneck = max(seconds, key=seconds.__getitem__)
    explanation = _explain(bottleneck, seconds, getattr(session.train.loader, "num_workers", None))
    if read_already:
        explanation += " The stream had ended, so its batches were reused and reading them was not timed."
    return TrainingProfile(
        steps=steps,
        samples=samples,
        **{f"{phase}_seconds": spent for phase, spent in seconds.items()},
        samples_per_second=samples / sum(seconds.values()),
        bottleneck=bottleneck,
        explanation=explanation,
        trace=None if trace is None else Path(trace),
    )


class _Timer:
    """Drives a copy of the trainer's Step, whose `forward` reports when it starts and ends."""

    def __init__(self, step: Step, stream: Iterator[Batch], accumulate: int) -> None:
        self._step, self.stream, self._accumulate = copy.copy(step), stream, accumulate
        self._step.synced = None
        self._step.forward = self._forward  # type: ignore[method-assign]
        self._seconds: dict[str, float] = {}
        self._labelled = False

    def run(self, most: int, labelled: bool = False) -> tuple[int, int, dict[str, float]]:
        """The steps made, their samples, and the seconds in each phase."""
        step, steps, samples = self._step, 0, 0
        self._seconds, self._labelled = dict.fromkeys(_PHASES, 0.0), labelled
        while steps < most:
            with self._timed("loading"):
                window = list(itertools.islice(self.stream, self._accumulate))
            if not window:
                break
            samples += sum(len(b.indices or ()) or batches.row_count(b.data) for b in window)
            with self._timed("backward"):
                sums, _, grad_norm = step.backward(window)
            with self._timed("update"):
                if step.overflowed(sums["loss"], grad_norm):
                    step.lower_scale()
                else:
                    step.update(grad_norm)
            steps += 1
        self._seconds["backward"] -= self._seconds["forward"]  # Step.backward runs both
        return steps, samples, self._seconds

    def _forward(self, batch: Batch, purpose: str = "train/model") -> Outcome:
        with self._timed("forward"):
            return Step.forward(self._step, batch, purpose)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = self._clock()
        label = "forward and backward" if phase == "backward" else phase
        with torch.profiler.record_function(label) if self._labelled else nullcontext():
            yield
        self._seconds[phase] += self._clock() - started

    def _clock(self) -> float:
        if self._step.device.type != "cpu":  # its kernels run behind the Python that queued them
            torch.accelerator.synchronize(self._step.device)
        return time.perf_counter()


def _batches(source: Source) -> Generator[Batch, None, None]:
    """Epoch after epoch; or else one pass over a stream, which keeps what is read for training."""
    if isinstance(source, StreamSource):
        yield from _again(source) if isinstance(source.loader, list | tuple) else source.ahead()
        return
    assert isinstance(source, IndexedSource)
    with closing(source):
        for epoch in itertools.count():
            loaded = source.load(source.tickets(epoch), epoch)
            if (first := next(loaded, None)) is None:
                return
            yield first
            yield from loaded


def _again(source: Source) -> Iterator[Batch]:
    while kept := source.peek(_REUSED_BATCHES):
        yield from kept


def _explain(bottleneck: str, seconds: dict[str, float], workers: int | None) -> str:
    share = {phase: spent / sum(seconds.values()) for phase, spent in seconds.items()}
    if bottleneck == "loading":
        remedy = "Make" if workers is None else f"Raise the loader's num_workers from {workers}, or make"
        return (
            f"The bottleneck is loading: the model waits for data {share['loading']:.0%} of the time. "
            f"{remedy} each sample cheaper to read."
        )
    if bottleneck == "update":
        return (
            f"The bottleneck is the optimizer's update, at {share['update']:.0%} of the time. "
            "Try fused=True, or more samples for each update."
        )
    return (
        f"The bottleneck is the model: forward and backward take {share['forward'] + share['backward']:.0%} "
        "of the time. Mixed precision or compile=true may speed it up."
    )
