"""Follows a loop that is not ours: it finds the optimizers, sees each update, and applies the loop's rules.

`watch`, the callbacks for other trainers and `trainkit.check` all look through it.
"""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit.analysis.places import Place
from trainkit.attach.clipping import listening_to_clips
from trainkit.attach.epochs import Epochs
from trainkit.attach.followed import Followed, Update
from trainkit.attach.mistakes import Mistakes, Sample, Wait
from trainkit.attach.passes import Passes
from trainkit.attach.scheduling import Scheduling
from trainkit.attach.stack import Stack
from trainkit.attach.steps import Steps, parameters_of
from trainkit.attach.validating import Validating
from trainkit.babysitter.callback import internal_error_finding
from trainkit.babysitter.records import trainable
from trainkit.engine import unwrap
from trainkit.findings import Finding, TrainingFailure

_MAX_PENDING_PASSES = 100  # backward passes that are kept for the next update
_MAX_SEARCHES = 8  # for schedulers, since each takes tens of milliseconds and a loop may make optimizers without end


class Listener(Protocol):
    def before_update(self, update: Update) -> None: ...

    def after_update(self, update: Update) -> None: ...


class Observer:
    """A context manager. With no model it follows every outermost module that is called, and every optimizer.

    `brief` is for a loop that will be cut short: a mistake then counts when it is made twice in a row, not three times.
    Without `rules`, only `listener` is served, and a loop whose updates are all skipped is still reported.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        *,
        report: Callable[[Finding], None],
        listener: Listener | None = None,
        brief: bool = False,
        rules: bool = True,
    ) -> None:
        self.epochs: int | None = None  # that the loop plans
        self.stack = Stack()
        self._model, self._given, self._listener, self._report = model, optimizers, listener, report
        self._patience, self._has_rules = 2 if brief else 3, rules
        self._models = _parts(model) if model is not None else []  # the rules share this list
        self._modules: set[nn.Module] = set()  # of the models that were discovered
        self._followed: list[Followed] = []
        self._has_strays = False  # whether an optimizer of other parameters was stepped
        self._searches = 0
        # Until some update has a gradient, the whole model is listened to.
        self._early: Passes | None = Passes(self._models, self.stack, self._on_pass)
        self._first_wait, self._sample, self._backward = Wait(), Sample(), Place()
        self._has_passed = self._is_fresh = False  # whether a backward pass came at all, and since the last update
        self._loaders = Epochs()
        self._validating = Validating(self._models, self._loaders, self.stack, self._safely)
        self._sees_calls = rules
        self._update: tuple[Followed, Update] | None = None  # that is under way
        self._given_codes: set[str] = set()
        self._exits, self._enabled = ExitStack(), True

    @property
    def updates(self) -> int:
        """The most that any one optimizer has made."""
        return max((each.updates for each in self._followed), default=0)

    def __enter__(self) -> Observer:
        with ExitStack() as exits:
            exits.callback(self._stop_listening)
            before, after = partial(self._safely, self._begin_update), partial(self._safely, self._end_update)
            exits.enter_context(Steps(self.stack, before, after).listening(self._given))
            if self._model is None:
                exits.enter_context(register_module_forward_pre_hook(partial(self._safely, self._discover)))
            if self._has_rules:
                exits.enter_context(self._loaders.listening())
                exits.enter_context(listening_to_clips(partial(self._safely, self._on_clip)))
            self._graphs = _compiled_graphs()
            self._safely(self._listen_early)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Removes every hook."""
        self._exits.close()

    def finish(self) -> None:
        """Gives the verdicts that need the loop to have ended."""
        self._safely(self._finish)

    def unreached(self) -> dict[str, str]:
        """The rules that have not seen enough to decide, each with the reason."""
        reasons = {}
        if self.updates <= self._patience:
            few = f"it needs {self._patience + 1} updates, and the loop made {self.updates}"
            reasons = dict.fromkeys(("missing-zero-grad", "clipped-before-backward", "clipped-while-scaled"), few)
        if not self._validating.is_decided:
            reasons["validation-in-train-mode"] = "no validation was seen"
        if self._loaders.number < 2 and self._validating.matters:
            reasons["training-in-eval-mode"] = "no second epoch was seen, which might begin in eval mode"
        pending = {code for each in self._followed if each.scheduling for code in each.scheduling.open}
        for code in sorted(pending):
            knows_length = code == "scheduler-never-stepped" or self.epochs
            reasons[code] = "no second epoch was seen" if knows_length else "the number of epochs is not known"
        return {code: reason for code, reason in reasons.items() if code not in self._given_codes}

    def _parameters(self) -> list[Tensor]:
        return list(trainable(nn.ModuleList(self._models), *self._given).values())

    def _discover(self, module: nn.Module, inputs: Any) -> None:
        if module in self._modules or next(module.parameters(), None) is None:
            return
        inside, (model, _) = set(module.modules()), unwrap(module)
        self._modules |= inside
        self._models[:] = [*(other for other in self._models if other not in inside), model]
        self._listen_early()

    def _listen_early(self) -> None:
        if self._early is not None:
            self._early.listen(self._parameters())

    def _stop_listening(self) -> None:
        self._validating.stop()
        for passes in (self._early, *(each.passes for each in self._followed)):
            if passes is not None:
                passes.listen(())

    def _on_pass(self, passes: Passes) -> None:
        self._is_fresh = True
        self._loaders.on_pass()
        self._validating.stop()
        if not self._has_passed:
            self._has_passed, self._backward = True, self.stack.place()
            self._safely(self._sample.take, self._parameters())
        if len(passes) >= _MAX_PENDING_PASSES:
            self._safely(self._without_update, passes)

    def _without_update(self, passes: Passes, ended: bool = False) -> None:
        owner = next((each for each in self._followed if each.passes is passes), None)
        if owner is None:
            passes.listen_to_few(self._parameters())
        wait = owner.wait if owner else self._first_wait
        wait.add(passes.take()[0])
        if wait.passes and (ended or wait.is_too_long) and (owner or not self.updates):
            step, sample = (owner.updates + 1, None) if owner else (1, self._sample)
            variables = {"model": self._model} | self.stack.variables()
            self._give(wait.explain(step, variables, sample, self._has_strays), self._backward)

    def _on_clip(self, parameters: list[Tensor], limit: float) -> None:
        # A generator may be used up by now. With one optimizer, it held that one's parameters.
        clipped = set(parameters) if parameters or len(self._followed) > 1 else None
        for each in self._followed:
            each.on_clip(clipped, limit, self._is_fresh)

    def _begin_update(self, optimizer: Optimizer) -> None:
        self._update = None
        if (followed := self._follow(optimizer)) is None:
            return
        source = followed.passes if self._early is None or len(followed.passes) else self._early
        update, are_own = followed.measure(optimizer, source), source is followed.passes
        if update.is_skipped:
            (followed.wait if are_own else self._first_wait).add(update.passes)
            self._without_update(source)
            return
        self._clear(followed)
        if self._listener is not None:
            self._listener.before_update(update)
        self._update = followed, update
        followed.updates, followed.wait = followed.updates + 1, Wait()
        mistakes = list(followed.mistakes.on_update(followed.updates, update.passes, update.grad_norm, are_own))
        if self._has_rules:
            self._give(mistakes)
            self._give(self._apply_rules(followed, update))
        followed.move_hooks(has_heard=are_own and bool(update.passes))
        if self._early is not None and followed.mistakes.had_gradient:
            self._early.listen(())
            self._early = None
        elif self._early is not None and followed.updates == _MAX_PENDING_PASSES:
            self._early.listen_to_few(self._parameters())

    def _apply_rules(self, followed: Followed, update: Update) -> Iterator[Finding]:
        step = followed.updates
        if step == 1:
            self._look_around(followed, update.optimizer)
        yield from followed.clipping.on_update(step, bool(update.passes), update.loss_scale)
        if followed.scheduling is not None:
            yield from followed.scheduling.on_update(update.optimizer, step, self.epochs)
        if followed is max(self._followed, key=lambda each: each.updates):
            yield from self._validating.on_update(step)

    def _end_update(self) -> None:
        if self._update is None:
            return
        (followed, update), self._update, self._is_fresh = self._update, None, False
        self._clear(followed)  # of the passes that a line search made during the update
        if self._listener is not None:
            self._listener.after_update(update)
        if self._sees_calls:
            self._validating.listen()

    def _clear(self, followed: Followed) -> None:
        followed.passes.clear()
        if self._early is not None:
            self._early.clear()

    def _follow(self, optimizer: Optimizer) -> Followed | None:
        for each in self._followed:
            if each.optimizer() is optimizer:
                return each
        held = set(parameters_of(optimizer))
        owners = [model for model in self._models if not held.isdisjoint(model.parameters())]
        if not owners and self._model is not None and not self._given:
            self._has_strays = True
            return None
        for gone in [each for each in self._followed if each.optimizer() is None]:
            gone.passes.listen(())
            self._followed.remove(gone)
        passes, mistakes = Passes(owners, self.stack, self._on_pass), Mistakes(owners, self._sample, self._patience)
        self._followed.append(Followed(optimizer, self.stack, passes, mistakes, self._patience))
        return self._followed[-1]

    def _look_around(self, followed: Followed, optimizer: Optimizer) -> None:
        """Nothing leads from an optimizer to its schedulers, or from a model to its compiled wrapper."""
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            return
        found = instances_of(LRScheduler, torch._dynamo.OptimizedModule)
        if self._model is not None:  # a hook on modules would make them compile again
            inside = {module for model in self._models for module in model.modules()}
            is_wrapped = any(getattr(each, "_orig_mod", None) in inside for each in found)
            self._sees_calls &= not is_wrapped and _compiled_graphs() == self._graphs
        if "backward" in self._backward.source:  # or else a library runs the loop, and steps the schedulers
            self.epochs = self.epochs or self.stack.planned_epochs()
            schedulers = [each for each in found if isinstance(each, LRScheduler)]
            followed.scheduling = Scheduling(optimizer, schedulers, self._loaders, self.stack)

    def _finish(self) -> None:
        for passes in (self._early, *(each.passes for each in self._followed)):
            if passes is not None:
                self._without_update(passes, ended=True)
        for each in self._followed if self._has_rules else ():
            if each.updates and (self._early is not None or len(self._followed) == 1):
                self._give(each.mistakes.on_end(each.updates), each.place)
            if each.scheduling is not None:
                self._give(each.scheduling.on_end(each.updates))
        self._give(self._validating.on_end(self.updates))

    def _give(self, findings: Iterable[Finding], place: Place | None = None) -> None:
        """Each code once. A finding with no line of its own gets `place`, or the one that is running."""
        for finding in findings:
            if finding.code not in self._given_codes:
                self._given_codes.add(finding.code)
                has_line = any(re.search(r":\d+$", part) for part in finding.where)
                line = [] if has_line else (place or self.stack.place()).where()
                self._report(replace(finding, where=[*finding.where, *line]))

    def _safely(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._enabled:
                work(*arguments)
        except TrainingFailure:
            raise
        except Exception as error:
            self._enabled = False
            self._validating.stop()
            self._report(internal_error_finding(self.updates, error))


def instances_of(*kinds: type) -> list[Any]:
    """All that exist. `isinstance` would ask each object for its `__class__`, which is slow and wakes proxies."""
    wanted, pending = set[type](), list(kinds)
    while pending:
        wanted.add(kind := pending.pop())
        pending += kind.__subclasses__()
    everything, ids = gc.get_objects(), set(map(id, wanted))
    return list(compress(everything, map(ids.__contains__, map(id, map(type, everything)))))


def _parts(model: nn.Module) -> list[nn.Module]:
    """A bare container is never called, and its own mode means nothing."""
    is_bare = type(model) in (nn.ModuleList, nn.ModuleDict)
    return [unwrap(part)[0] for part in model.children()] if is_bare else [model]


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
