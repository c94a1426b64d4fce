"""Layers that are frozen although they still hold their random initial weights."""

from trainkit.analysis import cures
from trainkit.analysis.graph import Op
from trainkit.analysis.operations import CASTS, DROPOUTS
from trainkit.analysis.weights import looks_trained
from trainkit.checks.gradients.cuts import is_teacher
from trainkit.findings import POOR_FIT, Code, check, listed
from trainkit.preflight import Lab, Results

FROZEN_AT_INIT = Code(
    "frozen-at-init",
    severity="warning",
    stage="check_flow",
    means="layers are frozen with their random initial weights.",
    measured="frozen layers on the way to the loss do not look trained. A single one that is not the head is `info`. "
    "Teacher models, and models with an adapter such as LoRA beside a frozen layer, are left out.",
    fix="load the pretrained weights before freezing, or call `requires_grad_(True)`.",
    limits="random features may be the design, and trained layers may have zero biases.",
    symptoms=POOR_FIT,
    cure=cures.optimize,
)


@check("check_flow")
def check_frozen(lab: Lab) -> Results:
    trace, optimized = lab.first, set(lab.program.optimized)
    # A step may switch its parameters on and off, as each phase of a GAN does.
    frozen = {p for p in lab.names if not p.requires_grad and p not in trace.reached}
    # Running under no_grad, outside the optimizer, freezes a parameter too.
    frozen |= {
        p
        for p, ops in trace.uses.items()
        if p in lab.names and p not in optimized and not any(op.requires_grad for op in ops)
    }
    layers = [op for op in trace.layers if all(w in frozen for w in op.weights if w.ndim > 1)]
    # An adapter such as LoRA is a trainable layer that shares its input with a frozen one.
    adapted = {_input_of(op) for op in trace.layers if op not in layers}
    if any(_input_of(op) in adapted for op in layers):
        return
    untrained = {op: owners for op in layers if looks_trained(owners := lab.owners(op.weights)) is False}
    parameters = [p for p in lab.names if p in frozen and p in trace.uses]
    if not untrained or looks_trained(lab.owners(parameters)) is not False or is_teacher(lab, parameters):
        return
    # One fixed random layer is a known design, as in random features or a reservoir, unless it is the head.
    deliberate = (
        len({module for owners in untrained.values() for module in owners}) == 1 and trace.layers[-1] not in untrained
    )
    names = lab.paths(parameters)
    yield FROZEN_AT_INIT.finding(
        f"The weights of {listed(names)} are frozen but were never trained or loaded, so they keep their random "
        "initial values.",
        names,
        severity="info" if deliberate else "warning",
        evidence={"frozen layers": len(layers), "as initialised": len(untrained)},
        help="Load the pretrained weights before freezing, or call requires_grad_(True) to train them.",
    )


def _input_of(layer: Op) -> Op:
    return next(source for source in layer.inputs if source.fields).origin(CASTS | DROPOUTS)
