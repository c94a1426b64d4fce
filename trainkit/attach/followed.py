"""One optimizer of a foreign loop: the backward passes that reach it, and what the rules remember of it."""

from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from trainkit.analysis.places import Place
from trainkit.attach.clipping import Clipping, is_scaled
from trainkit.attach.mistakes import Mistakes, Wait
from trainkit.attach.passes import Pass, Passes
from trainkit.attach.scheduling import Scheduling
from trainkit.attach.stack import Stack
from trainkit.attach.steps import parameters_of
from trainkit.parallel.norms import total_norm


class Update(NamedTuple):
    optimizer: Optimizer
    passes: list[Pass]
    loss: float | None  # summed over the backward passes since the gradients were cleared
    grad_norm: float
    loss_scale: float  # a GradScaler's
    grad_scale: float  # by which the gradients are still multiplied, if the optimizer unscales them itself
    is_skipped: bool  # by such an optimizer, after an overflow


class Followed:
    """It does not keep the optimizer alive, since that may hold much memory."""

    def __init__(self, optimizer: Optimizer, stack: Stack, passes: Passes, mistakes: Mistakes, patience: int) -> None:
        self.optimizer, self._stack, self.passes = ref(optimizer), stack, passes
        self.mistakes, self.clipping, self.wait = mistakes, Clipping(patience), Wait()
        self.scheduling: Scheduling | None = None
        self.updates = 0
        self.place: Place = stack.place()  # of its first step
        self._scaler: torch.amp.GradScaler | None = None
        self._known_as = {id(optimizer)}  # to the scaler
        self._listens_to_all = False

    def measure(self, optimizer: Optimizer, source: Passes) -> Update:
        """The update that is about to be made, with one transfer from the accelerator. It takes `source`'s passes."""
        # A GradScaler leaves skipping and unscaling to a fused optimizer, through these two attributes.
        overflow, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
        passes, (norm, skipped, grad_scale, loss_scale) = source.take(
            total_norm([p.grad for p in parameters_of(optimizer) if p.grad is not None]),
            0.0 if overflow is None else overflow,
            1.0 if scale is None else scale,
            self._loss_scale(),
        )
        if self.wait.discarded and passes and not skipped:  # the first pass of a long window was taken earlier
            passes[0] = passes[0]._replace(cleared=True)
        loss = source.loss / loss_scale if source.loss is not None and loss_scale else None
        return Update(optimizer, passes, loss, norm / (grad_scale or 1), loss_scale, grad_scale, bool(skipped))

    def on_clip(self, parameters: set[Tensor] | None, limit: float, follows_pass: bool) -> None:
        """`parameters` is None for all. `follows_pass` is whether one has come since any optimizer's last update."""
        if clipped := [p for p in parameters_of(self.optimizer()) if parameters is None or p in parameters]:
            has_new = any(p.grad is not None for p in clipped) and (follows_pass or len(self.passes) > 0)
            self.clipping.on_clip(self._stack.place, limit, not has_new, is_scaled(self._scaler, self._known_as))

    def move_hooks(self, has_heard: bool) -> None:
        """`has_heard` is whether they saw a pass of this update."""
        held = parameters_of(self.optimizer())
        if not self.mistakes.had_gradient:
            self.passes.listen([p for p in held if p.requires_grad and not is_lazy(p)])
            self._listens_to_all = True
        elif self._listens_to_all or not has_heard:
            self.passes.listen_to_few(held)
            self._listens_to_all = False

    def _loss_scale(self) -> Tensor | float:
        """The scale of the GradScaler that is calling `step`, if one is."""
        step = torch.amp.GradScaler.step.__code__
        for frame in self._stack.frames():
            if frame.f_code is step and (scaler := frame.f_locals["self"]).is_enabled():
                self._scaler = scaler
                self._known_as.add(id(frame.f_locals["optimizer"]))
                return scaler._scale
        return 1.0
