"""What is made of a recording, once the script has been stopped."""

import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from trainkit.attach.frameworks import find_trainer
from trainkit.attach.observer import Observer
from trainkit.attach.script import Refusal, crash, loop_rules
from trainkit.attach.script.files import WriteStopped
from trainkit.attach.script.frames import users_place
from trainkit.attach.script.proof import prove
from trainkit.attach.script.rebuilding import Rebuilt
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Round, fullest, rounds_of
from trainkit.attach.script.trainers import FrameworkRun
from trainkit.config import Config
from trainkit.engine import Step
from trainkit.findings import STAGES, Code, Finding, Report, Stage, StageStatus, apply_policy, counted, first_line
from trainkit.preflight.results import in_stage, with_status

SCRIPT, LOOP = "script", "loop"  # the two stages before preflight's own
_REST = "the rest of the loop"

SCRIPT_NOT_CHECKED = Code(
    "script-not-checked",
    severity="info",
    stage="script",
    means="`python -m trainkit.check` could not take hold of the script, so preflight has not run. It exits with 2.",
    measured="the script made too few backward passes, or the step that was rebuilt from its lines does not give its "
    "losses, or its batches do not vary. The message says which.",
    fix="as the message says, or give the model, the loader and the loss to `DebugTrainer`.",
    limits="it says nothing about whether the script is right.",
)


class Ending(NamedTuple):
    """Why the script is no longer running."""

    error: Exception | None = None
    refusal: str | None = None
    exit: Any = None  # what it gave to sys.exit
    is_complete: bool = False  # whether its loop came to an end by itself


