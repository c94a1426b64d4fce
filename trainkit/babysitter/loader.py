"""A loader that keeps the step waiting."""

import time
from dataclasses import dataclass, field

from trainkit.callbacks import Run
from trainkit.findings import Code, Finding

_SPANS = 4  # intervals between looks that must all be slow
# Each is (share of the time, seconds a step). Both must be reached: a tiny model always waits, but not for long.
_NOTICEABLE, _SEVERE = (0.5, 0.005), (0.9, 0.1)


LOADER_STARVES_STEP = Code(
    "loader-starves-step",
    severity="warning",
    stage="babysitter",
    means="the data loader is the bottleneck.",
    measured="The Babysitter looks every 10 to 100 steps. In each of four intervals between looks, waiting for "
    "batches takes half of the time and 5 ms a step. That is `info`. From 90% and 100 ms it is a warning.",
    fix="raise the loader's `num_workers`, or decode and resize the data once, ahead of training.",
    limits="the disk or the cores may be busy with other work for a while.",
    about_learning=False,
)


@dataclass
class Starvation:
    marks: list[tuple[int, float, float]] = field(default_factory=list)  # step, clock, seconds of loading

    def on_look(self, run: Run) -> Finding | None:
        self.marks = [*self.marks[-_SPANS:], (run.step, time.perf_counter(), run.load_seconds)]
        if len(self.marks) <= _SPANS:
            return None
        # For each interval: its steps, its seconds, and its seconds of loading.
        spans = [[b - a for a, b in zip(*self.marks[i : i + 2], strict=True)] for i in range(_SPANS)]
        # The best of the spans counts, so that a hiccup of the disk or a busy moment does not.
        share = min(loading / seconds for _, seconds, loading in spans)
        wait = min(loading / steps for steps, _, loading in spans)
        if share < _NOTICEABLE[0] or wait < _NOTICEABLE[1]:
            return None
        severe, began = share >= _SEVERE[0] and wait >= _SEVERE[1], self.marks[0][0]
        return LOADER_STARVES_STEP.finding(
            f"The data loader is the bottleneck: since step {began}, each step has waited "
            f"{wait * 1000:.0f} ms or more for its batch, which is {share:.0%} of the time.",
            ["train_loader"],
            severity="warning" if severe else "info",
            step=began,
            evidence={"share_of_time": share, "threshold": (_SEVERE if severe else _NOTICEABLE)[0]},
            help="Raise the DataLoader's num_workers, or decode and resize the data once, ahead of training.",
        )
