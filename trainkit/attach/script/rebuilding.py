"""Makes a Program of a replay, and runs preflight on it."""

import copy
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainkit.attach.script import Refusal, parts, plan, rates
from trainkit.attach.script.frames import name_of
from trainkit.attach.script.proof import distinct
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.replay import BatchSkipped, Replay
from trainkit.attach.script.rounds import Round
from trainkit.attach.script.switches import restore_switches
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
# Recorded batches may be of several epochs, or be drawn with replacement.
_ABOUT_ALL_THE_DATA = ("duplicate-samples", "augmentation-repeats", "workers-repeat-stream")


class Rebuilt:
    """`rounds` are all that were recorded. `unreached` says, by check, why it cannot be made on this script."""

    def __init__(self, replay: Replay, rounds: Sequence[Round], recording: Recording, config: Config) -> None:
        self._replay, self.unreached = replay, dict[str, str]()
        cut, base = replay.cut, replay.cut.trials[0].round
        recording.first.restore()
        turns = parts.find_turns(base, recording)
        model = parts.find_model(base, turns, recording)
        restore_switches(model)
        optimizers = list(dict.fromkeys(optimizer for turn in turns for optimizer in turn.optimizers))
        schedules, accumulate = rates.find_schedules(optimizers, recording), plan.accumulation(rounds)
        self._planned = plan.planned_steps(cut, accumulate)
        config = replace(
            copy.deepcopy(config),
            accumulate=accumulate,
            weighting="batch",  # the script's loss is as it has weighted it
            clip_norm=recording.updates.clip_norm,
            precision="fp16" if recording.updates.has_scaler else "no",  # for the scale; the autocast is the script's
            schedule_every=schedules.every,
            max_steps=self._planned[1] or sys.maxsize,  # with no limit at all, the run would count as one epoch
        )
        ranks = Ranks(parts.device_of(model))
        loader = parts.plain(cut.loader) if cut.loader is not None else _recorded_batches(replay)
        train = open_source(loader, ranks, config.seed or 0, "train")
        program = Program(model, self._phases(turns, accumulate, ranks), train, schedulers=schedules.schedulers)
        self.step = Step(program, config, Strategy(ranks))
        self._add_validation(recording)
        self._leave_out_unknowns(recording, schedules)

    def preflight(self, only: Collection[str] = STAGES) -> Report:
        report = run_preflight(self.step, self._planned, only)
        if (error := self._replay.unfaithful) is not None:
            raise Refusal(f"the lines that make the batch, run again and again, raise {first_line(error)}")
        skips = [finding for finding in report.findings if BatchSkipped.__name__ in repr(finding)]
        findings = [finding for finding in report.findings if finding not in skips]
        return Report([_without_skips(stage, skips, findings) for stage in report.stages], findings)

    def _phases(self, turns: Sequence[parts.Turn], accumulate: int, ranks: Ranks) -> list[Phase]:
        """Each is named for its optimizer."""
        phases, spots = list[Phase](), self._replay.cut.trials[0].round.passes[0].spots
        for number, turn in enumerate(turns, 1):
            objective = Objective(None, self._replay.step_fn(turn.first, turn.last, accumulate), "no", ranks.device)
            name = name_of(turn.optimizers[0], spots) or f"phase {number}"
            name = f"{name} {number}" if any(phase.prefix == f"{name}/" for phase in phases) else name
            phases.append(Phase(objective, turn.optimizers, f"{name}/" if len(turns) > 1 else ""))
        return phases

    def _leave_out_unknowns(self, recording: Recording, schedules: rates.Schedules) -> None:
        cut, program, ignored = self._replay.cut, self.step.program, self.step.config.checks.ignore
        ignored += _ABOUT_OUR_RUN
        if any(reading.count == length(reading.loader) for reading in recording.progress.trained_on[:-1]):
            ignored.append("short-last-batch")  # the script has got past it
        has_stand_in = any(isinstance(optimizer, parts.StandIn) for optimizer in program.optimizers)
        if has_stand_in or not schedules.is_known:
            ignored += _ABOUT_THE_RATE
            by_hand, warming = "no optimizer makes the update, so SGD stands in", "only the start of a warm-up was seen"
            self.unreached["the learning rate"] = by_hand if has_stand_in else warming
        if program.schedulers and self._planned[1] is None:
            self.unreached["the schedule's fit to the run"] = "the length of the run could not be read from its loops"
        if cut.loader is None and (count := len(program.train.loader)) > 1:
            ignored += _ABOUT_ALL_THE_DATA
            if 2 * count > len(cut.trials):  # or else they have come round again
                reason = f"the batches are not a DataLoader's own, so the scan sees only the script's first {count}"
                self.unreached["the rest of the data"] = reason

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
