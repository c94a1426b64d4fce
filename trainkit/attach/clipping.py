"""Clipping that comes at the wrong moment: before the backward pass, or before a GradScaler has unscaled."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from trainkit.analysis.places import Place
from trainkit.attach.taps import tap
from trainkit.findings import Code, Finding

CLIPPED_BEFORE_BACKWARD = Code(
    "clipped-before-backward",
    severity="warning",
    stage="watch",
    means="the gradients are clipped before `backward` has made them, or after the update, so nothing is clipped.",
    measured="in three updates in a row, every call of `clip_grad_norm_` on the optimizer's parameters came before "
    "that update's first backward pass.",
    fix="keep the order `backward`, clip, `step`.",
    limits="other code may clip them too. Clipping written by hand is not seen.",
    about_learning=False,
)

CLIPPED_WHILE_SCALED = Code(
    "clipped-while-scaled",
    severity="warning",
    stage="watch",
    means="the gradients are clipped while a `GradScaler` still has them scaled up, so they end up far too small.",
    measured="in three updates in a row, `clip_grad_norm_` or `clip_grad_value_` ran before `scaler.unscale_`, with a "
    "limit under a hundredth of the scale. A limit that was multiplied by the scale is thus left alone.",
    fix="call `scaler.unscale_(optimizer)` before clipping.",
    limits="Adam hides much of the harm, until the gradients get as small as its `eps`.",
    about_learning=False,
)


class Clip(NamedTuple):
    place: Place
    limit: float
    is_early: bool
    is_scaled: bool


@contextmanager
def listening_to_clips(listener: Callable[[list[Tensor], float], None]) -> Iterator[None]:
    """`listener` gets the parameters and the limit. If they were given as a generator, by value, it gets none."""

    def by_norm(_: Any, parameters: Any, max_norm: Any, *rest: Any, **keywords: Any) -> None:
        if isinstance(max_norm, int | float) and max_norm < math.inf:  # an infinite one only measures the norm
            listener([parameters] if isinstance(parameters, Tensor) else list(parameters), max_norm)

    def by_value(_: Any, parameters: Any, clip_value: Any, *rest: Any, **keywords: Any) -> None:
        by_norm(None, parameters, clip_value)

    # clip_grad_norm_ calls the first, under whichever name it was imported.
    with tap(nn.utils.clip_grad, "_clip_grads_with_norm_", by_norm), tap(nn.utils, "clip_grad_value_", by_value):
        yield


class Clipping:
    """The clipping of one optimizer's gradients."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._clips: list[Clip] = []  # the first since the last update, and the latest
        self._early = self._scaled = 0  # updates in a row

    def on_clip(self, locate: Callable[[], Place], limit: float, is_early: bool, is_scaled: bool) -> None:
        self._clips[1:] = [Clip(locate() if is_early or is_scaled else Place(), limit, is_early, is_scaled)]

    def on_update(self, step: int, had_passes: bool, scale: float) -> Iterator[Finding]:
        clips, self._clips = self._clips, []
        is_early = had_passes and bool(clips) and all(clip.is_early for clip in clips)
        scaled = next((clip for clip in clips if clip.is_scaled and clip.limit < scale / 100), None)
        self._early = self._early + 1 if is_early else 0
        self._scaled = self._scaled + 1 if scaled else 0
        began = step - self._patience + 1
        if self._early == self._patience:
            yield CLIPPED_BEFORE_BACKWARD.finding(
                "The gradients are clipped before backward has made them, and not between backward and "
                "optimizer.step(), so the updates are not clipped at all.",
                clips[0].place.where(),
                step=began,
                help="The order is backward, clip, step.",
            )
        if scaled and self._scaled == self._patience:
            yield CLIPPED_WHILE_SCALED.finding(
                f"The gradients are clipped to {scaled.limit:g} while the GradScaler still has them multiplied by "
                f"{scale:g}, so the true limit is {scaled.limit / scale:.2g}.",
                scaled.place.where(),
                step=began,
                evidence={"limit": scaled.limit, "scale": scale},
                help="Call scaler.unscale_(optimizer) before clipping.",
            )


def is_scaled(scaler: torch.amp.GradScaler | None, optimizer_ids: Iterable[int]) -> bool:
    """Whether the scaler has yet to unscale the gradients of an optimizer, which it may know by a wrapper."""
    if scaler is None:
        return False
    states = (scaler._per_optimizer_states.get(key) for key in optimizer_ids)
    return all(state is None or state["stage"] is OptState.READY for state in states)
