"""The one registry: every code that trainkit reports, and every check that preflight runs.

Both are declared beside the rule itself. Preflight's stages, the ranking of causes, `checks.ignore`, `explain=` and
the manual's pages of codes all come from here.
"""

import math
import pkgutil
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from trainkit.findings.finding import Finding, SettingsError, Severity
from trainkit.findings.wording import nearest

# Preflight's stages, in the order in which they run.
STAGES = (
    "batch inspection",
    "verify_step",
    "overfit sweep",
    "check_flow",
    "dead neurons",
    "data scan",
    "model",
    "schedule",
    "resume",
)

# Symptoms that many causes share.
FAILED_STEP = ("exception", "step-fails", "non-finite-loss", "non-finite-gradient", "divergence")
POOR_FIT = ("cannot-overfit", "learning-rate-too-high", "learning-rate-too-low", "weight-decay-too-high")
WEAK_GRADIENT = ("zero-gradient", "vanishing-gradient")

_PACKAGES = ("attach", "babysitter", "callbacks", "checks", "data", "failure", "storage", "tools")  # they declare codes
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Code:
    """One kind of finding. Making it registers it."""

    name: str
    _: KW_ONLY
    severity: Severity  # the usual one
    stage: str  # one of STAGES, or else failure, training, babysitter, watch, script or toolbox
    means: str
    measured: str
    fix: str
    limits: str  # when it can be wrong
    symptoms: Collection[str] = ()  # the codes that it can explain, given evidence
    cure: Callable[..., Any] | None = None  # undoes the bug for an experiment; see analysis/cures.py
    stands_alone: bool = False  # it is a cause in its own right, so the data's flow is too little to explain it away
    about_learning: bool = True  # then the Babysitter links it to trouble with learning that comes soon after

    def __post_init__(self) -> None:
        if CODES.setdefault(self.name, self).means != self.means:
            raise ValueError(f"the code {self.name} is declared twice")

    def finding(self, message: str, where: Iterable[str] = (), samples: Iterable[Any] = (), **fields: Any) -> Finding:
        """`fields` are the Finding's others. Its severity and stage are the usual ones, unless they are given."""
        fields = {"severity": self.severity, "stage": self.stage} | fields
        return Finding(self.name, message=message, where=list(dict.fromkeys(where)), samples=list(samples), **fields)

    def entry(self) -> dict[str, str]:
        """Its entry in the manual, which `explain=` prints too."""
        symptoms = ", ".join(f"`{code}`" for code in sorted(self.symptoms))
        return {
            "Means": self.means,
            "Severity": f"`{self.severity}`, as a rule.",
            "Measured": self.measured,
            "Fix": self.fix,
            "Can be wrong": self.limits,
        } | ({"Can explain": f"{symptoms}."} if symptoms else {})


class Rule(NamedTuple):
    function: Callable[..., Any]
    stage: str
    cost: float
    needs_step: bool
    reads: str
    real_precision: bool


CODES: dict[str, Code] = {}
_RULES: list[Rule] = []


def check(
    stage: str, cost: float = 0, needs_step: bool = True, reads: str = "lab", real_precision: bool = False
) -> Callable[[_F], _F]:
    """Registers a function as a check in one of preflight's stages.

    `cost` is its weight in the budget, and 0 if it only reads the first pass. A check gets the Lab. In the data
    scan it may instead read "training" (a Survey), "splits" (two), or "batches" (a Survey, and it gives Watchers).
    Its experiments run in float32, unless it is about the run's `real_precision`.
    """
    if stage not in STAGES:
        raise ValueError(f"preflight has no stage {stage!r}; {nearest(stage, STAGES)}")
    if reads not in ("lab", *(("training", "splits", "batches") if stage == "data scan" else ())):
        raise ValueError(f"a check in the stage {stage!r} cannot read {reads!r}")

    def register(function: _F) -> _F:
        _RULES.append(Rule(function, stage, cost, needs_step, reads, real_precision))
        return function

    return register


def rules(stage: str, reads: str = "lab") -> list[Rule]:
    """Cheap ones first, in case time runs out. The free ones come last, when the first pass has been made."""
    load("checks")
    found = [rule for rule in _RULES if (rule.stage, rule.reads) == (stage, reads)]
    return sorted(found, key=lambda rule: (rule.cost or math.inf, rule.function.__module__))


@cache
def load(*packages: str) -> Mapping[str, Code]:
    """Imports the modules of these packages, or of all, so that their codes and checks are registered."""
    for name in packages or _PACKAGES:
        for module in pkgutil.walk_packages(import_module(f"trainkit.{name}").__path__, f"trainkit.{name}."):
            import_module(module.name)
    return CODES


def explain(name: str) -> str:
    if name not in load():
        raise SettingsError(f"explain: there is no code {name!r}; {nearest(name, CODES)}")
    entry = {"Stage": CODES[name].stage} | CODES[name].entry()
    rows = (
        textwrap.fill(f"  {label:<14}{text}", 100, subsequent_indent=" " * 16, break_on_hyphens=False)
        for label, text in entry.items()
    )
    return "\n".join([name, *rows])
