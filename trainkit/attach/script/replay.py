"""Runs the statements of a cut on any batch, for their losses and for nothing else."""

import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_pre_hook

from trainkit.attach.script.calls import Call, Calls, Site, backward_root
from trainkit.attach.script.cuts import Cut, Trial
from trainkit.attach.script.fetches import fetches_repeated
from trainkit.attach.script.frames import Variable
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.weights import parameters_of
from trainkit.attach.taps import replaced


class BatchSkipped(Exception):
    """The script's loop went on without a backward pass, as it may for a short batch."""


class _Reached(BaseException):
    """Ends a replay at the script's backward. No `except Exception` of the script's can catch it."""


class Replay:
    def __init__(self, cut: Cut, recording: Recording) -> None:
        first, self._readings = recording.first, recording.arrivals.readings
        self.cut, self._first, base = cut, first, cut.trials[0]
        self.unfaithful: Exception | None = None  # raised by lines that preflight's batch has no part in
        self._autocast = base.round.passes[0].autocast
        held = (weight for optimizer in first.optimizers for weight in parameters_of(optimizer))
        self._weights = list(dict.fromkeys([*(w for each in base.round.passes for w in each.weights), *held]))
        for wrapper in first.modules:
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                wrapper.require_backward_grad_sync = False  # it would wait for a backward after each forward
        self.start_from(base)

    def start_from(self, trial: Trial, with_state: bool = False) -> None:
        """Puts the script back as it was in the first round, but with this one's modes, and perhaps its state."""
        state = [variable for variable in trial.spot.variables if variable.is_state and with_state]
        variables, self._modes = [*self.cut.trials[0].spot.variables, *state], trial.round.modes
        self.cut.body.restore(variables)
        own, body = {variable.name: variable for variable in variables if variable.namespace is None}, self.cut.body
        blanks = (name for name, variable in own.items() if variable.is_blank and name in body.inputs)
        changed = (*body.assigned, *self.cut.templates, *blanks)
        self._each_time = [own.get(name) or Variable(None, name, None) for name in changed]
        self._first.restore_buffers()
        self._first.restore_weights()
        for module, training in self._modes.items():
            module.training = training
        for weight in (weight for each in trial.round.passes for weight in each.weights):
            weight.requires_grad_()  # a GAN may freeze one network while the other trains

    def step_fn(self, first: int, last: int, factor: int) -> Callable[[nn.Module, Any], Tensor]:
        """For the sum of these passes' losses. The sandbox finds the script's objects through `script`."""
        script = self.cut.body.function

        def step(model: nn.Module, batch: Any) -> Tensor:
            # The script may refill a tensor after one backward, while ours has yet to run.
            copies = torch.autograd.graph.saved_tensors_hooks(_copy_of_data, lambda saved: saved)
            with copies if last - first > 1 else nullcontext():
                losses = self.losses(batch, last, script)[first:]
            total = sum(losses[1:], losses[0])
            return total if factor == 1 else total * factor

        return step

    def losses(self, batch: Any, count: int, script: Callable[[], Any], recorded: Trial | None = None) -> list[Tensor]:
        """Those of the first so many passes. With `recorded`, the random numbers and the buffers are that round's."""
        cut, found, undone = self.cut, list[Tensor](), 0

        def backward(*args: Any, **kwargs: Any) -> None:
            found.append(backward_root(*args, **kwargs))
            if len(found) >= count:
                raise _Reached
            if recorded is not None:
                self._first.restore_buffers()

        def undo(*_: Any) -> None:
            """The recording undid what the script did to the weights between two passes, such as clamping them."""
            nonlocal undone
            if undone < len(found):
                undone = len(found)
                self._first.restore_weights()

        cut.body.restore(self._each_time)
        for name, template in cut.templates.items():
            cut.body.set(name, template.of(batch))
        begin = recorded.randomness.restore if recorded else lambda: None
        begin()
        swaps = _Substitution(cut, batch, begin) if cut.first_call else None
        undoing = register_module_forward_pre_hook(undo) if recorded else nullcontext()
        try:
            with undoing, self._muted(backward), suppress(_Reached), swaps or nullcontext():
                script()
        except Exception as error:
            self.unfaithful = error if swaps is not None and not swaps.has_begun else self.unfaithful
            raise
        finally:
            cut.body.restore(self._each_time)  # or the script's variables would keep this graph alive
        if len(found) < count:
            raise BatchSkipped("the script's loop skips this batch")
        return found[:count]

    @contextmanager
    def _muted(self, backward: Callable[..., None]) -> Iterator[None]:
        """Preflight does the rest of the step, so whatever else the script does to the training is left undone."""
        with ExitStack() as exits:
            patches: dict[tuple[Any, str], Any] = {
                (Tensor, "backward"): backward,
                (torch.autograd, "backward"): backward,
                (GradScaler, "scale"): lambda scaler, outputs: outputs,
                (GradScaler, "step"): _nothing,
                (GradScaler, "update"): _nothing,
                (GradScaler, "unscale_"): _nothing,
            }
            if any(module.training != training for module, training in self._modes.items()):  # a check has set them
                patches[nn.Module, "train"] = lambda module, mode=True: module
            # Fabric refuses any backward that is not its own.
            for wrapper in {type(module) for module in self._modes if hasattr(type(module), "_register_backward_hook")}:
                patches[wrapper, "_register_backward_hook"] = lambda module, output: output
            for (owner, name), value in patches.items():
                exits.enter_context(patch.object(owner, name, value))
            for optimizer in self._first.optimizers:
                exits.enter_context(replaced(optimizer, "step", _only_closure))
            for scheduler in self._first.schedulers:
                exits.enter_context(replaced(scheduler, "step", _nothing))
            if self.cut.first_call is not None:  # what it fetches is then replaced by the batch's fields
                exits.enter_context(fetches_repeated(self._readings))
            for kind, dtype in self._autocast.items():
                exits.enter_context(torch.autocast(kind, dtype))
            exits.enter_context(self._training_state_kept())
            exits.enter_context(_silenced())
            yield

    @contextmanager
    def _training_state_kept(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._modes]
        groups = [(group, dict(group)) for optimizer in self._first.optimizers for group in optimizer.param_groups]
        with torch._C.DisableTorchFunction():
            weights = [(weight, weight.grad, weight.requires_grad) for weight in self._weights]
            for weight in self._weights:
                weight.grad = None  # so that the script's zero_grad does not spoil an accumulation
        try:
            yield
        finally:
            for module, training in modes:
                vars(module)["training"] = training
            for group, settings in groups:
                group.update(settings)
            with torch._C.DisableTorchFunction():
                for weight, grad, requires_grad in weights:
                    weight.requires_grad_(requires_grad).grad = grad


class _Substitution(Calls):
    """Gives calls the batch's fields in place of the data that the script has handed them."""

    def __init__(self, cut: Cut, batch: Any, on_first_call: Callable[[], None]) -> None:
        super().__init__()
        self.has_begun, self._first_call, self._on_first_call = False, cut.first_call, on_first_call
        self._counts = Counter[Site]()
        self._values: dict[tuple[Site, int], dict[Any, Any]] = {}
        fields = {part: part.of(batch) for part in set(cut.substitutes.values())}
        for use, part in cut.substitutes.items():
            self._values.setdefault((use.site, use.occurrence), {})[use.slot] = fields[part]

    def before(self, call: Call) -> Call:
        if not self.has_begun and call.site == self._first_call:
            self.has_begun = True
            self._on_first_call()
        if not self.has_begun:
            return call
        values = self._values.get((call.site, self._counts[call.site]))
        self._counts[call.site] += 1
        return call.with_values(values) if values else call


@contextmanager
def _silenced() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _copy_of_data(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.detach() if tensor.requires_grad else tensor.clone()


def _only_closure(closure: Callable[[], Any] | None = None) -> Any:
    return closure() if closure else None


def _nothing(*_: Any, **__: Any) -> None:
    pass
