"""Seeds the generators between hooks, so that callbacks and optimizers draw alike on all ranks, and on a resume."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trainkit.callbacks import Run, shard_reads
from trainkit.callbacks.hooks import HOOKS, collect_hooks, has_hook, is_babysitters
from trainkit.data import reseed
from trainkit.engine import Step, numbered


def seeded_hooks(callbacks: Sequence[Any], step: Step) -> dict[str, list[Callable[..., None]]]:
    """The callbacks' hooks, with a hook that seeds before each. What one draws on one rank then shifts no other's."""
    hooks = collect_hooks(callbacks)
    if step.strategy.ranks.is_alone:  # the last batch's seed already determines what is drawn
        return hooks
    # With a sharded model, a rank may wait in a user's hook for one that has left its own.
    own = [step.strategy.shards > 1 and not all(map(is_babysitters, hooks[hook])) for hook in HOOKS]
    may_wait = step.strategy.ranks.greatest(*own) if step.strategy.shards > 1 else own
    for hook, waits in zip(HOOKS, may_wait, strict=True):
        hooks[hook], ending = [], [partial(shard_reads.end_hooks, step)] if waits and hook != "on_failure" else []
        # By name and not by position, since some may be on the main rank only.
        for name, callback in numbered((type(c).__name__, c) for c in callbacks if has_hook(c, hook)).items():
            method = getattr(callback, hook)
            if is_babysitters(method):  # which has collectives of its own
                hooks[hook] += ending
            elif step.strategy.shards > 1:
                method = shard_reads.watched(method, step)
            hooks[hook] += [partial(_seed, step, f"{hook}/{name}", hook != "on_start"), method]
        hooks[hook] += ending
    hooks["before_update"].append(partial(_seed, step, "train/update", True))  # for optimizers and schedulers
    return hooks


def _seed(step: Step, purpose: str, by_step: bool, run: Run, *_: Any) -> None:
    """`on_start` is not seeded by the step, so that a resume draws again what the first start drew."""
    reseed(step.seed, purpose, 0, run.step if by_step else 0, step.device)
