"""Whether parameters that go untrained may be a choice of the data's, or of a library's."""

import sys
from collections.abc import Sequence

from torch import Tensor, nn

from trainkit.analysis.places import is_installed
from trainkit.findings import Severity
from trainkit.preflight import Lab

_BRANCHES = {"item", "tolist", "bool", "int", "index"}  # they give Python a value that an `if` can test
_ROUTES = _BRANCHES | {"nonzero", "where", "unique", "topk", "argmax"}  # they can pick an expert for each sample


def by_severity(lab: Lab, parameters: Sequence[Tensor]) -> dict[Severity, list[Tensor]]:
    """Unused parameters are only `info` among experts or heads that the data picks, and in a library's model."""
    ops = [op for op in lab.first.ops if op.fields]
    varies = len({frozenset(p for p in trace.uses if p in lab.names) for trace in lab.observations}) > 1
    if varies or any(op.name in _BRANCHES and not op.learned and op.place.module is not None for op in ops):
        return {"info": list(parameters)} if parameters else {}
    routed = any(op.name in _ROUTES and op.place.module is not None for op in ops)
    choices = (nn.ModuleDict, nn.ModuleList) if routed else nn.ModuleDict
    unused, may_be_unused = set(parameters), set[Tensor]()
    for module in lab.model.modules():
        # A container of several phases' networks offers no choice.
        is_choice = isinstance(module, choices) and lab.foreign.isdisjoint(module.parameters())
        if _is_from_library(module) or (is_choice and not unused.issuperset(module.parameters())):
            may_be_unused.update(module.parameters())
    groups: dict[Severity, list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault("info" if parameter in may_be_unused else "warning", []).append(parameter)
    return groups


def _is_from_library(module: nn.Module) -> bool:
    package = type(module).__module__.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in ("torch", "trainkit") and is_installed(file)
