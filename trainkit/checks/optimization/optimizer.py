"""Whether the optimizer holds the parameters that the step really uses. Call it after a backward pass."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from trainkit.analysis import cures, objects
from trainkit.analysis.places import Place
from trainkit.analysis.sandbox import step_objects
from trainkit.analysis.weights import looks_trained
from trainkit.checks.gradients.cuts import is_teacher, untrained_severity
from trainkit.checks.model.weights import unregistered, unregistered_finding
from trainkit.findings import POOR_FIT, Code, Finding, listed
from trainkit.preflight import Lab

STALE_OPTIMIZER = Code(
    "stale-optimizer",
    severity="warning",
    stage="verify_step",
    means="a layer was made or replaced after the optimizer was built, so it is never updated.",
    measured="parameters get gradients but are not in the optimizer, which holds others that are neither in the model "
    "nor used. It is an error if nothing in the optimizer gets a gradient.",
    fix="build the optimizer last, after every change to the model.",
    limits="the new layer may be left out on purpose.",
    symptoms=POOR_FIT,
    cure=cures.optimize,
)

NOT_IN_OPTIMIZER = Code(
    "not-in-optimizer",
    severity="warning",
    stage="verify_step",
    means="parameters of the model, `loss_fn` or `step_fn` get gradients but are never updated.",
    measured="one backward pass gives them a gradient, and no optimizer of any phase holds them. If they are the "
    "model's, it is an error when nothing in the optimizer gets a gradient, and `info` when they look trained. A "
    "teacher model, which only makes targets or is a copy of other weights, is left out.",
    fix="give them to the optimizer or, to freeze them, call `requires_grad_(False)`.",
    limits="a second optimizer in a callback may update them.",
    symptoms=POOR_FIT,
    cure=cures.optimize,
)

LAYER_BUILT_IN_FORWARD = Code(
    "layer-built-in-forward",
    severity="warning",
    stage="verify_step",
    means="a layer is built in every forward pass, so it has fresh random weights each time.",
    measured="a trainable parameter of the first pass is held by nothing in the program, and no later pass uses it.",
    fix="build it once, in `__init__`.",
    limits="`nn.Parameter` may wrap a temporary value, as in an inner optimisation.",
    symptoms=(*POOR_FIT, "inexact-resume", "unused-parameters"),
)

OPTIMIZED_TWICE = Code(
    "optimized-twice",
    severity="warning",
    stage="verify_step",
    means="the optimizer holds a parameter twice, so each step updates it twice.",
    measured="by counting the parameters of its groups.",
    fix="build it from `model.parameters()`, which lists a shared weight once.",
    limits="an optimizer of your own may drop the repeats.",
)


def check_optimizer(lab: Lab) -> Iterator[Finding]:
    optimized, used = set(lab.program.optimized), lab.first.uses
    held = optimized | lab.foreign
    missed = [p for p in lab.names if p.grad is not None and p not in optimized]
    hidden = {path: p for path, p in unregistered(lab.model).items() if p.grad is not None and p not in held}
    if hidden and not is_teacher(lab, list(hidden.values())):
        yield unregistered_finding(hidden)
    if missed:
        yield from _not_optimized(lab, missed, [p for p in optimized if p not in lab.names and p not in used])
    known = {*lab.names, *held, *lab.model.buffers(), *unregistered(lab.model).values()}
    if outside := {p for p in used if isinstance(p, nn.Parameter) and p.requires_grad and p not in known}:
        yield from _outside_model(lab, set[Tensor](outside))
    if twice := [lab.names[p] for p, count in Counter(lab.program.optimized).items() if count > 1 and p in lab.names]:
        yield OPTIMIZED_TWICE.finding(
            f"The optimizer holds {listed(twice)} twice, so each step updates it twice.",
            twice,
            help="Build the optimizer from model.parameters(), which lists a shared weight once.",
        )


def _not_optimized(lab: Lab, missed: list[Tensor], stale: list[Tensor]) -> Iterator[Finding]:
    names = lab.paths(missed)
    if stale:
        yield STALE_OPTIMIZER.finding(
            f"The optimizer holds old parameters that are no longer in the model, and not those of {listed(names)}, "
            "which were made or replaced after it was built and so are never updated.",
            names,
            severity=untrained_severity(lab),
            evidence={"old shapes": [str(list(p.shape)) for p in stale]},
            help="Build the optimizer last, after every change to the model.",
        )
    elif not is_teacher(lab, missed):
        absent = "in no phase's optimizer" if lab.phase_name else "not in the optimizer"
        yield NOT_IN_OPTIMIZER.finding(
            f"The parameters of {listed(names)} get gradients but are {absent}, so they are never updated.",
            names,
            # Leaving a pretrained backbone out of the optimizer is a usual way to freeze it.
            severity=untrained_severity(lab, deliberate=bool(looks_trained(lab.owners(missed)))),
            help="Give them to the optimizer or, to freeze them, call requires_grad_(False).",
        )


def _outside_model(lab: Lab, parameters: set[Tensor]) -> Iterator[Finding]:
    """Parameters that are not the model's: a loss function's own, or those of a layer that forward builds."""
    found = dict(objects.reachable(step_objects(lab.step, with_data=False)))
    paths = {value: path for path, value in found.items() if isinstance(value, Tensor) and value in parameters}
    owners = [
        module
        for module in found.values()
        if isinstance(module, nn.Module) and not parameters.isdisjoint(module.parameters(recurse=False))
    ]
    with_gradient = [p for p in paths if p.grad is not None]
    if with_gradient and not looks_trained(owners) and not is_teacher(lab, with_gradient):
        names = [paths[p] for p in with_gradient]
        yield NOT_IN_OPTIMIZER.finding(
            f"The step trains {listed(names)}, which the optimizer does not hold and so never updates.",
            names,
            help="Give it to the optimizer or, to freeze it, call requires_grad_(False).",
        )
    reused = {p for trace in lab.observations[1:] for p in trace.uses}
    if len(lab.observations) > 1 and (made := [p for p in lab.first.uses if p in parameters - reused - set(paths)]):
        yield built_in_forward(lab.first.uses[made[0]][0].place)


def built_in_forward(place: Place) -> Finding:
    return LAYER_BUILT_IN_FORWARD.finding(
        "A layer is built anew in every forward pass, so it has fresh random weights each time and never learns.",
        place.where(),
        evidence={"line": place.source},
        help="Build it once, in __init__.",
    )
