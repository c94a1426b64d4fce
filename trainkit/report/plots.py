"""Matplotlib figures. They are made without pyplot, so they open no window and touch no global state."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainkit.findings import SettingsError, nearest, printable
from trainkit.report.series import COUNTERS, Series, collect, panels, wants_log
from trainkit.storage.history import read_lines
from trainkit.storage.run_folder import METRICS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINTS = 4000
_MAX_PANELS = 12


def plot_history(history: Any, metrics: str | Sequence[str] | None = None) -> Figure:
    """Plots a trainer's metrics, or those of its `history`, a list of rows or a run folder.

    Each metric has a panel, which it shares with its `val/` counterpart. By default, the first twelve are drawn.
    """
    found = collect(_rows(history), _MAX_POINTS)
    logged = [name for name in found if name not in COUNTERS]
    if not logged:
        raise SettingsError("there is nothing to plot: the history holds no metrics")
    if isinstance(metrics, str):
        metrics = [metrics]
    names = logged if metrics is None else list(metrics)
    if not names:
        raise SettingsError(f"metrics is empty; choose from {', '.join(logged)}")
    for name in names:
        if name not in found:
            raise SettingsError(f"the history has no metric {name!r}; {nearest(str(name), logged)}")
    groups = list(panels(names).items())[: _MAX_PANELS if metrics is None else None]
    figure, axes = _figure(len(groups))
    for panel, (title, members) in zip(axes, groups, strict=True):
        _draw(panel, title if len(members) > 1 else members[0], {name: found[name] for name in members})
    return figure


def plot_sweep(runs: Sequence[Mapping[str, Any]], metric: str = "loss") -> Figure:
    """Plots the overfit sweep, from the `runs` in its stage's details."""
    if not runs:
        raise SettingsError("there is nothing to plot: the sweep made no runs")
    figure, axes = _figure(len(runs))
    for panel, run in zip(axes, runs, strict=True):
        _draw(panel, f"{sweep_title(run)}: {run['verdict']}", {metric: Series.of(run["losses"], _MAX_POINTS)})
        panel.set(xlabel="epoch", yscale="linear")
        panel.set_ylabel(**_text("ylabel", metric))
        panel.update_datalim([(1, 0)])  # or a loss that is stuck would fill its panel as if it fell
        panel.autoscale_view()
    return figure


def sweep_title(run: Mapping[str, Any]) -> str:
    samples, batch_size = run.get("samples"), run.get("batch_size")
    batches = f" in batches of {batch_size}" if batch_size and batch_size != samples else ""
    return f"{samples} sample{'' if samples == 1 else 's'}{batches}"


def _rows(history: Any) -> Iterable[Any]:
    history = getattr(history, "history", history)
    if isinstance(history, str | os.PathLike):
        path = Path(history) if Path(history).is_file() else Path(history, METRICS)
        if not path.is_file():
            raise SettingsError(f"{history} is not a run folder with a {METRICS}")
        return read_lines(path)
    if isinstance(history, Mapping) or not isinstance(history, Iterable):
        raise SettingsError(f"history must be a trainer, a list of rows or a run folder, not {type(history).__name__}")
    return history


def _figure(count: int) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(2 + 3.4 * columns, 0.6 + 2.8 * rows), layout="constrained")
    # Jupyter learns to show figures only once pyplot is in use.
    figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _draw(panel: Axes, title: str, curves: Mapping[str, Series]) -> None:
    lines = []
    for name, series in curves.items():
        lines += panel.plot(*series.points.T, "o-" if series.count <= 30 else "-", lw=1.2, ms=3, label=name)
        if len(series.gaps):
            at_top: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "clip_on": False}
            label = f"{name} is not finite"
            lines += panel.plot(series.gaps, np.ones(len(series.gaps)), "rx", ms=4, label=label, **at_top)
    if wants_log(np.concatenate([series.points[:, 1] for series in curves.values()])):
        panel.set_yscale("log")
    else:
        panel.ticklabel_format(axis="y", useOffset=False)
    panel.set_title(**_text("label", title))
    panel.set_xlabel("step")
    panel.locator_params(axis="x", nbins=5, integer=True)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(axis="y", alpha=0.25)
    if len(lines) > 1:
        legend = panel.legend(lines, ["-"] * len(lines), frameon=False, loc="best")
        for line, text in zip(lines, legend.get_texts(), strict=True):
            text.set(**_text("text", str(line.get_label())))


def _text(key: str, text: str) -> dict[str, Any]:
    """Keywords that show `text` as it is: `$` is no formula, and a letter that no font has is an escape."""
    from matplotlib import font_manager, rcParams

    text, families = printable(text), list(rcParams["font.family"])
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {letter for letter in text if letter != "\n" and not default.get_char_index(ord(letter))}
    # Look for regular fonts that have the missing letters. "Last Resort" only draws placeholders.
    for entry in font_manager.fontManager.ttflist if missing else ():
        if entry.weight == 400 and entry.style == "normal" and "Last Resort" not in entry.name:
            font = font_manager.get_font(entry.fname)
            if covered := {letter for letter in missing if font.get_char_index(ord(letter))}:
                missing -= covered
                families.append(entry.name)
    shown = "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text)
    return {key: shown, "fontfamily": families, "parse_math": False, "usetex": False}
