"""Refuses a recipe's setting that is out of range, by name."""

from __future__ import annotations

from typing import Any

from trainkit import SettingsError


def check_whole(key: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise SettingsError(f"{key}={value}: expected a whole number, {least} or more")


def check_positive(key: str, value: float | None) -> None:
    if value is None or value <= 0:
        raise SettingsError(f"{key}={value}: expected more than 0")
