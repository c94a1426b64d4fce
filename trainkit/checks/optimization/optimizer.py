"""Whether the optimizer holds the parameters that the step really uses. Call it after a backward pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from trainkit.analysis import objects
from trainkit.analysis.sandbox import step_objects
from trainkit.analysis.weights import looks_trained, unregistered, unregistered_finding
from trainkit.checks.gradients.cuts import is_teacher
from trainkit.findings import Finding
from trainkit.findings.wording import listed
from trainkit.preflight.lab import Lab


def check_optimizer(lab: Lab) -> Iterator[Finding]:
    held, used = set(lab.program.optimized), lab.first.uses
    missed = [p for p in lab.names if p.grad is not None and p not in held]
    hidden = {path: p for path, p in unregistered(lab.model).items() if p.grad is not None and p not in held}
    if hidden and not is_teacher(lab, list(hidden.values())):
        yield unregistered_finding(hidden, lab.stage)
    if missed:
        yield from _missed(lab, missed, [p for p in held if p not in lab.names and p not in used])
    known = {*lab.names, *held, *unregistered(lab.model).values()}
    if outside := {p for p in used if isinstance(p, nn.Parameter) and p.requires_grad and p not in known}:
        yield from _outside(lab, set[Tensor](outside))
    if twice := [lab.names[p] for p, count in Counter(lab.program.optimized).items() if count > 1 and p in lab.names]:
        yield Finding(
            "optimized-twice", "warning", lab.stage,
            f"The optimizer holds {listed(twice)} twice, so each step updates it twice.", twice,
            help="Build the optimizer from model.parameters(), which lists a shared weight once.",
        )  # fmt: skip


def _missed(lab: Lab, missed: list[Tensor], stale: list[Tensor]) -> Iterator[Finding]:
    names = lab.paths(missed)
    nothing_trains = all(p.grad is None for p in lab.program.optimized)
    if stale:
        yield Finding(
            "stale-optimizer", "error" if nothing_trains else "warning", lab.stage,
            f"The optimizer holds old parameters that are no longer in the model, and not those of {listed(names)}, "
            "which were made or replaced after it was built and so are never updated.",
            names, evidence={"old shapes": [str(list(p.shape)) for p in stale]},
            help="Build the optimizer last, after every change to the model.",
        )  # fmt: skip
    elif not is_teacher(lab, missed):
        # Leaving a pretrained backbone out of the optimizer is a usual way to freeze it.
        on_purpose = looks_trained(lab.owners(missed)) and not nothing_trains
        yield Finding(
            "not-in-optimizer", "error" if nothing_trains else "info" if on_purpose else "warning", lab.stage,
            f"The parameters of {listed(names)} get gradients but are not in the optimizer, so they are never updated.",
            names, help="Give them to the optimizer or, to freeze them, call requires_grad_(False).",
        )  # fmt: skip


def _outside(lab: Lab, parameters: set[Tensor]) -> Iterator[Finding]:
    """Parameters that are not the model's: a loss function's own, or those of a layer that forward builds."""
    found = dict(objects.reachable(step_objects(lab.step, with_data=False)))
    paths = {value: path for path, value in found.items() if isinstance(value, Tensor) and value in parameters}
    owners = [
        module
        for module in found.values()
        if isinstance(module, nn.Module) and not parameters.isdisjoint(module.parameters(recurse=False))
    ]
    pushed = [p for p in paths if p.grad is not None]
    if pushed and not looks_trained(owners) and not is_teacher(lab, pushed):
        names = [paths[p] for p in pushed]
        yield Finding(
            "not-in-optimizer", "warning", lab.stage,
            f"The step trains {listed(names)}, which the optimizer does not hold and so never updates.", names,
            help="Give it to the optimizer or, to freeze it, call requires_grad_(False).",
        )  # fmt: skip
    reused = {p for seen in lab.observations[1:] for p in seen.uses}
    if len(lab.observations) > 1 and (made := [p for p in lab.first.uses if p in parameters - reused - set(paths)]):
        place = lab.first.uses[made[0]][0].place
        yield Finding(
            "layer-built-in-forward", "warning", lab.stage,
            "A layer is built anew in every forward pass, so it has fresh random weights each time and never learns.",
            place.where(), evidence={"line": place.source}, help="Build it once, in __init__.",
        )  # fmt: skip
