"""Calls an optimizer's `step`, without torch's label for the profiler where nothing would see that."""

from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# The wrapper that torch puts round every `step`. It runs the hooks, and its label takes a tenth of a very short step.
STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


def step_optimizer(optimizer: Any) -> None:
    """A wrapper is known by its code, since another one may have copied its attributes."""
    step = optimizer.step
    code = getattr(step, "__code__", None)
    if code and code.co_filename == lr_scheduler.__file__ and hasattr(optimizer, "_opt_called"):
        step = step.__wrapped__.__get__(optimizer)  # a scheduler's wrapper only notes that there has been a step
        code = step.__code__
    if code is STEP_WRAPPER and not _is_observed(step.__self__):
        step.__wrapped__(step.__self__)
    else:
        step()


def _is_observed(optimizer: Optimizer) -> bool:
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    hooks = own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(hooks) or torch.autograd._profiler_enabled()
