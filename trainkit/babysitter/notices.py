"""Gives each alert once, with the way back to before the trouble, and one warning for one cause."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field, replace

from trainkit.babysitter.alert import STAGE
from trainkit.babysitter.curve import Curve
from trainkit.callbacks import Run
from trainkit.findings import Finding
from trainkit.history import read_lines
from trainkit.run_folder import FINDINGS
from trainkit.state.checkpoints import Checkpoints

# Whatever keeps a model from learning sets off several of these. Only the first is a warning.
_ABOUT_LEARNING = {
    "gradient-exploded", "gradient-vanished", "layer-stopped", "learning-rate-vanished", "loss-diverged",
    "loss-spike", "units-died", "updates-too-large", "updates-too-small", "weights-decayed",
}  # fmt: skip
_MILDER = {"layer-idle", "loss-jumped", "loss-plateau", "units-dying"}
_FROM_THE_START = 30  # steps
_SAME_TROUBLE = 50


@dataclass
class Notices:
    given: list[str] = field(default_factory=list)
    cause: str = ""  # the code of the latest warning that may explain later trouble
    explains_until: int = 0  # the last step at which such trouble may begin

    def recall(self, run: Run) -> None:
        """Reads what preflight found, and what was said after the checkpoint that the run starts from."""
        for record in read_lines(run.run_dir / FINDINGS) if run.run_dir else ():
            finding = Finding.from_dict(record)
            if finding.stage == STAGE:
                if finding.evidence.get("noticed_at") == run.step and finding.code not in self.given:
                    self.given.append(finding.code)
            elif finding.severity != "info" and finding.step is None and not (self.cause or run.step):
                self.cause, self.explains_until = finding.code, _FROM_THE_START

    def follow(self, run: Run, curve: Curve) -> None:
        """A trouble lasts until the loss recovers."""
        if self.cause and run.step <= self.explains_until + 100 and (curve.set_back or curve.stuck):
            self.explains_until = max(self.explains_until, run.step)

    def give(self, run: Run, finding: Finding | None) -> None:
        if finding is None or finding.code in self.given:
            return
        began = finding.step or run.step
        explained = self.cause and began <= self.explains_until
        if explained and finding.code in _MILDER:
            return
        self.given.append(finding.code)
        if explained and finding.code in _ABOUT_LEARNING:
            message = f"{finding.message} This probably goes with the earlier finding {self.cause}."
            finding = replace(finding, severity="info", message=message)
        elif finding.code in _ABOUT_LEARNING and finding.severity != "info":
            self.cause, self.explains_until = finding.code, began + _SAME_TROUBLE
        evidence = {**finding.evidence, "noticed_at": run.step}
        saved = Checkpoints(run.run_dir).all() if run.run_dir else []
        if earlier := [checkpoint for checkpoint in saved if checkpoint.step < began]:
            if finding.severity != "info":
                Checkpoints(earlier[-1].path.parents[1]).hold(earlier[-1])
            step, run_dir = earlier[-1].step, run.config.run_dir or str(run.run_dir)
            evidence["checkpoint"] = f"{run_dir}/checkpoints/{earlier[-1].path.name}"
            way_back = (
                f"python -m trainkit.run {shlex.quote(f'resume={run_dir}')} resume_step={step}"
                if run.config.recipe
                else f'config={{"resume": {run_dir!r}, "resume_step": {step}}}'
            )
            advice = f"The last checkpoint before it is that of step {step}. To go back to it: {way_back}"
            finding = replace(finding, help=f"{finding.help}\n{advice}")
        elif run._step is not None and began > 1:
            finding = replace(
                finding, help=f"{finding.help}\nThere is no checkpoint from before step {began}."
            )
        run.report(replace(finding, evidence=evidence))
