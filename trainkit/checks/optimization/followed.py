"""Settings by which the best weights, a plateau schedule or the average would not do their job."""

from trainkit.engine import following, plateau_in
from trainkit.findings import Code, check
from trainkit.preflight import Lab, Results, whole_program

_STALE_SHARE = 0.5  # of the first weights in the final average
_LONG_RUN = 100  # steps; a shorter one may be a trial

WRONG_DIRECTION = Code(
    "wrong-direction",
    severity="warning",
    stage="schedule",
    means="the best weights or a plateau schedule take a worse value of their metric for a better one.",
    measured="the mode is the opposite of what a TorchMetrics object says of itself, or of what the metric's name "
    "suggests: lower for a loss or an error, and higher for an accuracy and its like.",
    fix="change `best.mode`, or the scheduler's `mode`.",
    limits="the name may mislead, as it does for the accuracy of an adversary.",
    about_learning=False,
)

AVERAGE_TOO_SLOW = Code(
    "average-too-slow",
    severity="warning",
    stage="schedule",
    means="the run is too short for `ema`, so the average ends close to the first weights.",
    measured="the decay to the power of the run's steps is over a half. It is a warning if the run has 100 steps or "
    "more and `best.metric` follows the average, and otherwise `info`.",
    fix="lower `ema`, so that 1 / (1 - ema) is at most a fifth of the run's steps.",
    limits="staying close to pretrained weights may be meant, or the run may be a short trial of a long one.",
    about_learning=False,
)


@check("schedule", cost=0.01, needs_step=False)
@whole_program
def check_directions(lab: Lab) -> Results:
    config, program = lab.config, lab.program
    modes = [(following.BEST, config.best.metric, config.best.mode, "best.mode")]
    for scheduler in program.schedulers:
        if plateau := plateau_in(scheduler):
            metric = following.plateau_metric(scheduler, config, program)
            if (metric, plateau.mode) != (config.best.metric, config.best.mode):  # or else it only follows suit
                modes.append((type(scheduler).__name__, metric, plateau.mode, "its mode"))
    for follower, name, mode, setting in modes:
        if name and mode and (usual := following.direction(name, program)) not in (None, mode):
            yield WRONG_DIRECTION.finding(
                f"{follower} takes a {'lower' if mode == 'min' else 'higher'} {name} for a better one.",
                [follower],
                help=f"Set {setting} to {usual}.",
            )


@check("schedule", cost=0.01, needs_step=False)
@whole_program
def check_average(lab: Lab) -> Results:
    decay, steps = lab.config.ema, lab.total_steps
    if decay and steps and (share := decay ** (steps - 1)) > _STALE_SHARE:
        is_followed = (lab.config.best.metric or "").startswith(following.AVERAGED)
        yield AVERAGE_TOO_SLOW.finding(
            f"With ema={decay}, the weights after the first step are still {share:.0%} of the average at step {steps}.",
            ["ema"],
            severity="warning" if is_followed and steps >= _LONG_RUN else "info",
            help=f"For a run of this length, use ema={max(1 - 5 / steps, 0.5):.4g} or less.",
        )
