"""Sees each update of the script's, by an optimizer or by hand, and undoes it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainkit.attach.script.calls import unobtrusive
from trainkit.attach.script.rounds import Pass
from trainkit.attach.script.weights import FirstState, parameters_of
from trainkit.attach.taps import tap


class Updates:
    def __init__(self, first: FirstState, passes: list[Pass], on_update: Callable[[Optimizer], None]) -> None:
        self.clip_norm: float | None = None
        self.has_scaler = False
        self.are_due = False  # from a backward pass until the next computation
        self.stepping: list[Optimizer] = []  # one optimizer may step another
        self._first, self._passes, self._on_update = first, passes, on_update
        self._scaled: tuple[Any, Any] = (None, None)  # a GradScaler's result, and the loss that it was given

    @contextmanager
    def listening(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            tap(torch.amp.GradScaler, "scale", self._on_scale),
            tap(nn.utils.clip_grad, "_clip_grads_with_norm_", self._on_clip),
        ):
            yield

    def unscaled(self, loss: Tensor) -> Tensor:
        (scaled, plain), self._scaled = self._scaled, (None, None)
        return plain if scaled is loss else loss

    def undo_by_hand(self) -> None:
        if self.are_due and self._first.undo_updates_by_hand(count=not self.stepping):
            self._passes[-1].by_hand = True

    @unobtrusive
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.stepping.append(optimizer)
        self._first.keep_optimizer(optimizer)
        if self._passes:
            self._first.keep(weight for weight in parameters_of(optimizer) if weight.requires_grad)

    @unobtrusive
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.stepping.pop()
        if not self.stepping:
            self._first.undo_update(optimizer)
            if self._passes:
                self._passes[-1].stepped.append(optimizer)
            self._on_update(optimizer)

    def _on_scale(self, result: Any, scaler: Any, outputs: Any) -> None:
        self._scaled, self.has_scaler = (result, outputs), scaler.is_enabled()

    @unobtrusive
    def _on_clip(self, _: Any, parameters: Any, max_norm: Any, *rest: Any, **keywords: Any) -> None:
        if self.are_due and not self._passes[-1].stepped and 0 < float(max_norm) < math.inf:
            self.clip_norm = float(max_norm)
