"""Findings and preflight's table as styled text. Users' text is never read as markup or escapes."""

import re
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from trainkit.findings.finding import Finding, Report

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {
    "error": "bold red",
    "failed": "bold red",
    "warning": "bold yellow",
    "passed": "green",
    "info": "cyan",
}
_MOST_LISTED = 8


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def render_finding(finding: Finding) -> Text:
    text = Text.assemble((f"{finding.severity}[{finding.code}]", _STYLES[finding.severity]))
    if finding.stage == "failure" and finding.step is not None:
        text.append(f" step {finding.step}{f', rank {finding.rank}' if finding.rank else ''}:", "bold")
    text.append(f" {printable(finding.message)}", "bold" if finding.severity != "info" else "")
    rows = {"where": finding.where, "samples": finding.samples, **finding.evidence, "help": finding.help}
    rows = {label.replace("_", " "): value for label, value in rows.items() if value not in ([], {}, "", None)}
    width = max(map(len, rows), default=0) + 2
    for label, value in rows.items():
        text.append(f"\n  {printable(label):<{width}}", "dim")
        text.append(printable(shown(value)).replace("\n", "\n" + " " * (width + 2)))
    return text


def render_report(report: Report) -> Text:
    width = max((len(stage.name) for stage in report.stages), default=0)
    rows = (
        Text.assemble(
            f"\n  {stage.name:<{width}}  ",
            (f"{stage.status:<12}", _STYLES.get(stage.status, "dim")),
            (f"{stage.seconds:5.1f} s", "dim"),
            f"  {printable(stage.summary)}",
        )
        for stage in report.stages
    )
    return Text("\n\n").join([Text.assemble("Preflight", *rows), *map(render_finding, report.findings)])


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        value = [f"{key}: {shown(item)}" for key, item in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str):
        more = f", and {len(value) - _MOST_LISTED} more" if len(value) > _MOST_LISTED else ""
        return ", ".join(map(shown, value[:_MOST_LISTED])) + more
    return str(value)
