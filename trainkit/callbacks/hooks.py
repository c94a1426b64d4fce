"""Finds the hooks that callbacks have, and makes the Run that they are given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trainkit.callbacks import Run
from trainkit.findings import SettingsError, nearest
from trainkit.storage.session import Session

HOOKS = ("on_start", "before_update", "on_step", "on_validation", "on_end")


def as_tuple(callbacks: Any) -> tuple[Any, ...]:
    if callbacks is not None and not isinstance(callbacks, Iterable):
        raise SettingsError(f"callbacks must be a list, not a lone {type(callbacks).__name__}")
    return tuple(callbacks or ())


def collect_hooks(callbacks: Sequence[Any]) -> dict[str, list[Callable[..., None]]]:
    for callback in callbacks:
        name = getattr(callback, "__name__", type(callback).__name__)
        if isinstance(callback, type):
            raise SettingsError(f"the callback {name} is a class; pass {name}() instead")
        if not any(hasattr(callback, hook) for hook in (*HOOKS, "state_dict")):
            strays = [attribute for attribute in dir(callback) if attribute.startswith("on_")]
            hint = f"; for {strays[0]}, {nearest(strays[0], HOOKS)}" if strays else ""
            raise SettingsError(f"the callback {name} has none of the hooks {', '.join(HOOKS)}{hint}")
    return {hook: [getattr(c, hook) for c in callbacks if hasattr(c, hook)] for hook in HOOKS}


def may_change_gradients(callbacks: Sequence[Any]) -> bool:
    return any(hasattr(c, "before_update") and getattr(c, "changes_gradients", True) for c in callbacks)


def make_run(session: Session) -> Run:
    program, progress = session.program, session.state.progress
    # A validation that is left over from before a resume belongs to the epoch that it ends.
    ends_epoch = progress.validation_due and not progress.position.batch
    return Run(
        program.model,
        program.optimizer,
        session.config,
        session.run_dir,
        session.journal.report,
        session.metrics.scalars if session.metrics else lambda values, step: None,
        session.ranks,
        progress.step,
        progress.position.epoch + (not ends_epoch),
        *session.planned_steps(),
        stopping=progress.validation_due and progress.stopped,
        resumable=True,
        objects=program.forward_objects,
        _step=session.step,
    )
