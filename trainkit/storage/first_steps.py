"""The built-in callback that starts the trial saves. It is apart from them, since every step passes through it."""

from collections.abc import Callable
from typing import Any


class FirstSteps:
    def __init__(self, trial: Callable[[bool], None]) -> None:
        self._trial, self._steps = trial, 0

    def on_start(self, run: Any) -> None:
        self._trial(False)

    def on_step(self, run: Any, row: Any) -> None:
        if self._steps < 2:  # the user's callbacks come after this one, so they have seen a whole step by the second
            self._steps += 1
            self._trial(self._steps == 2)
