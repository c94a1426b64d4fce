"""The results of the tools in `checks.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from trainkit.analysis.gradients import Gradient
from trainkit.analysis.units import LayerUnits
from trainkit.findings import StageStatus, counted
from trainkit.report.plots import plot_sweep
from trainkit.tools.result import Part, Table, Verdict, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class GradientCheck(Verdict):
    parameters: list[Gradient]

    def _headline(self) -> str:
        return f"Gradients of {counted(len(self.parameters), 'tensor')}: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        columns = ["parameter", "status", ">mean |g|", ">min |g|", ">max |g|", ">norm"]
        yield _gradient_table(columns, [(g.name, g.status, (g.mean, g.min, g.max, g.norm)) for g in self.parameters])


@dataclass(frozen=True, repr=False)
class DeadNeurons(Verdict):
    layers: list[LayerUnits]

    def _headline(self) -> str:
        dead, units = sum(layer.dead for layer in self.layers), sum(layer.units for layer in self.layers)
        return f"{dead:,} of {counted(units, 'unit')} dead or saturated on this input: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        blamed = {place for finding in self.findings for place in finding.where}
        rows = [[u.name, u.kind, number(u.dead), number(u.units), f"{u.share:.0%}"] for u in self.layers]
        flagged = [index for index, layer in enumerate(self.layers) if layer.name in blamed]
        yield Table(["after layer", "activation", ">dead", ">units", ">share"], rows, flagged)
        if not rows:
            yield "The model has no activation that can die or saturate."


@dataclass(frozen=True, repr=False)
class ModelValidation(Verdict):
    model: str
    devices: list[str]

    def _headline(self) -> str:
        return f"{self.model}{' on ' if self.devices else ''}{', '.join(self.devices)}: {self._verdict()}"


@dataclass(frozen=True, repr=False)
class StageVerdict(Verdict):
    """One stage of preflight. If it could not decide, `status` is "inconclusive" and `summary` says why."""

    name: str
    status: StageStatus
    summary: str

    def _headline(self) -> str:
        return f"{self.name}: {self.status if self.ok and self.status != 'passed' else self._verdict()}"


@dataclass(frozen=True)
class Phase:
    name: str  # "forward", "loss", "backward" or "update"
    status: StageStatus
    summary: str


@dataclass(frozen=True, repr=False)
class StepVerification(StageVerdict):
    phases: list[Phase]

    def _parts(self) -> Iterator[Part]:
        rows = [[phase.name, phase.status, phase.summary] for phase in self.phases]
        flagged = [index for index, phase in enumerate(self.phases) if phase.status in ("warning", "failed")]
        yield Table(["phase", "status", ""], rows, flagged)
        if self.status == "inconclusive":
            yield self.summary


@dataclass(frozen=True)
class SweepRun:
    samples: int
    batch_size: int
    verdict: str  # such as "fits", "stuck" or "diverges"
    curve: list[float]  # the metric after each epoch


@dataclass(frozen=True, repr=False)
class Sweep(StageVerdict):
    metric: str
    runs: list[SweepRun]

    def plot(self) -> Figure:
        """A matplotlib figure with a panel for each run."""
        return plot_sweep([asdict(run) | {"losses": run.curve} for run in self.runs], self.metric)

    def _parts(self) -> Iterator[Part]:
        rows = [
            [
                *map(number, (run.samples, run.batch_size, len(run.curve))),
                run.verdict,
                *map(number, run.curve[:1] + run.curve[-1:]),
            ]
            for run in self.runs
        ]
        yield Table([">samples", ">batch size", ">epochs", "verdict", f">first {self.metric}", ">last"], rows)
        yield self.summary


@dataclass(frozen=True)
class ParameterFlow:
    name: str
    status: str  # one of Gradient's statuses
    max: float
    norm: float


@dataclass(frozen=True, repr=False)
class FlowCheck(StageVerdict):
    parameters: list[ParameterFlow]

    @property
    def without_gradient(self) -> list[str]:
        """The trainable parameters whose gradient is None or zero in every step that was tried."""
        return [parameter.name for parameter in self.parameters if parameter.status in ("none", "zero")]

    def _parts(self) -> Iterator[Part]:
        columns = ["parameter", "gradient", ">max |g|", ">norm"]
        yield _gradient_table(columns, [(p.name, p.status, (p.max, p.norm)) for p in self.parameters])
        yield self.summary


@dataclass(frozen=True, repr=False)
class DataValidation(StageVerdict):
    scanned_samples: int
    total_samples: int | None  # None for a stream that was not read to its end
    class_counts: dict[str, int]

    def _parts(self) -> Iterator[Part]:
        yield f"Scanned {self.summary}."
        total = sum(self.class_counts.values())
        rows = [[name, number(count), f"{count / total:.0%}"] for name, count in self.class_counts.items()]
        yield Table(["class", ">samples", ">share"], rows)


def _gradient_table(columns: list[str], parameters: Sequence[tuple[str, str, Sequence[float]]]) -> Table:
    rows = [
        [name, status] if status in ("none", "frozen") else [name, status, *map(number, values)]
        for name, status, values in parameters
    ]
    flagged = [index for index, (_, status, _) in enumerate(parameters) if status not in ("ok", "frozen")]
    return Table(columns, rows, flagged)
