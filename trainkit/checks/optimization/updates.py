"""The update lands: the change that the optimizer means to make, against the one that the weights get."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from trainkit.analysis.precision import HALF
from trainkit.checks.optimization.strides import Weights, first_update, typical_stride
from trainkit.findings import POOR_FIT, Code, Finding, check
from trainkit.preflight import Lab, Results

_MAGNIFIED = 256  # times the rate: an update so large that rounding hardly changes it
_REPEATS = 24
_SHRUNK = 30  # times
_CRAWL = 2e-4  # of the weights' size, in a step

UPDATES_ROUNDED_AWAY = Code(
    "updates-rounded-away",
    severity="warning",
    stage="check_flow",
    means="the weights are held in 16 bits, and most updates are too small to change them.",
    measured="an update at the peak rate is compared with one at 256 times that, scaled down again. Under half of it "
    "arrives, and no more does when it is repeated 24 times, as it would with stochastic rounding or a master copy.",
    fix="keep the weights in float32, and get speed from `precision=bf16`. Or use an optimizer that keeps what "
    "rounding drops.",
    limits="the small weights, which still move, may be enough for the task.",
    symptoms=POOR_FIT,
)

UPDATE_SWALLOWED = Code(
    "update-swallowed",
    severity="warning",
    stage="check_flow",
    means="the optimizer's `eps`, or `clip_norm`, shrinks the update to almost nothing.",
    measured="with an `eps` over 1e-6 or a `clip_norm` under 0.1, the first update is over 30 times smaller than with "
    "1e-8 or with no clipping, and changes a typical layer by under 0.02%.",
    fix="use an `eps` of about 1e-8, and a `clip_norm` of about 1.",
    limits="the gradients may grow later, or the run may be long enough for such small steps.",
    symptoms=(*POOR_FIT, "weights-unchanged"),
)


@check("check_flow", cost=0.3, real_precision=True)
def check_updates(lab: Lab) -> Results:
    """It runs nothing unless the weights' type or a setting gives a reason to."""
    with suppress(Exception):  # a step that fails, as it may at the magnified rate, is for other checks to explain
        yield from list(_swallowed(lab)) or _rounded_away(lab)


def _rounded_away(lab: Lab) -> Iterator[Finding]:
    coarse = [p for p in lab.program.optimized if p.dtype in HALF and p.requires_grad]
    if 2 * sum(p.numel() for p in coarse) <= sum(p.numel() for p in lab.program.optimized if p.requires_grad):
        return
    batch = lab.probe_batches[0]
    magnified = first_update(lab, batch, _MAGNIFIED)[1]()
    intended = {p: magnified[p] / _MAGNIFIED for p in coarse if p in magnified}
    _, change = first_update(lab, batch)
    once = change()
    # If nothing moves at all, verify_step has said so.
    if not any(moved.any() for moved in once.values()) or not (landed := _share(once, intended)) < 0.5:
        return
    # Momentum builds up over steps, and so does the remainder that some optimizers keep.
    for _ in range(_REPEATS - 1):
        with lab.budget.spend("update", 1):
            for optimizer in lab.program.optimizers:
                optimizer.step()
    in_the_end = _share(change(), intended) / _REPEATS
    is_plain = all(type(optimizer).__module__.startswith("torch.optim") for optimizer in lab.program.optimizers)
    if not in_the_end < (0.5 if is_plain else min(0.5, 1.5 * landed)):
        return
    dtype, rate = str(coarse[0].dtype).removeprefix("torch."), max(lab.rates.peaks)
    yield UPDATES_ROUNDED_AWAY.finding(
        f"The weights are held in {dtype}, whose precision is too low for updates at lr {rate:.3g}: "
        f"{1 - landed:.0%} of an update is lost to rounding.",
        [*lab.paths(coarse), "lr"],
        evidence={"share that arrives": landed},
        help="Keep the weights in float32, and get speed from precision=bf16.",
    )


def _share(actual: Weights, intended: Weights) -> float:
    """How far the weights went along the intended update, which is 1 for rounding that is right on average."""
    counts = {p: p.numel() / len(values) for p, values in intended.items() if len(values)}
    along = sum(count * (actual[p] @ intended[p]).item() for p, count in counts.items())
    return along / sum(count * intended[p].square().sum().item() for p, count in counts.items())


def _swallowed(lab: Lab) -> Iterator[Finding]:
    values = [group.get("eps") for group in lab.program.param_groups]
    is_simple = all(isinstance(value, float | int | None) for value in values)  # Adafactor's is a pair
    eps, clip_norm = max(value or 0 for value in values) if is_simple else 0, lab.config.clip_norm
    is_clipped = clip_norm is not None and clip_norm < 0.1
    if eps <= 1e-6 and not is_clipped:
        return
    batch = lab.probe_batches[0]

    def stride(**settings: float) -> float:
        before, change = first_update(lab, batch, **settings)
        return typical_stride(before, change())

    def finding(setting: str, value: float | None, freed: float, usual: str) -> Finding:
        size = f"is {freed / actual:,.0f} times smaller than" if actual else "changes no layer, as it does"
        return UPDATE_SWALLOWED.finding(
            f"{setting}={value:.3g} swallows the update, so the weights hardly move: the first step {size} {usual}.",
            [setting, "lr"],
            evidence={"change of a typical layer": actual, usual: freed},
        )

    if (actual := stride()) >= _CRAWL:
        return
    if is_clipped:
        lab.scratch.clip_norm = None
        try:
            freed = stride()
        finally:
            lab.scratch.clip_norm = clip_norm
        if freed > _SHRUNK * actual:
            found = finding("clip_norm", clip_norm, freed, "without gradient clipping")
            yield replace(found, help="Raise clip_norm to about 1.")
            return
    if eps > 1e-6 and (freed := stride(eps=1e-8)) > _SHRUNK * actual:
        found = finding("eps", eps, freed, "with an epsilon of 1e-8")
        yield replace(found, help="The optimizer adds eps to the gradient's size, so keep it far below that.")
