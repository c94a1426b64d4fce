"""`profile_training`: where the time of a training step goes."""

import itertools
import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.data import Batch, IndexedSource, Source, StreamSource, batches
from trainkit.engine import Step
from trainkit.findings import SettingsError, counted
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy
from trainkit.tools import probe
from trainkit.tools.result import Part, Result, Table
from trainkit.trainer import Trainer

_ACTIVITIES = ("loading", "forward", "backward", "update")
_WARM_UP_STEPS = 3  # not timed: they start workers, compile, and create the optimizer's state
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
        seconds = {activity: getattr(self, f"{activity}_seconds") for activity in _ACTIVITIES}
        total = sum(seconds.values())
        rows = [
            [activity, f"{1000 * spent / self.steps:.2f}", f"{spent / total:.0%}", "█" * round(30 * spent / total)]
            for activity, spent in seconds.items()
        ]
        rows.append(["step", f"{1000 * total / self.steps:.2f}", "", ""])
        yield Table(["", ">ms a step", ">share", ""], rows, [_ACTIVITIES.index(self.bottleneck)])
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
    with session.opened(write=False), closing(_batches(session.program.train)) as epochs:
        stream: Iterator[Batch] = epochs
        timer = _TimedStep(session.program, session.config, Strategy(Ranks(session.step.device)), session.step.scaler)
        # Unlike a check, a profile must run the model as training will: compiled, if it is.
        with sandbox(step_objects(session.step), traceable=False):
            timer.time(stream, min(_WARM_UP_STEPS, num_steps))
            steps, samples, seconds = timer.time(stream, num_steps)
            if exhausted := not steps:  # the warm-up or preflight has used up a short stream
                stream = _repeat_first_batches(session.program.train)
                steps, samples, seconds = timer.time(stream, num_steps)
            if not steps:
                raise SettingsError("train_loader gives no batches")
            if trace is not None:
                timer.labelled = True
                with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
                    timer.time(stream, min(_TRACED_STEPS, num_steps))
                profiler.export_chrome_trace(os.fspath(trace))
    bottleneck = max(seconds, key=seconds.__getitem__)
    explanation = _explain(bottleneck, seconds, getattr(session.program.train.loader, "num_workers", None))
    if exhausted:
        explanation += " The stream had ended, so its batches were reused and reading them was not timed."
    return TrainingProfile(
        steps=steps,
        samples=samples,
        **{f"{activity}_seconds": spent for activity, spent in seconds.items()},
        samples_per_second=samples / sum(seconds.values()),
        bottleneck=bottleneck,
        explanation=explanation,
        trace=None if trace is None else Path(trace),
    )


class _TimedStep(Step):
    """A step that adds up the time spent in each activity."""

    _current, _started_at, labelled = "loading", 0.0, False

    def time(self, stream: Iterator[Batch], max_steps: int) -> tuple[int, int, dict[str, float]]:
        """The steps made, their samples, and the seconds in each activity."""
        steps = samples = 0
        self._seconds, self._started_at = dict.fromkeys(_ACTIVITIES, 0.0), self._clock()
        with ExitStack() as self._label:
            self._switch_to("loading")
            while steps < max_steps and (window := list(itertools.islice(stream, self.config.accumulate))):
                samples += sum(len(b.indices or ()) or batches.row_count(b.data) for b in window)
                if error := next((batch.error for batch in window if batch.error is not None), None):
                    raise error
                self.run(window)
                self._switch_to("loading")
                steps += 1
        return steps, samples, self._seconds

    def __setattr__(self, name: str, value: Any) -> None:
        # A Step sets `activity` as it moves on, so watching that times it without slowing ordinary training.
        super().__setattr__(name, value)
        if name == "activity" and self._started_at and value in _ACTIVITIES:
            self._switch_to(value)

    def _switch_to(self, activity: str) -> None:
        now = self._clock()
        self._seconds[self._current] += now - self._started_at
        self._current, self._started_at = activity, now
        if self.labelled:
            self._label.close()
            self._label.enter_context(torch.profiler.record_function(activity))

    def _clock(self) -> float:
        if self.device.type != "cpu":  # an accelerator runs asynchronously, so wait for it
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def _batches(source: Source) -> Generator[Batch, None, None]:
    """Epoch after epoch. A stream is read only once, and keeps those batches for training."""
    if isinstance(source, StreamSource):
        yield from _repeat_first_batches(source) if isinstance(source.loader, list | tuple) else source.ahead()
        return
    assert isinstance(source, IndexedSource)
    with closing(source):
        for epoch in itertools.count():
            loaded = source.load(source.tickets(epoch), epoch)
            if (first := next(loaded, None)) is None:
                return
            yield first
            yield from loaded


def _repeat_first_batches(source: Source) -> Iterator[Batch]:
    while kept := source.peek(_REUSED_BATCHES):
        yield from kept


def _explain(bottleneck: str, seconds: dict[str, float], workers: int | None) -> str:
    share = {activity: spent / sum(seconds.values()) for activity, spent in seconds.items()}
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
