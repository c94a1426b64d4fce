"""What the script's own loop has shown, and which checks it did not get far enough for."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainkit.attach.mistakes import MISSING_ZERO_GRAD
from trainkit.attach.observer import Observer
from trainkit.attach.script.frames import users_place
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import rounds_of
from trainkit.attach.script.weights import parameters_of
from trainkit.findings import Finding


def mistakes(seen: Iterable[Finding], recording: Recording, is_over: bool) -> Iterator[Finding]:
    """The observer cannot know that the script was stopped early, or that an update by hand was undone.

    `seen` is what it has found, and `is_over` whether the loop came to an end by itself.
    """
    has_begun = recording.passes or recording.progress.updates or is_over
    for finding in seen:
        is_true = finding.code != "missing-step" or _never_updates(recording, is_over)
        if is_true and finding.code != "other-optimizer" and has_begun:
            yield replace(finding, step=None)
    pairs = itertools.pairwise(recording.passes)
    after_updates = [after for before, after in pairs if before.by_hand and not before.stepped]
    if len(after_updates) > 2 and not any(each.cleared for each in after_updates):
        first, *others = rounds_of(recording.passes)[0].passes
        if not others:
            yield MISSING_ZERO_GRAD.finding(
                "The gradients are not cleared after an update, so each also applies those of all earlier steps.",
                users_place(first.spots).where(),
                help="Call model.zero_grad(), or zero each weight's grad, after the update.",
            )


def unreached(observer: Observer, recording: Recording, is_over: bool) -> dict[str, str]:
    """By check, why it was not made. The observer tells epochs only by a DataLoader, and updates by an optimizer."""
    reasons, progress = observer.unreached(), recording.progress
    if not recording.passes:
        return {}
    if progress.is_framework:
        return {"the loop's later epochs": "the loop is the trainer's own, and is stopped in its first"}
    if progress.epoch and "validation-in-train-mode" not in reasons:
        reasons.pop("training-in-eval-mode", None)
    if progress.updates and not observer.updates:
        reasons.pop("missing-zero-grad", None)
        rules = ("clipped-before-backward", "clipped-while-scaled", "training-in-eval-mode")
        reasons |= dict.fromkeys(rules, "no optimizer makes the update")
    if not progress.updates and not _never_updates(recording, is_over):
        reasons["missing-step"] = f"no update came in {len(recording.passes)} backward passes, which may accumulate"
    return reasons


def has_waiting_model(recording: Recording) -> bool:
    """Whether there is an optimizer for weights that a later loop, or a later epoch, is to train."""
    stepped = {optimizer for each in recording.passes for optimizer in each.stepped}
    updated = {weight for optimizer in stepped for weight in parameters_of(optimizer)}
    return bool(stepped) and any(updated.isdisjoint(parameters_of(each)) for each in recording.first.optimizers)


def _never_updates(recording: Recording, is_over: bool) -> bool:
    progress = recording.progress
    return not (progress.updates or progress.is_framework) and (is_over or progress.never_updates)
