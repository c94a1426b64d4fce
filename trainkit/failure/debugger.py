"""`on_failure=pdb`."""

from __future__ import annotations

import pdb
import traceback
from types import TracebackType

from trainkit.tracing import users_frame


def open_at(error: BaseException) -> None:
    """Opens pdb in the user's innermost frame, not somewhere inside torch."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if (own := users_frame(frames[::-1])) is not None:
        frames = frames[: frames.index(own) + 1]
    trimmed = None
    for frame, line in reversed(frames):
        trimmed = TracebackType(trimmed, frame, frame.f_lasti, line)
    if trimmed is not None:
        pdb.post_mortem(trimmed)
