"""Re-runs a failed step with the current code, in this one process."""

import copy
import logging
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainkit.analysis.sandbox import eager, sandbox, step_objects
from trainkit.config import settings
from trainkit.data import Batch, Position, Source
from trainkit.engine import Step, checked_ranges, evaluation_weights, materialise, open_source, open_validation
from trainkit.failure import bundle, debugger, devices, explain, folders, killed, lost_device, workers
from trainkit.failure.attempt import Attempt, Failure
from trainkit.failure.buffers import BufferBackup
from trainkit.failure.differences import RecentSteps
from trainkit.failure.exceptions import WORKER_DIED
from trainkit.findings import Finding, SettingsError, console, logger, terminal
from trainkit.parallel.ddp import without_a_launcher
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy
from trainkit.storage import store
from trainkit.storage.checkpoints import Checkpoints
from trainkit.storage.history import History
from trainkit.storage.metrics import RECENT_ROWS
from trainkit.storage.run_folder import METRICS, RunFolder, run_of
from trainkit.storage.session import Session
from trainkit.storage.state import Progress, TrainingState


@dataclass(frozen=True)
class Replay:
    """`reproduced` is whether the step failed again; `findings` then say why."""

    reproduced: bool
    step: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.reproduced


def replay(session: Session, path: Path, refetch: bool) -> Replay:
    if not session.ranks.is_alone and session.strategy.shards == 1:
        raise SettingsError(
            "replay runs in one process, whichever rank failed; start it without a launcher, or with parallel=fsdp "
            "if the model does not fit in one"
        )
    if devices.is_lost(session.ranks.device):
        raise SettingsError(f"replay: this process can no longer use {session.ranks.device}; replay in a new one")
    folder = folders.newest_failure(path)
    if folders.was_killed(folder) and RunFolder(folder).is_live():
        raise SettingsError(f"replay: {folder} is still running; name one of its failures' folders")
    with session.environment(), checked_ranges(session.ranks.device), ExitStack() as stack:
        saved, precision = settings.from_saved(folder), session.config.precision
        if (old_precision := settings.lookup(saved, "precision")) != precision:
            logger.warning("The step failed with precision=%s, and is replayed with %s.", old_precision, precision)
        if _ranks(folder) > 1 and session.ranks.is_alone:
            stack.enter_context(without_a_launcher(session.program.model))
        materialise(session.step)
        stack.enter_context(workers.defer_worker_errors(session.program.sources))
        stack.enter_context(sandbox(step_objects(session.step), traceable=False, on_disk=True))
        state = _as_it_failed(session, saved)
        for source in state.step.program.sources:
            stack.callback(source.close)
        replayer = _Replayer(state, folder, session.strategy)
        return replayer.replay_kill() if folders.was_killed(folder) else replayer.replay_failure(refetch)


def _ranks(folder: Path) -> int:
    """How many the failed run had."""
    return (folders.in_flight(folder)[0] if folders.was_killed(folder) else folders.summary(folder))["ranks"]


def _as_it_failed(session: Session, saved: settings.Layer) -> TrainingState:
    """The state of the trainer's objects, with the failed run's seed and weighting, and no callbacks."""
    kept = {key: settings.lookup(saved, key) for key in ("seed", "weighting")}
    program, config, state = session.program, replace(session.config, **kept), copy.copy(session.state)
    alone = Ranks(session.ranks.device)
    train = open_source(program.train.loader, alone, kept["seed"], "train", config.skip_samples)
    vals = {prefix: open_validation(source.loader, train)[""] for prefix, source in program.vals.items()}
    state.step = Step(replace(program, train=train, vals=vals), config, Strategy(alone), session.step.scaler)
    state.callbacks = ()
    return state


