"""Phases that were given each other's optimizers."""

from torch import Tensor

from trainkit.checks.gradients.cuts import find_cut
from trainkit.findings import Code, Finding, listed
from trainkit.preflight import Lab

OPTIMIZERS_SWAPPED = Code(
    "optimizers-swapped",
    severity="error",
    stage="verify_step",
    means="two phases have each other's optimizers.",
    measured="a phase gives no gradient to what its optimizer holds, but does to what another phase's holds, and that "
    "phase's loss reaches the first one's parameters.",
    fix="give each name in `optimizer` the parameters that the `step_fn` of that name should train.",
    limits="a `detach` in the wrong phase can look the same, and `help` then names it. Where both losses reach all "
    "parameters, a swap is not seen.",
)


def swapped_optimizers(lab: Lab) -> Finding | None:
    """Call it after the phase's backward pass."""
    own = [parameter for parameter in lab.program.optimized if parameter.requires_grad] or lab.program.optimized
    if any(parameter.grad is not None for parameter in own):
        return None
    for other in lab.whole.phases:
        theirs = [p for p in other.program.optimized if p in lab.foreign and p.grad is not None]
        if not theirs or other.first.reached.isdisjoint(own):
            continue
        cut = find_cut(lab.first, own)
        # A critic's own phase shows it more than the generator's does, so then it is the cut that is misplaced.
        if cut and _calls(lab, theirs) < _calls(other, theirs):
            continue
        held, trained = lab.paths(own), lab.paths(theirs)
        otherwise = f" If they are right, remove the {cut.name} at {cut.place.location}." if cut else ""
        return OPTIMIZERS_SWAPPED.finding(
            f"Its loss trains {listed(trained) or 'other parameters'}, which the optimizer of {other.phase_name} "
            f"holds, and gives no gradient to {listed(held) or 'those'} in its own, so the optimizers are swapped.",
            [*held, *trained],
            help=f"Exchange the optimizers of {lab.phase_name} and {other.phase_name}.{otherwise}",
        )
    return None


def _calls(lab: Lab, parameters: list[Tensor]) -> int:
    return sum(len(lab.first.uses.get(parameter, ())) for parameter in parameters)
