"""Preflight on a script that knows nothing of trainkit. `session.py` has the order of things.

The script runs for a few steps under a recording. The lines of its own loop, from the batch to `backward`, are then
compiled as a step function, which must give the losses that the script had. Preflight runs on that.
"""


class Refusal(Exception):
    """The script cannot be checked. The text says why, as a clause."""
