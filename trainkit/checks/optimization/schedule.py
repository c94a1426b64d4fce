"""The learning-rate schedule, judged over the whole run before it starts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR

from trainkit.engine import following, plateau_in
from trainkit.engine.schedules import is_timms
from trainkit.findings import Code, Finding, check, counted, listed
from trainkit.preflight import Course, Lab, Note, Results, whole_program

SCHEDULER_DETACHED = Code(
    "scheduler-detached",
    severity="warning",
    stage="schedule",
    means="the scheduler belongs to another optimizer, so the trainer's learning rate never changes.",
    measured="its optimizer shares its `param_groups` with none of the trainer's.",
    fix="build the scheduler from the optimizer that the trainer gets.",
    limits="a wrapper may copy the rate from one to the other.",
)

SCHEDULE_FAILS = Code(
    "schedule-fails",
    severity="error",
    stage="schedule",
    means="the scheduler will raise before the run ends, or make the rate negative.",
    measured="the scheduler is stepped through the whole run, without training. The message has the step.",
    fix="make the schedule as long as the run, in the unit that it steps by, or clamp it at 0.",
    limits="a callback may stop the run before that step.",
    symptoms=("learning-rate-vanished",),
)

SCHEDULE_DECAYS_EARLY = Code(
    "schedule-decays-early",
    severity="warning",
    stage="schedule",
    means="the rate is practically zero for much of the run, as when periods are counted in epochs.",
    measured="it stays at or under a thousandth of its peak for over the last half of the run, or a hundredth for "
    "over the last two thirds. The scheduler steps 10 times or more. It is `info` if it steps by epochs, or if the "
    "rate drops three times or more, and only between epochs.",
    fix="set `schedule_every=epoch`, or multiply the scheduler's periods by the steps in an epoch.",
    limits="`max_steps` may be only a cap on a run that a callback ends.",
    symptoms=("learning-rate-vanished",),
)

SCHEDULE_REBOUNDS = Code(
    "schedule-rebounds",
    severity="warning",
    stage="schedule",
    means="a cosine schedule ends early, and the rate then climbs again, over and over.",
    measured="a `CosineAnnealingLR` that is in force at the end runs for over 1.5 times its `T_max`.",
    fix="give `T_max` in updates, or in epochs with `schedule_every=epoch`.",
    limits="the cycles may be meant.",
    symptoms=("learning-rate-vanished",),
)

SCHEDULE_TOO_SLOW = Code(
    "schedule-too-slow",
    severity="warning",
    stage="schedule",
    means="a scheduler that steps once per epoch has its periods in updates, so the run sees only its beginning.",
    measured="the rate does not fall to half of its peak within the run, but would if it stepped after every update, "
    "and would then reach its lowest within 5% of the run's end.",
    fix="give the periods in epochs, or set `schedule_every=step`.",
    limits="the run may be a short trial of a long one.",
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
@whole_program
def check_schedule(lab: Lab) -> Results:
    for optimizer, course in zip(lab.program.optimizers, lab.rates.courses, strict=True):
        phases = [phase.phase_name for phase in lab.phases if optimizer in phase.program.optimizers]
        name = listed(phases) if len(lab.phases) > 1 else type(optimizer).__name__
        label = f"{name}: " if len(lab.rates.courses) > 1 else ""
        for result in _check_course(lab, course):
            if isinstance(result, Note):
                yield replace(result, summary=label + result.summary)
            elif len(lab.phases) > 1:
                yield replace(result, evidence=result.evidence | {"phase": name})
            else:
                yield replace(result, message=label + result.message)
    for scheduler in lab.program.schedulers:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if groups is not None and not any(groups is optimizer.param_groups for optimizer in lab.program.optimizers):
            yield SCHEDULER_DETACHED.finding(
                "The scheduler belongs to another optimizer, so it never changes the trainer's learning rate.",
                ["scheduler", type(scheduler).__name__],
                help="Build the scheduler from the optimizer that the trainer gets.",
            )


def _check_course(lab: Lab, course: Course) -> Results:
    played = [scheduler for scheduler in course.schedulers if not plateau_in(scheduler)]
    if not played:
        metrics = [following.plateau_metric(scheduler, lab.config, lab.program) for scheduler in course.schedulers]
        yield Note(f"lr {course.peak:.3g}, {f'until {listed(metrics)} levels off' if metrics else 'constant'}")
        return
    where = ["scheduler", *(type(scheduler).__name__ for scheduler in played)]
    done, total, unit, curve = course.done, course.total, _unit(course), course.curve[: course.total]
    if not curve:
        return
    whole = total is not None and len(curve) >= total
    yield Note(
        f"lr {curve[0]:.3g}, at most {max(curve):.3g}, and {curve[-1]:.3g} at {unit} {done + len(curve)}",
        inconclusive=not whole and course.error is None,
    )
    # No scheduler steps after an epoch that the run leaves unfinished.
    unfinished = course.by_epoch and bool((lab.total_steps or 0) % (lab.steps_per_epoch or 1))
    if total and course.error is not None and len(course.curve) <= total - unfinished:
        yield SCHEDULE_FAILS.finding(
            f"The schedule is shorter than the run: at {unit} {done + len(course.curve)} of {done + total} the "
            f"scheduler will raise {type(course.error).__name__}: {course.error}",
            where,
            help=_longer(course, f"give it {done + total} {unit}s"),
        )
    elif min(curve) < 0:
        yield SCHEDULE_FAILS.finding(
            f"The learning rate turns negative at {unit} {done + 1 + [r < 0 for r in curve].index(True)}, from where "
            "training makes the loss worse.",
            where,
            help=_longer(course, "make the schedule as long as the run, or clamp it at 0"),
        )
    elif total and course.peak and not done:
        yield from _too_slow(lab, course, total, where) or _judge_shape(lab, course, total, where)


def _unit(course: Course) -> str:
    return "epoch" if course.by_epoch else "step"


def _longer(course: Course, remedy: str) -> str:
    """The help for a schedule that is over too soon."""
    if course.by_epoch:
        return f"The scheduler steps once per epoch, so {remedy}."
    setting = "t_in_epochs=True" if any(map(is_timms, course.schedulers)) else "schedule_every=epoch"
    return f"The scheduler steps once per update, not per epoch, so {remedy}. If it counts epochs, set {setting}."


def _too_slow(lab: Lab, course: Course, epochs: int, where: list[str]) -> list[Finding]:
    steps, curve = lab.total_steps, course.curve
    if not course.by_epoch or not steps or steps < 2 * epochs:
        return []
    highest = max(curve[:steps])
    top = next(tick for tick, rate in enumerate(curve) if rate >= 0.999 * highest)  # the first, if it has several
    halved = next((tick for tick in range(top, len(curve)) if curve[tick] <= curve[top] / 2), None)
    if halved is None or not epochs < halved < steps:
        return []
    lowest = curve.index(min(curve[top:]), top)
    if abs(lowest - steps) > 0.05 * steps:  # a slow decay may be meant
        return []
    setting = "t_in_epochs=False" if any(map(is_timms, course.schedulers)) else "schedule_every=step"
    return [
        SCHEDULE_TOO_SLOW.finding(
            "The scheduler steps once per epoch, but its periods are given in "
            f"updates: the rate would fall to half of its peak only after {halved} epochs, and the run has {epochs}.",
            where,
            evidence={"steps of the run": steps, "last rate": curve[epochs - 1], "peak": curve[top]},
            help=f"Give its periods in epochs, or set {setting}.",
        )
    ]


def _judge_shape(lab: Lab, course: Course, total: int, where: list[str]) -> Iterator[Finding]:
    curve, unit = course.curve[:total], _unit(course)
    peak, per_epoch = max(curve), None if course.by_epoch else lab.steps_per_epoch
    in_steps = f"multiply its periods by the {f'{per_epoch} ' if per_epoch else ''}steps in an epoch"
    hint = _longer(course, f"give it all {total} epochs" if course.by_epoch else in_steps)
    # Ordinary step decays spend up to half of the run at a hundredth of the peak.
    for depth, share in ((1e-3, 1 / 2), (1e-2, 2 / 3)):
        last_useful = next((n for n in range(len(curve), 0, -1) if curve[n - 1] > 1.001 * depth * peak), 0)
        if peak and len(curve) - last_useful > share * len(curve) and len(curve) >= 10:
            early = ", within the first epoch," if per_epoch and last_useful < per_epoch else ""
            deliberate = course.by_epoch or _drops_between_epochs(curve, per_epoch)
            why = (
                "" if deliberate else f"{early} as if its periods were counted in epochs though it is stepped per batch"
            )
            yield SCHEDULE_DECAYS_EARLY.finding(
                f"The schedule takes the learning rate to practically zero by {unit} {last_useful + 1} of "
                f"{total}{why}.",
                where,
                severity="info" if deliberate else "warning",
                evidence={"peak": peak, f"at {unit} {last_useful + 1}": curve[last_useful], "last": curve[-1]},
                help="Decay more slowly, or end the run sooner." if deliberate else hint,
            )
            return
    for start, cosine in (found for scheduler in course.schedulers for found in _cosines(scheduler)):
        # Beside one of timm's that steps by updates, torch's may still step by epochs.
        ticks = total if course.by_epoch or lab.config.schedule_every == "step" else 0
        if ticks - start > 1.5 * cosine.T_max:
            yield SCHEDULE_REBOUNDS.finding(
                f"The cosine schedule ends after T_max={cosine.T_max} {unit}s of {total}, and from there the "
                "learning rate climbs again, over and over.",
                where,
                help=hint,
            )
    if course.warm_up >= total:
        # A short trial of a long run is no fault.
        severe = (lab.total_steps or total) >= 100 and peak < 0.1 * course.peak
        in_epochs = "The scheduler steps once per epoch, so give the warm-up in epochs, not in updates."
        yield WARM_UP_TOO_LONG.finding(
            f"The warm-up is longer than the run of {counted(total, unit)}, so the learning rate gets only to "
            f"{peak:.3g} of {course.peak:.3g}.",
            where,
            severity="warning" if severe else "info",
            help=in_epochs if course.by_epoch else "Shorten the warm-up to a few percent of the run.",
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
