"""Opens a debugger on a failure, for `on_failure=pdb`."""

import pdb
import traceback
from types import TracebackType

from trainkit.analysis.places import users_frame
from trainkit.config import Config


def open_if_asked(config: Config, error: BaseException) -> None:
    """Opens pdb in the user's innermost frame, not somewhere inside torch."""
    if config.on_failure != "pdb":
        return
    frames = list(traceback.walk_tb(error.__traceback__))
    if (own := users_frame(frames[::-1])) is not None:
        frames = frames[: frames.index(own) + 1]
    trimmed = None
    for frame, line in reversed(frames):
        trimmed = TracebackType(trimmed, frame, frame.f_lasti, line)
    if trimmed is not None:
        pdb.post_mortem(trimmed)
