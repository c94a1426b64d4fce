"""Optimizers with `train()` and `eval()`. A schedule-free one trains at one point, and is evaluated at another."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainkit.data import fingerprint, same_bits
from trainkit.engine.step import Step


@contextmanager
def evaluation_weights(step: Step) -> Iterator[None]:
    """The optimizer's way there and back rounds, so the weights are put back from a copy, and the run is unchanged."""
    held = (p for optimizer in step.with_modes for group in optimizer.param_groups for p in group["params"])
    before = {parameter: parameter.detach().clone() for parameter in held}
    for optimizer in step.with_modes:
        optimizer.eval()
    moved = {parameter: fingerprint(parameter) for parameter, copy in before.items() if not same_bits(parameter, copy)}
    try:
        yield
    finally:
        untouched = [parameter for parameter, checksum in moved.items() if fingerprint(parameter) == checksum]
        for optimizer in step.with_modes if moved else ():  # or else it was in eval mode already, or may as well be
            optimizer.train()
        for parameter in untouched:
            parameter.detach().copy_(before[parameter])
