"""The learning-rate schedule, judged over the whole run before it starts."""

from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR

from trainkit.engine import plateau_in
from trainkit.findings import Code, Finding, check
from trainkit.preflight import Lab, Note, Results

_PER_UPDATE = "The scheduler steps once per update, not per epoch"


SCHEDULER_DETACHED = Code(
    "scheduler-detached",
    severity="warning",
    stage="schedule",
    means="the scheduler belongs to another optimizer, so the trainer's learning rate never changes.",
    measured="the two optimizers do not share their `param_groups`.",
    fix="build the scheduler from the optimizer that the trainer gets.",
    limits="a wrapper may copy the rate from one to the other.",
)

SCHEDULE_FAILS = Code(
    "schedule-fails",
    severity="error",
    stage="schedule",
    means="the scheduler will raise before the run ends, or make the rate negative.",
    measured="the scheduler is stepped through the whole run, without training. The message has the step.",
    fix="make the schedule as long as the run, in updates, or clamp it at 0.",
    limits="a callback may stop the run before that step.",
    symptoms=("learning-rate-vanished",),
)

SCHEDULE_DECAYS_EARLY = Code(
    "schedule-decays-early",
    severity="warning",
    stage="schedule",
    means="the rate is practically zero for much of the run, as when periods are counted in epochs.",
    measured="it stays at or under a thousandth of its peak for over the last half of the run, or a hundredth for "
    "over the last two thirds. The run has 10 steps or more. It is `info` if the rate drops three times or more, and "
    "only between epochs.",
    fix="multiply the scheduler's periods by the steps in an epoch.",
    limits="`max_steps` may be only a cap on a run that a callback ends.",
    symptoms=("learning-rate-vanished",),
)

SCHEDULE_REBOUNDS = Code(
    "schedule-rebounds",
    severity="warning",
    stage="schedule",
    means="a cosine schedule ends early, and the rate then climbs again, over and over.",
    measured="a `CosineAnnealingLR` that is in force at the end runs for over 1.5 times its `T_max`.",
    fix="give `T_max` in updates, not in epochs.",
    limits="the cycles may be meant.",
    symptoms=("learning-rate-vanished",),
)

WARM_UP_TOO_LONG = Code(
    "warm-up-too-long",
    severity="warning",
    stage="schedule",
    means="the run ends before the warm-up does.",
    measured="the rate does not reach 90% of its peak within the run. It is a warning if a run of 100 steps or more "
    "stays under 10% of the peak, and otherwise `info`.",
    fix="shorten the warm-up to a few percent of the run.",
    limits="the run may be a short trial of a long one.",
)


@check("schedule", cost=0.1, needs_step=False)
def check_schedule(lab: Lab) -> Results:
    scheduler, rates = next(iter(lab.program.schedulers), None), lab.rates
    if scheduler is None or plateau_in(scheduler):
        yield Note(
            f"lr {rates.peak:.3g}, {'constant' if scheduler is None else 'until the validation loss levels off'}"
        )
        return
    where = ["scheduler", type(scheduler).__name__]
    done = max(0, getattr(scheduler, "last_epoch", 0))
    total = lab.total_steps and lab.total_steps - done
    curve = rates.curve[:total]
    if not curve:
        return
    whole = total is not None and len(curve) >= total
    yield Note(
        f"lr {curve[0]:.3g}, at most {max(curve):.3g}, and {curve[-1]:.3g} at step {done + len(curve)}",
        inconclusive=not whole and rates.error is None,
    )
    groups = lab.program.optimizer.param_groups
    if getattr(getattr(scheduler, "optimizer", None), "param_groups", groups) is not groups:
        yield SCHEDULER_DETACHED.finding(
            "The scheduler belongs to another optimizer, so the learning rate of this one never changes.",
            where,
            help="Build the scheduler from the optimizer that the trainer gets.",
        )
    elif total and rates.error is not None and len(rates.curve) <= total:
        yield SCHEDULE_FAILS.finding(
            f"The schedule is shorter than the run: at step {done + len(rates.curve)} of {lab.total_steps} the "
            f"scheduler will raise {type(rates.error).__name__}: {rates.error}",
            where,
            help=f"{_PER_UPDATE}, so give it {lab.total_steps} steps.",
        )
    elif min(curve) < 0:
        yield SCHEDULE_FAILS.finding(
            f"The learning rate turns negative at step {done + 1 + [r < 0 for r in curve].index(True)}, from where "
            "training makes the loss worse.",
            where,
            help=f"{_PER_UPDATE}. Make the schedule as long as the run, or clamp it at 0.",
        )
    elif total and rates.peak and not done:
        yield from _judge_shape(lab, curve, total, where)