class _Replayer:
    """If the model is sharded, every rank loads its rows, and the first then runs the steps, in `with_whole_model`."""

    def __init__(self, state: TrainingState, folder: Path, strategy: Strategy) -> None:
        self._state, self._step, self._folder = state, state.step, folder
        self._with_whole_model = strategy.with_whole_model
        self._settings = settings.from_saved(folder)
        self._buffers = BufferBackup(*state.step.program.forward_objects().values())
        self._notes: list[Finding] = []
        self._old_error, self._old_code = "", ""  # both stay empty for a kill
        self._lost_device = False

    def replay_failure(self, refetch: bool) -> Replay:
        summary = folders.summary(self._folder)
        store.verify(self._folder)
        saved = store.read(self._folder)
        record, self._old_error = saved["failure"], summary["error"]
        self._old_code = (summary.get("finding") or {}).get("code", "")
        step, validating = summary["step"], summary["validating"]
        self._step.val = self._step.program.vals.get(record.get("val", ""), self._step.val)
        self._lost_device = summary.get("device_lost", False)
        shortcut = partial(self._out_of_range, record, step, validating, refetch)
        if self._lost_device and record["batches"] and (result := self._with_whole_model(shortcut)):
            return result
        if "model" not in saved:  # the weights were non-finite, or could not be read
            with eager() if self._lost_device else nullcontext():  # a compiled kernel's indices cannot be checked
                return self._train_up_to(step, Position(*record["position"]), summary["ranks"], validating)
        if summary["phase"] in ("callback", "between"):
            raise SettingsError(f"replay: {self._folder} failed between steps, so there is no step to run again")
        self._state.load_state_dict(saved)
        return self._with_whole_model(lambda: self._rerun(record, step, summary["ranks"], validating, refetch))

    def _rerun(self, record: dict[str, Any], step: int, ranks: int, validating: bool, refetch: bool) -> Replay:
        past = RecentSteps(*record["past"])
        if not record["batches"]:  # the loader itself failed, perhaps in a worker that was batches ahead
            return self._from_loader(step, ranks, validating, past, record["prefetched"])
        batches = bundle.saved_batches(record, self._source(validating), refetch)
        return self._result(step, self._try(batches, validating), batches, validating, past)

    def replay_kill(self) -> Replay:
        record = folders.in_flight(self._folder)[0]
        if note := killed.finding(self._folder):
            self._notes.append(note)
            console.show(terminal.render_finding(note))
        position = Position(record["epoch"], record["batch"])
        step = record["step"] + 1 if record["phase"] in ("save", "between") else record["step"]
        return self._train_up_to(step, position, record["ranks"], record["phase"] == "validation")

    def _out_of_range(self, record: dict[str, Any], step: int, validating: bool, refetch: bool) -> Replay | None:
        """A bad label or index fails under the weights that are at hand too, with no training up to its step."""
        batches = bundle.saved_batches(record, self._source(validating), refetch)
        with sandbox(step_objects(self._step, with_data=False), on_disk=True):
            failure = Attempt(self._step, lambda: None, validating)(batches) if batches else None
        if failure is None or not lost_device.is_range_error(failure):
            return None
        return self._result(step, failure, batches, validating, RecentSteps(specs=RecentSteps(*record["past"]).specs))

    def _train_up_to(self, step: int, target: Position, ranks: int, validating: bool) -> Replay:
        # With no saved state for the failed step, train up to it from the last checkpoint before it.
        run = run_of(self._folder)
        if run is None:
            raise SettingsError(f"replay: {self._folder} holds no weights, so it needs its run's checkpoints")
        checkpoint, _ = Checkpoints(run).newest_whole(step if validating else step - 1, latest_branch=True)
        if checkpoint is not None:
            self._state.load_state_dict(store.read(checkpoint.path))
        elif self._state.progress.step or any(optimizer.state for optimizer in self._step.program.optimizers):
            raise SettingsError(f"replay: {run} has no checkpoint before step {step}, so it needs a new model")
        return self._with_whole_model(lambda: self._go_forward(run, step, target, ranks, validating))

    def _go_forward(self, run: Path, step: int, target: Position, ranks: int, validating: bool) -> Replay:
        progress = self._state.progress = copy.copy(self._state.progress)
        logger.info("Going forward from step %d to step %d", progress.step, step)
        logged = (row for row in History(run / METRICS) if row["step"] < step)
        rows = deque(logged, maxlen=RECENT_ROWS)
        with closing(self._windows(progress, ranks)) as windows:
            while progress.position[:2] < target[:2]:
                batches, after = next(windows)
                if (failure := self._try(batches)) is None:
                    progress.step += bool(batches) and self._step.activity == "update"
                elif settings.lookup(self._settings, "on_failure") != "skip" or failure.activity == "update":
                    past = RecentSteps([row for row in rows if row["step"] <= progress.step])
                    return self._result(progress.step + 1, failure, batches, False, past)
                if after.epoch > progress.position.epoch:
                    self._step.schedules.end_epoch(after.epoch)
                progress.position, progress.unfinished = after, {}
        return self._from_loader(step, ranks, validating, RecentSteps(list(rows)))

    def _from_loader(self, step: int, ranks: int, validating: bool, past: RecentSteps, ahead: int = 0) -> Replay:
        """Runs the next step and `ahead` more, or the validation before it, on batches that are fetched again."""
        logger.info("Running %s %d", "the validation after step" if validating else "step", step)
        progress = Progress() if validating else self._state.progress
        try:
            with closing(self._windows(progress, ranks, validating)) as windows:
                for count, (batches, after) in enumerate(windows):
                    if failure := self._try(batches, validating):
                        break
                    if after.epoch > progress.position.epoch or (count >= ahead and not validating):
                        break
        except SettingsError:
            raise
        except Exception as error:
            failure, batches = Failure(error, "load"), []
        return self._result(step, failure, batches, validating, past)

    def _windows(
        self, progress: Progress, ranks: int, validating: bool = False
    ) -> Generator[tuple[list[Batch], Position], None, None]:
        """The batches of each step on all the run's ranks, with the position after them."""
        position = progress.position
        accumulate = 1 if validating else settings.lookup(self._settings, "accumulate") * ranks
        while True:
            window = None
            with closing(self._source(validating).windows(position, accumulate)) as windows:
                for window in windows:
                    yield window.batches, window.after
            if window is None and not position.batch:
                raise SettingsError("replay: the loader gives no batches at the failed step's position")
            position = Position(position.epoch + 1)

    def _try(self, batches: Sequence[Batch], validating: bool = False) -> Failure | None:
        if not batches:
            return None
        self._buffers.save()
        progress = self._state.progress
        attempt = Attempt(self._step, lambda: None, validating, number=progress.step + 1, done=progress.unfinished)
        with evaluation_weights(self._step) if validating else nullcontext():
            failure = attempt(batches, update=True)
        if failure is not None and failure.activity != "update":
            self._buffers.restore()
        return failure

    def _result(
        self, step: int, failure: Failure | None, batches: Sequence[Batch], validating: bool, past: RecentSteps
    ) -> Replay:
        if failure is None:
            logger.warning("Not reproduced: step %d passes.", step)
            return Replay(False, step, self._notes)
        incident = bundle.Incident(step, failure, batches, validating, past)
        finding, origin = explain.investigate(self._step, incident, self._source(validating))
        # The failure is the same if the exception's type is. A dead worker can raise any of several types.
        same = not self._old_error or self._old_error.partition(":")[0] == failure.headline.partition(":")[0]
        same = same or finding.code == self._old_code == WORKER_DIED.name
        same = same or (self._lost_device and lost_device.is_range_error(failure))
        finding = replace(finding, step=step, evidence=finding.evidence | ({} if same else {"before": self._old_error}))
        console.show(terminal.render_finding(finding), logging.ERROR)
        logger.warning("Reproduced: step %d fails %s.", step, "again" if same else "again, though in another way")
        debugger.open_if_asked(self._step.config, origin)
        return Replay(True, step, [finding, *self._notes])

    def _source(self, validating: bool) -> Source:
        source = self._step.val if validating else self._step.program.train
        if source is None:
            raise SettingsError("replay: the failure was in validation, but there is no val_loader")
        return source