class Examination:
    """`on_step` is called with the Step that preflight has run, while that can still be used."""

    def __init__(
        self, recording: Recording, framework: FrameworkRun | None, config: Config, on_step: Callable[[Step], None]
    ) -> None:
        self.refusal: str | None = None
        self.unreached: dict[str, str] = {}  # by check, why it was not made
        self._recording, self._framework, self._config, self._on_step = recording, framework, config, on_step
        self._rounds, self._summary, self._details = rounds_of(recording.passes), "", dict[str, Any]()

    def run(self, ending: Ending, observer: Observer, seen: list[Finding], diverted: Collection[str]) -> Report:
        """`seen` is what the observer has found in the loop."""
        started, is_over = time.monotonic(), ending.is_complete and ending.error is None
        self.unreached = loop_rules.unreached(observer, self._recording, is_over)
        error = self._own_error(ending, diverted)
        crashes = self._explain(error) if error is not None else []
        seconds, report = self._recording.seconds + time.monotonic() - started, None
        try:
            report = self._preflight(ending) if error is None or len(self._rounds) > 1 else None
        except Refusal as refusal:
            self.refusal = str(refusal)
        if report is None:
            reason = "the script crashes" if crashes else "the step could not be rebuilt"
            report = Report([Stage(name, "skipped", reason) for name in STAGES], [])
        mistakes = list(loop_rules.mistakes(seen, self._recording, is_over))
        if any(finding.code == "stale-optimizer" for finding in report.findings):  # which is why it has no gradient
            mistakes = [mistake for mistake in mistakes if mistake.code != "step-without-gradient"]
        crashes, found = crash.merged(crashes, report.findings)
        own = apply_policy([*in_stage(SCRIPT, crashes), *in_stage(LOOP, mistakes)], self._config.checks)
        findings = [*own, *(f for f in found if not any(f.code == mistake.code for mistake in mistakes))]
        if error is not None and not any(finding.severity == "error" for finding in findings):
            self.refusal = f"it raises {first_line(error)}"  # and the user has silenced that
        elif error is not None:
            self.refusal, self._summary = None, f"it raises {type(error).__name__}"
        findings += self._refusal()
        stages = [self._script_stage(seconds, error), self._loop_stage()]
        findings.sort(key=lambda finding: ("error", "warning", "info").index(finding.severity))
        return Report([*(with_status(stage, own) for stage in stages), *report.stages], findings)

    def _own_error(self, ending: Ending, diverted: Collection[str]) -> Exception | None:
        error, raised = ending.error, self._recording.raised
        if error is None and not self._recording.passes and raised is not None and raised.in_step:
            return raised.error  # the script has caught it, and so never got to train
        if error is None or isinstance(error, WriteStopped):
            return None
        if crash.is_scripts_own(error, self._recording, diverted):
            return error
        self.unreached[_REST] = f"the script raised {first_line(error)}, which the check may have caused"
        return None

    def _explain(self, error: Exception) -> list[Finding]:
        trainer = find_trainer(frame for frame, _ in crash.frames_of(error))
        framework = FrameworkRun(trainer, self._recording) if trainer is not None else None
        return crash.explain_crash(error, self._recording, framework, self._config)

    def _preflight(self, ending: Ending) -> Report:
        self._require_rounds(ending)
        if self._framework is not None:
            with self._framework.adapted(self._config) as adapted:
                shown = self._framework.prove(adapted, self._rounds)
                self._summary = f"the step of {type(self._framework.trainer).__name__} {_proved(shown)}"
                report = adapted.preflight(self._framework.span)
                self._on_step(adapted.step)
        else:
            report = self._preflight_of_loop(fullest(self._rounds))
        if report.ok and not all(_ran_whole_step(stage) for stage in report.stages if stage.name == "verify_step"):
            self.refusal = "preflight could not run a whole step, as the line of verify_step says"
        return report

    def _preflight_of_loop(self, rounds: list[Round]) -> Report:
        proof = prove(rounds, self._recording)
        rebuilt, cut = Rebuilt(proof.replay, self._rounds, self._recording, self._config), proof.replay.cut
        lines = f"{cut.trials[0].spot.place.location} to {cut.body.statements[-1].end_lineno}"
        self._summary = f"the step at {lines} {_proved(proof.batches)}"
        if (accumulate := rebuilt.step.config.accumulate) > 1:
            self._summary += f"; {accumulate} batches make an update"
        if proof.carries_state:
            self.unreached["later steps"] = "the loop carries a state or a counter, which is held as it was at first"
        if not all(each.shares_weights_with(rounds[0]) for each in self._rounds):
            self.unreached["the other models"] = "the loop trains several in turn, and only the first is checked"
        elif loop_rules.has_waiting_model(self._recording):
            self.unreached["the other models"] = "an optimizer of other weights had not been stepped yet"
        self._details["source"] = "recording" if cut.loader is None else "DataLoader"
        self.unreached |= rebuilt.unreached
        report = rebuilt.preflight()
        self._on_step(rebuilt.step)
        return report

    def _require_rounds(self, ending: Ending) -> None:
        if ending.refusal is not None or isinstance(ending.error, WriteStopped):
            raise Refusal(ending.refusal or f"{ending.error}, and cannot divert that write")
        if not self._rounds:
            if ending.error is not None:
                raise Refusal(f"it raised {first_line(ending.error)}, perhaps because that file was diverted")
            how = f"exited with {ending.exit!r}" if ending.exit else "ended" if ending.is_complete else "ran on"
            raise Refusal(f"it {how} without a call of backward()")
        if any(each.in_trainkit for each in self._recording.passes):
            raise Refusal("it trains with trainkit already, where DebugTrainer with debug=only does the same")
        if len(self._rounds) < 2 and self._framework is None:
            raise Refusal("it called backward() in no loop, or left its loop after one step")

    def _refusal(self) -> list[Finding]:
        if self.refusal is None:
            return []
        spots = self._recording.passes[0].spots if self._recording.passes else []
        hint = "Preflight can also be given the model, the loader and the loss: see DebugTrainer."
        where = users_place(spots).where()
        return [SCRIPT_NOT_CHECKED.finding(f"The script was not checked: {self.refusal}.", where, help=hint)]

    def _script_stage(self, seconds: float, error: Exception | None) -> Stage:
        if self.refusal is not None:
            return Stage(SCRIPT, "inconclusive", self.refusal, seconds)
        return Stage(SCRIPT, "passed" if error is None else "failed", self._summary, seconds, self._details)

    def _loop_stage(self) -> Stage:
        progress, passes = self._recording.progress, len(self._recording.passes)
        if not passes:
            return Stage(LOOP, "skipped", "it never got to a backward pass")
        summary = f"{passes} backward pass{'es' * (passes > 1)} and {counted(progress.updates, 'update')}"
        summary += f"; {counted(len(self.unreached), 'check')} not reached" if self.unreached else ""
        status: StageStatus = "inconclusive" if _REST in self.unreached else "passed"
        return Stage(LOOP, status, summary, details={"not reached": self.unreached})


def _ran_whole_step(stage: Stage) -> bool:
    """The stage is inconclusive too if only one of its lesser checks is, which its line then says."""
    parts = [part["status"] for part in stage.details.get("phases", {}).values()] or [stage.status]
    return stage.status not in ("skipped", "inconclusive") or {"skipped", "inconclusive"}.isdisjoint(parts)


def _proved(batches: int) -> str:
    return f"gives the script's own losses, on {f'{batches} different batches' if batches > 1 else 'its one batch'}"
