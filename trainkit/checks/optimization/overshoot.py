"""Too high a learning rate, in a model that is too slow for trials on real batches."""

from trainkit.analysis.terms import bounds
from trainkit.analysis.weights import looks_trained
from trainkit.checks.optimization.memorising import Run
from trainkit.checks.optimization.strides import first_update, held_by, typical_stride
from trainkit.findings import Code, Finding, counted
from trainkit.preflight import LONGEST_WARM_UP, Lab, OutOfTime, fit

# Adam at 1e-3 moves a new transformer's layers by 0.05 of their size, and a trained one's by 0.01.
_TOO_FAR, _TOO_FAR_IF_TRAINED = 0.3, 0.03


def starts_ahead(lab: Lab, margin: float) -> float | None:
    """If the model starts better than any that ignores its input, as a pretrained one does: that one's loss."""
    term = lab.first.main
    if term is None or term.mean <= 0 or (found := bounds([term])) is None:
        return None
    floor, chance = found
    return lab.first.value * chance / term.mean if term.mean - floor < margin * (chance - floor) else None


def stride_limit(lab: Lab) -> float:
    if not starts_ahead(lab, 1.0):
        return _TOO_FAR
    lab.reset()  # a new model starts ahead too if it passes its input on, as a denoiser does
    return _TOO_FAR if looks_trained(lab.model.modules()) is False else _TOO_FAR_IF_TRAINED


def overshoots(lab: Lab, small: Run, code: Code) -> Finding | None:
    """A few samples can upset a sound rate, so an update on a real batch must agree. Alone, that is only `info`."""
    if small.stride < stride_limit(lab):
        return None
    before, change = first_update(lab, lab.first.batch)
    moved, optimizers = change(), lab.program.optimizers
    strides = [typical_stride(before, held_by(optimizer, moved)) for optimizer in optimizers]
    if not (stride := max(strides)) >= stride_limit(lab):
        return None
    goal, steps = small.fit.goal, lab.train_on([[batch] for batch in small.batches], lambda: 1.0)
    epochs = min(max(len(small.fit.losses), 4), 30)
    own = fit(steps, goal, len(small.batches), epochs)
    if own.out_of_time and len(own.losses) < 3:
        raise OutOfTime
    is_lost = own.verdict != "skipped" and all(goal.progress(loss) < 0.1 for loss in own.losses)
    # A trial that was cut short, or has no success to compare with, counts only if the loss went up.
    fails = is_lost and (own.final > goal.initial or (small.succeeded and not own.out_of_time))
    number = strides.index(stride)
    whose = f" of optimizer {number + 1}, {type(optimizers[number]).__name__}," if len(optimizers) > 1 else ""
    rate, shortened = lab.rates.courses[number].peak, lab.rates.warm_up > LONGEST_WARM_UP
    is_sure = fails and not (shortened and stride < 3 * stride_limit(lab))
    trial = f" On {counted(small.samples, 'sample')}, the loss goes from {goal.initial:.3g} to {own.final:.3g} there"
    trial += f", and to {small.fit.final:.3g} at other rates." if small.succeeded else "."
    return code.finding(
        f"The learning rate{whose} {'is' if is_sure else 'may be'} too high: one update at {rate:.3g} changes a "
        f"typical layer's weights by {stride:.0%}.{trial * fails}",
        ["lr"],
        severity="warning" if is_sure else "info",
        help=f"Lower the learning rate to about {rate * stride_limit(lab) / stride / 10:.1g}.",
    )
