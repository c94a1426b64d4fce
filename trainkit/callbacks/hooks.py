"""Finds the hooks that callbacks have, and makes the Run that they are given."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from trainkit.analysis.objects import names_in
from trainkit.callbacks import Run
from trainkit.callbacks.outlets import Board, Outlet, log_scalars
from trainkit.findings import Code, Finding, SettingsError, nearest
from trainkit.storage.session import Session

HOOKS = ("on_start", "before_update", "on_step", "on_validation", "on_epoch_end", "on_end", "on_failure")
# A callback from before these were hooks may have methods of these names for its own use.
_ARGUMENTS = {"on_epoch_end": ("run",), "on_failure": ("run", "findings")}
_ELSEWHERE = {  # the names that other trainers give them
    **dict.fromkeys(("on_train_start", "on_train_begin", "on_fit_start"), "on_start"),
    **dict.fromkeys(("on_before_optimizer_step", "on_pre_optimizer_step"), "before_update"),
    **dict.fromkeys(("on_train_batch_end", "on_batch_end", "on_step_end"), "on_step"),
    **dict.fromkeys(("on_validation_end", "on_validation_epoch_end", "on_evaluate"), "on_validation"),
    **dict.fromkeys(("on_train_end", "on_fit_end"), "on_end"),
    "on_train_epoch_end": "on_epoch_end",
    "on_exception": "on_failure",
}

_TRAINERS = ("lightning", "pytorch_lightning", "transformers")
_LIST_OF_HOOKS = f"The hooks are {', '.join(HOOKS)}."

UNKNOWN_HOOK = Code(
    "unknown-hook",
    severity="warning",
    stage="training",
    means="a callback has a method that looks like a hook, but is none, so it is never called.",
    measured="its name starts with `on_` or `before_`; it takes a `run`, is close to a hook's name, or is another "
    "trainer's name for one; and no other method of the callback mentions it. `checks.strict` leaves it a warning.",
    fix="rename it.",
    limits="something outside the callback may call it, as another trainer would.",
    about_learning=False,
)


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
    return {hook: [getattr(c, hook) for c in callbacks if has_hook(c, hook)] for hook in HOOKS}


def has_hook(callback: Any, hook: str) -> bool:
    if hook not in _ARGUMENTS or not hasattr(callback, hook):
        return hasattr(callback, hook)
    try:
        inspect.signature(getattr(callback, hook)).bind(*_ARGUMENTS[hook])
    except (TypeError, ValueError):
        return False
    return hook not in _mentions(callback, ["on_step"])


def unknown_hooks(callbacks: Sequence[Any]) -> Iterator[Finding]:
    for callback in callbacks:
        # Those of a base class from Lightning or Transformers are only its empty defaults.
        owners = [callback, *(kind for kind in type(callback).__mro__ if not kind.__module__.startswith(_TRAINERS))]
        members = (getattr(owner, "__dict__", {}).items() for owner in owners)
        methods = dict.fromkeys(name for items in members for name, value in items if inspect.isfunction(value))
        for name in methods:
            if name.startswith(("on_", "before_")) and not (name in HOOKS and has_hook(callback, name)):
                mentioned = _mentions(callback, [other for other in methods if other != name])
                if name not in mentioned and (hint := _meant(callback, name)):
                    path = f"{type(callback).__name__}.{name}"
                    yield UNKNOWN_HOOK.finding(f"{path} is never called; {hint}", [path], help=_LIST_OF_HOOKS)


def _meant(callback: Any, name: str) -> str | None:
    """The hook that a method was probably meant to be, if any."""
    if name in _ARGUMENTS:
        return f"the hook takes ({', '.join(_ARGUMENTS[name])})."
    takes_run = list(inspect.signature(getattr(callback, name)).parameters)[:1] == ["run"]
    if name in _ELSEWHERE:  # a callback may serve two trainers
        return None if has_hook(callback, _ELSEWHERE[name]) and not takes_run else f"did you mean {_ELSEWHERE[name]}?"
    return nearest(name, HOOKS) if takes_run or difflib.get_close_matches(name, HOOKS, cutoff=0.8) else None


def _mentions(callback: Any, methods: Iterable[str]) -> set[str]:
    names: set[str] = set()
    for method in methods:
        with suppress(AttributeError):
            names.update(names_in(inspect.unwrap(getattr(callback, method)).__code__))
    return names


def may_change_gradients(callbacks: Sequence[Any]) -> bool:
    return any(hasattr(c, "before_update") and getattr(c, "changes_gradients", True) for c in callbacks)


def may_steer(callbacks: Sequence[Any], strict: bool) -> bool:
    """Whether a hook that runs in every step may stop the run or change it. The Babysitter only warns."""
    hooks = [getattr(c, hook) for c in callbacks for hook in ("before_update", "on_step") if has_hook(c, hook)]
    return any(strict or not is_babysitters(hook) for hook in hooks)


def is_babysitters(hook: Callable[..., None]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("trainkit.babysitter")


def make_run(session: Session) -> Run:
    program, progress = session.program, session.state.progress
    # A validation that is left over from before a resume belongs to the epoch that it ends.
    ends_epoch = progress.validation_due and not progress.position.batch
    outlets: list[Outlet] = [Board(session.metrics)] if session.metrics else []
    return Run(
        program.model,
        program.optimizer,
        session.config,
        session.run_dir,
        session.journal.report,
        partial(log_scalars, outlets),
        session.ranks,
        progress.step,
        progress.position.epoch + (not ends_epoch),
        *session.planned_steps(),
        stopping=progress.validation_due and progress.stopped,
        resumable=True,
        objects=program.forward_objects,
        _step=session.step,
        _outlets=outlets,
    )
