"""Makes a Program of a replay, and runs preflight on it."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from trainkit.attach.script import Refusal, parts, plan
from trainkit.attach.script.frames import name_of
from trainkit.attach.script.proof import distinct
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.replay import BatchSkipped, Replay
from trainkit.attach.script.rounds import Round
from trainkit.config import Config
from trainkit.data import Source, length, tensors
from trainkit.data.batches import clone
from trainkit.engine import Objective, Phase, Program, Step, evaluating, open_source, open_validation
from trainkit.findings import STAGES, Finding, Report, Stage, first_line
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy
from trainkit.preflight import Sampler
from trainkit.preflight.stages import run_preflight

_ABOUT_THE_RATE = (
    "learning-rate-too-high",
    "learning-rate-too-low",
    "weight-decay-too-high",
    "zero-learning-rate",
    "weights-unchanged",
    "updates-rounded-away",
    "update-swallowed",
)
_ABOUT_OUR_RUN = ("preflight-left-trace", "inexact-resume")  # none follows
# A few recorded batches may overlap, and need not show every class.
_ABOUT_ALL_THE_DATA = ("duplicate-samples", "augmentation-repeats", "workers-repeat-stream")


class Rebuilt:
    """`rounds` are all that were recorded. `unreached` says, by check, why it cannot be made on this script."""

    def __init__(self, replay: Replay, rounds: Sequence[Round], recording: Recording, config: Config) -> None:
        self._replay, self.unreached = replay, dict[str, str]()
        cut, base, config = replay.cut, replay.cut.trials[0].round, copy.deepcopy(config)
        recording.first.restore()
        turns = parts.find_turns(base, recording)
        optimizers = list(dict.fromkeys(optimizer for turn in turns for optimizer in turn.optimizers))
        model = parts.find_model(base, turns, recording)
        ranks, schedules = Ranks(parts.device_of(model)), plan.find_schedules(optimizers, recording)
        config.accumulate = plan.accumulation(rounds)
        config.clip_norm, config.schedule_every, config.weighting = (
            recording.updates.clip_norm,
            schedules.every,
            "batch",
        )
        config.precision = (
            "fp16" if recording.updates.has_scaler else "no"
        )  # for the scale; the script's autocast is its own
        config.checks.ignore = [*config.checks.ignore, *_ABOUT_OUR_RUN]
        phases = []
        for number, turn in enumerate(turns, 1):
            objective = Objective(None, replay.step_fn(turn.first, turn.last, config.accumulate), "no", ranks.device)
            name = name_of(turn.optimizers[0], base.passes[0].spots) or f"phase {number}"
            name = f"{name} {number}" if any(phase.prefix == f"{name}/" for phase in phases) else name
            phases.append(Phase(objective, turn.optimizers, f"{name}/" if len(turns) > 1 else ""))
        loader = parts.plain(cut.loader) if cut.loader is not None else _recorded_batches(replay)
        train = open_source(loader, ranks, config.seed or 0, "train")
        program = Program(model, phases, train, schedulers=schedules.schedulers)
        self.step = Step(program, config, Strategy(ranks))
        self.remarks = [f"{config.accumulate} batches make an update"] if config.accumulate > 1 else []
        self._plan(recording)
        self._add_validation(recording)
        if any(isinstance(optimizer, parts.StandIn) for optimizer in optimizers):
            self._leave_out(_ABOUT_THE_RATE, "the learning rate", "no optimizer makes the update, so SGD stands in")
        elif not schedules.is_known:
            self._leave_out(_ABOUT_THE_RATE, "the learning rate", "only the start of its warm-up was seen")
        if cut.loader is None and len(loader) > 1:
            reason = f"no DataLoader feeds the step, so the scan sees only the script's first {len(loader)} batches"
            self._leave_out(_ABOUT_ALL_THE_DATA, "the rest of the data", reason)
            if 2 * len(loader) <= len(cut.trials):  # they have come round again
                del self.unreached["the rest of the data"]
        if any(reading.count == length(reading.loader) for reading in recording.progress.trained_on[:-1]):
            config.checks.ignore.append("short-last-batch")  # the script has got past it
        for wrapper in recording.first.modules:
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                wrapper.require_backward_grad_sync = False  # it would wait for a backward after each forward

    def preflight(self, only: Collection[str] = STAGES) -> Report:
        report = run_preflight(self.step, self._planned, only)
        if (error := self._replay.unfaithful) is not None:
            raise Refusal(
                f"the lines that make the batch cannot be run again and again: they raise {first_line(error)}"
            )
        skips = [finding for finding in report.findings if BatchSkipped.__name__ in repr(finding)]
        findings = [finding for finding in report.findings if finding not in skips]
        return Report([_without_skips(stage, skips, findings) for stage in report.stages], findings)

    def _plan(self, recording: Recording) -> None:
        cut, config = self._replay.cut, self.step.config
        loops = plan.loops_around(cut.trials[0].round.passes[0].spots)
        batches = length(cut.loader) if cut.loader is not None else None
        rounds = plan.planned_rounds(loops, batches, config.accumulate)
        if rounds[0] and rounds[1]:
            per_epoch = -(-rounds[0] // config.accumulate)
            self._planned: tuple[int | None, int | None] = per_epoch, -(-rounds[1] * per_epoch // rounds[0])
        else:
            self._planned = None, rounds[1] and -(-rounds[1] // config.accumulate)
        if cut.trials[0].round.passes[0].in_closure:
            self._planned = None, None
        # With no limit at all, the run would count as one epoch.
        config.epochs, config.max_steps = None, self._planned[1] or 2**62
        if self.step.program.schedulers and self._planned[1] is None:
            self.unreached["the schedule's fit to the run"] = "the length of the run could not be read from its loops"

    def _add_validation(self, recording: Recording) -> None:
        """The script validates with code of its own. Its data is checked only if the training step can take it too."""
        train, loader = self.step.program.train, parts.find_validation(recording, self._replay.cut.loader)
        if loader is None or self._replay.cut.loader is None:
            self.unreached["the validation data"] = "no DataLoader of it was read, or none feeds the training"
            return
        vals = open_validation(parts.plain(loader), train)
        if self._takes(vals[""]):
            self.step = Step(replace(self.step.program, vals=vals), self.step.config, self.step.strategy)
        else:
            self.unreached["the validation data"] = "the training step cannot take its batches"
        self._replay.start_from(self._replay.cut.trials[0])

    def _takes(self, source: Source) -> bool:
        first, last = Sampler(source).spread(1)
        for batch in filter(None, (*first, last)):
            if batch.error is None and _layout(batch.data) != _layout(self._replay.cut.trials[0].batch):
                return False
            try:
                with evaluating(self.step.program.model), suppress(IndexError):  # a label out of range is a finding
                    for phase in self.step.program.phases if batch.error is None else ():
                        self.step.forward(batch.copy(), phase=phase)
            except Exception:
                return False
        return bool(first)

    def _leave_out(self, codes: Collection[str], subject: str, reason: str) -> None:
        self.step.config.checks.ignore += codes
        self.unreached[subject] = reason


def _recorded_batches(replay: Replay) -> list[Any]:
    """The script took them all. If the step cannot take one shape, it holds a size from the first, and is to blame."""
    trials, takes = distinct(replay.cut.trials), dict[Any, bool]()
    for trial in trials:
        if (shapes := _shapes(trial.batch)) not in takes:
            takes[shapes] = False
            with suppress(Exception):
                if trial is not trials[0]:
                    replay.losses(clone(trial.batch), len(trial.round.passes), replay.cut.body.function)
                takes[shapes] = True
    replay.start_from(trials[0])
    return [trial.batch for trial in trials if takes[_shapes(trial.batch)]]


def _shapes(batch: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors(batch).values())


def _layout(batch: Any) -> dict[str, Any]:
    return {name: (tensor.dtype, tensor.ndim) for name, tensor in tensors(batch).items()}


def _without_skips(stage: Stage, skips: list[Finding], findings: list[Finding]) -> Stage:
    """A batch that the loop passes over on purpose is no failure."""
    if not any(finding.stage == stage.name for finding in skips):
        return stage
    severities = {finding.severity for finding in findings if finding.stage == stage.name}
    if "error" in severities:
        return stage
    status: Any = "warning" if "warning" in severities else "inconclusive" if stage.name == "verify_step" else "passed"
    return replace(stage, status=status, summary=f"{stage.summary}; the loop skips some batches")