def _judge_shape(lab: Lab, curve: list[float], total: int, where: list[str]) -> Iterator[Finding]:
    peak, per_epoch = max(curve), lab.steps_per_epoch
    hint = f"{_PER_UPDATE}, so multiply its periods by the {f'{per_epoch} ' if per_epoch else ''}steps in an epoch."
    # Ordinary step decays spend up to half of the run at a hundredth of the peak.
    for depth, share in ((1e-3, 1 / 2), (1e-2, 2 / 3)):
        last_useful = next((n for n in range(len(curve), 0, -1) if curve[n - 1] > 1.001 * depth * peak), 0)
        if peak and len(curve) - last_useful > share * len(curve) and len(curve) >= 10:
            early = ", within the first epoch," if per_epoch and last_useful < per_epoch else ""
            deliberate = _drops_between_epochs(curve, per_epoch)
            why = (
                "" if deliberate else f"{early} as if its periods were counted in epochs though it is stepped per batch"
            )
            yield SCHEDULE_DECAYS_EARLY.finding(
                f"The schedule takes the learning rate to practically zero by step {last_useful + 1} of {total}{why}.",
                where,
                severity="info" if deliberate else "warning",
                evidence={"peak": peak, f"at step {last_useful + 1}": curve[last_useful], "last": curve[-1]},
                help="Decay more slowly, or end the run sooner." if deliberate else hint,
            )
            return
    for start, cosine in _cosines(lab.program.schedulers[0]):
        if total - start > 1.5 * cosine.T_max:
            yield SCHEDULE_REBOUNDS.finding(
                f"The cosine schedule ends after T_max={cosine.T_max} steps of {total}, and from there the "
                "learning rate climbs again, over and over.",
                where,
                help=hint,
            )
    if lab.rates.warm_up >= total:
        severe = total >= 100 and peak < 0.1 * lab.rates.peak  # a short trial of a long run is no fault
        yield WARM_UP_TOO_LONG.finding(
            f"The warm-up is longer than the run of {total} steps, so the learning rate gets only to {peak:.3g} "
            f"of {lab.rates.peak:.3g}.",
            where,
            severity="warning" if severe else "info",
            help="Shorten the warm-up to a few percent of the run.",
        )


def _drops_between_epochs(curve: list[float], per_epoch: int | None) -> bool:
    """If so, the user did convert epochs to steps. One or two drops could fall between epochs by chance."""
    drops = [step for step in range(1, len(curve)) if curve[step] < curve[step - 1]]
    return per_epoch is not None and per_epoch > 1 and len(drops) > 2 and not any(step % per_epoch for step in drops)


def _cosines(scheduler: Any, start: int = 0) -> Iterator[tuple[int, CosineAnnealingLR]]:
    """The cosine schedules that are in force at the end of the run, with the step at which each starts."""
    if isinstance(scheduler, CosineAnnealingLR):
        yield start, scheduler
    inner, milestones = getattr(scheduler, "_schedulers", []), getattr(scheduler, "_milestones", None)
    for part in inner[-1:] if milestones else inner:
        yield from _cosines(part, start + (milestones[-1] if milestones else 0))
