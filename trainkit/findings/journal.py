"""Where findings go: past the user's policy, into findings.jsonl, and to the terminal."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.findings import console, terminal
from trainkit.findings.console import logger
from trainkit.findings.finding import Finding
from trainkit.findings.registry import CODES, load
from trainkit.findings.wording import nearest

if TYPE_CHECKING:
    from trainkit.config import ChecksConfig

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


def apply_policy(findings: Iterable[Finding], checks: ChecksConfig) -> list[Finding]:
    """Drops silenced codes, and makes warnings errors if the user asked for that."""
    kept = [finding for finding in findings if finding.code not in checks.ignore]
    return [replace(f, severity="error") if checks.strict and f.severity == "warning" else f for f in kept]


class Journal:
    def __init__(self, path: Path | None, checks: ChecksConfig, rank: int = 0) -> None:
        self.path, self._checks, self._rank = path, checks, rank
        self.findings: list[Finding] = []
        self.fatal: list[Finding] = []  # errors that a callback reported, which end the run
        self.listeners: list[Callable[[Finding], None]] = []  # called by whichever thread records a finding

    def mention_unknown_codes(self) -> None:
        """Those in `checks.ignore`. It is no finding, since a callback may have codes of its own."""
        for code in self._checks.ignore:
            if code not in load():
                logger.warning("checks.ignore has %r, which is no code of trainkit's; %s", code, nearest(code, CODES))

    def report(self, finding: Finding) -> None:
        for kept in apply_policy([finding], self._checks):
            recorded = self.record(kept)
            if kept.severity == "error":
                self.fatal.append(recorded)

    def record(self, finding: Finding, show: bool = True) -> Finding:
        """Keeps a finding whatever the policy."""
        finding = replace(finding, rank=self._rank)
        self.findings.append(finding)
        if self.path is not None:
            # One appending write, so that ranks' lines do not mix. A full disk must not hide the finding.
            with suppress(OSError), self.path.open("ab", buffering=0) as file:
                file.write(f"{to_json(finding.to_dict())}\n".encode())
        if show:
            console.show(terminal.render_finding(finding), _LEVELS[finding.severity])
        for listener in self.listeners:
            listener(finding)
        return finding


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON of any measurements: NaN and unknown objects become text."""
    return json.dumps(_plain(value), indent=indent)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_plain = math.isfinite(value) if isinstance(value, float) else isinstance(value, bool | int | str | None)
    return value if is_plain else str(value)
