"""Follows a loop that is not ours: it finds the optimizers, sees each update, and applies the loop's rules.

`watch`, the callbacks for other trainers and `trainkit.check` all look through it.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainkit.analysis.places import Place
from trainkit.attach.clipping import Clipping, is_scaled, listening_to_clips
from trainkit.attach.epochs import Epochs
from trainkit.attach.mistakes import Mistakes, Sample, Wait
from trainkit.attach.passes import Passes
from trainkit.attach.scheduling import Scheduling
from trainkit.attach.stack import Stack
from trainkit.attach.validating import Validating
from trainkit.babysitter.callback import internal_error_finding
from trainkit.babysitter.records import trainable
from trainkit.engine import unwrap
from trainkit.findings import Finding, SettingsError, TrainingFailure
from trainkit.parallel.norms import total_norm

_MAX_PENDING_PASSES = 100  # backward passes that are kept for the next update
_MAX_SEARCHES = 8  # for schedulers, since each takes tens of milliseconds and a loop may make optimizers without end
_STEP = Optimizer.profile_hook_step(print).__code__  # of the wrapper that calls every optimizer's hooks


class Update(NamedTuple):
    optimizer: Optimizer
    loss: float | None  # summed over the backward passes since the gradients were cleared
    grad_norm: float
    grad_scale: float  # by which the gradients are still multiplied, if the optimizer unscales them itself


class Listener(Protocol):
    def before_update(self, update: Update) -> None: ...

    def after_update(self, update: Update) -> None: ...


class _Followed:
    """What is known of one optimizer. It does not keep the optimizer alive, since that may hold much memory."""

    def __init__(self, optimizer: Optimizer, passes: Passes, mistakes: Mistakes, clipping: Clipping) -> None:
        self.optimizer, self.passes, self.mistakes, self.clipping = ref(optimizer), passes, mistakes, clipping
        self.updates, self.wait = 0, Wait()
        self.scheduling: Scheduling | None = None
        self.scaler: torch.amp.GradScaler | None = None
        self.known_as = {id(optimizer)}  # to the scaler
        self.place = Place()  # of its first step
        self.listens_to_all = False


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
        self._followed: list[_Followed] = []
        self._has_strays = False  # whether an optimizer of other parameters was stepped
        self._searches = 0
        # Until some update has a gradient, the whole model is listened to.
        self._early: Passes | None = Passes(self._models, self.stack, self._on_pass)
        self._first_wait, self._sample, self._backward = Wait(), Sample(), Place()
        self._has_passed = self._is_fresh = False  # whether a backward pass came at all, and since the last update
        self._loaders = Epochs()
        self._validating = Validating(self._models, self._loaders, self.stack, self._safely)
        self._sees_calls = rules
        self._depth = 0  # of the calls of `step` that are under way
        self._update: Update | None = None  # that is under way
        self._given_codes: set[str] = set()
        self._exits, self._enabled = ExitStack(), True

    @property
    def updates(self) -> int:
        """The most that any one optimizer has made."""
        return max((each.updates for each in self._followed), default=0)

    def __enter__(self) -> Observer:
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        with ExitStack() as exits:
            exits.callback(self._stop_listening)
            for optimizer in self._given:
                exits.enter_context(optimizer.register_step_pre_hook(before))
                exits.enter_context(optimizer.register_step_post_hook(after))
            if not self._given:
                exits.enter_context(register_optimizer_step_pre_hook(before))
                exits.enter_context(register_optimizer_step_post_hook(after))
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
        if next(module.parameters(), None) is None or any(module is m for top in self._models for m in top.modules()):
            return
        module, _ = unwrap(module)
        inside = set(module.modules())
        self._models[:] = [*(model for model in self._models if model not in inside), module]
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
        for each in self._followed:
            held = _held(each.optimizer())
            # A generator is used up by now, and is most likely the whole model's.
            if clipped := set(held).intersection(parameters) if parameters or len(self._followed) > 1 else held:
                has_new = any(p.grad is not None for p in clipped) and (self._is_fresh or len(each.passes) > 0)
                each.clipping.on_clip(self.stack.place, limit, not has_new, is_scaled(each.scaler, each.known_as))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # One optimizer may step another, or its own parent class. If the last step has raised, none is under way.
        if self._depth and sum(frame.f_code is _STEP for frame in self.stack.frames()) > 1:
            self._depth += 1
            return None
        self._depth, self._update = 1, None
        if torch._C._current_graph_task_id() != -1:  # each parameter has its own, which steps inside backward
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._safely(self._begin_update, optimizer)
            return None

        def checked() -> Any:  # with a closure, as in Lightning, the gradients are not there before it ran
            loss = closure()
            if self._update is None:  # LBFGS calls it again
                self._safely(self._begin_update, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            update, self._update = self._update, None
            if update is not None:
                self._safely(self._end_update, update)

    def _begin_update(self, optimizer: Optimizer) -> None:
        if (followed := self._follow(optimizer)) is None:
            return
        early, held = self._early, _held(optimizer)
        source = followed.passes if early is None or len(followed.passes) else early
        # A GradScaler leaves skipping and unscaling to a fused optimizer, through these two attributes.
        overflow, grad_scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
        passes, (norm, skipped, grad_scale, loss_scale) = source.take(
            total_norm([p.grad for p in held if p.grad is not None]),
            0.0 if overflow is None else overflow,
            1.0 if grad_scale is None else grad_scale,
            self._loss_scale(followed),
        )
        if skipped:
            (self._first_wait if source is early else followed.wait).add(passes)
            self._without_update(source)
            return
        loss = source.loss / loss_scale if source.loss is not None and loss_scale else None
        if followed.wait.discarded and passes:  # the first pass of a long window was taken earlier
            passes[0] = passes[0]._replace(cleared=True)
        self._clear(followed)
        self._update = Update(optimizer, loss, norm / grad_scale, grad_scale)
        if self._listener is not None:
            self._listener.before_update(self._update)
        followed.updates, followed.wait = followed.updates + 1, Wait()
        mistakes = list(followed.mistakes.on_update(followed.updates, passes, norm, source is followed.passes))
        if self._has_rules:
            self._give(mistakes)
            self._give(self._apply_rules(followed, optimizer, bool(passes), loss_scale))
        self._move_hooks(followed, held, is_heard=source is followed.passes and bool(passes))

    def _apply_rules(self, followed: _Followed, optimizer: Optimizer, passed: bool, scale: float) -> Iterator[Finding]:
        step = followed.updates
        if step == 1:
            self._look_around(followed, optimizer)
        yield from followed.clipping.on_update(step, passed, scale)
        if followed.scheduling is not None:
            yield from followed.scheduling.on_update(optimizer, step, self.epochs)
        if followed is max(self._followed, key=lambda each: each.updates):
            yield from self._validating.on_update(step)

    def _end_update(self, update: Update) -> None:
        self._is_fresh = False
        for each in self._followed:
            if each.optimizer() is update.optimizer:
                self._clear(each)  # of the passes that a line search made during the update
        if self._listener is not None:
            self._listener.after_update(update)
        if self._sees_calls:
            self._validating.listen()

    def _clear(self, followed: _Followed) -> None:
        followed.passes.clear()
        if self._early is not None:
            self._early.clear()

    def _follow(self, optimizer: Optimizer) -> _Followed | None:
        for each in self._followed:
            if each.optimizer() is optimizer:
                return each
        held = set(_held(optimizer))
        owners = [model for model in self._models if not held.isdisjoint(model.parameters())]
        if not owners and self._model is not None and not self._given:
            self._has_strays = True
            return None
        for gone in [each for each in self._followed if each.optimizer() is None]:
            gone.passes.listen(())
            self._followed.remove(gone)
        passes, mistakes = Passes(owners, self.stack, self._on_pass), Mistakes(owners, self._sample, self._patience)
        self._followed.append(_Followed(optimizer, passes, mistakes, Clipping(self._patience)))
        return self._followed[-1]

    def _look_around(self, followed: _Followed, optimizer: Optimizer) -> None:
        """Nothing leads from an optimizer to its schedulers, or from a model to its compiled wrapper."""
        followed.place, self._searches = self.stack.place(), self._searches + 1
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

    def _move_hooks(self, followed: _Followed, held: list[Tensor], is_heard: bool) -> None:
        if not followed.mistakes.had_gradient:
            followed.passes.listen([p for p in held if p.requires_grad and not nn.parameter.is_lazy(p)])
            followed.listens_to_all = True
        elif followed.listens_to_all or not is_heard:
            followed.passes.listen_to_few(held)
            followed.listens_to_all = False
        if self._early is not None and followed.mistakes.had_gradient:
            self._early.listen(())
            self._early = None

    def _loss_scale(self, followed: _Followed) -> Tensor | float:
        """The scale of the GradScaler that is calling `step`, if one is."""
        for frame in self.stack.frames():
            if frame.f_code is torch.amp.GradScaler.step.__code__ and frame.f_locals["self"].is_enabled():
                followed.scaler = scaler = frame.f_locals["self"]
                followed.known_as.add(id(frame.f_locals["optimizer"]))
                return scaler._scale
        return 1.0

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
                has_line = any(part.rpartition(":")[2].isdigit() and ":" in part for part in finding.where)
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


def inner_optimizer(optimizer: Any) -> Optimizer:
    """Without Accelerate's and Lightning's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise SettingsError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    return optimizer


def instances_of(*kinds: type) -> list[Any]:
    # `isinstance` would ask each object for its `__class__`, which wakes lazy modules and proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _parts(model: nn.Module) -> list[nn.Module]:
    """A bare container is never called, and its own mode means nothing."""
    is_bare = type(model) in (nn.ModuleList, nn.ModuleDict)
    return [unwrap(part)[0] for part in model.children()] if is_bare else [model]


def _held(optimizer: Optimizer | None) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer is not None else []


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
