"""Records the script's first steps: where each computation with the weights begins, and each call of backward."""

import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from trainkit.analysis.operations import name_of
from trainkit.attach.script.arrivals import Arrivals
from trainkit.attach.script.calls import Call, Calls, backward_root, unobtrusive
from trainkit.attach.script.fetches import fetches_seen
from trainkit.attach.script.flow import Flow, read_by, tensors_of
from trainkit.attach.script.frames import Spot, has_graph, is_weight, script_frames, site_of, spot_of
from trainkit.attach.script.lines import Lines
from trainkit.attach.script.progress import Progress
from trainkit.attach.script.rounds import Pass, Randomness, Start
from trainkit.attach.script.updates import Updates
from trainkit.attach.script.weights import FirstState, weights_behind
from trainkit.engine import Step

DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
_MAX_STARTS = 256  # a recurrent loop begins a computation for each position
_MAX_SEARCHES = 4  # of all objects, which is slow
# These take a weight, and yet begin no computation with it. The list saves time, and need not be complete.
_NO_COMPUTATION = ("data", "set", "grad", "detach", "shape", "size", "numel", "device", "dtype", "requires_grad")


class Raised(NamedTuple):
    """The latest error of an operation or a module, whether or not the script has caught it."""

    error: Exception
    operation: str | None = None
    again: partial[Any] | None = None  # the operation with its arguments
    in_step: bool = False  # in the model, in what is computed from its output, or in backward
    validating: bool = False


class Recording(Calls):
    """`stop` ends the script where it is, with the error that it has raised, if any."""

    def __init__(self, seconds: float, on_model: Callable[[], None], stop: Callable[[Exception | None], NoReturn]):
        super().__init__()
        self.passes: list[Pass] = []
        self.flow, self.first, self.lines = Flow(), FirstState(), Lines(stop)
        self.progress = Progress(self.passes, self.lines, seconds)
        self.arrivals = Arrivals(self, self.flow, self.lines, self.progress)
        self.updates = Updates(self.first, self.passes, lambda each: self._stop_if(self.progress.on_update(each)))
        self.raised: Raised | None = None
        self.on_pass: Callable[[Pass, list[FrameType]], None] = lambda *_: None
        self._on_model, self._stop, self._pid, self._began = on_model, stop, os.getpid(), time.monotonic()
        self._called: dict[nn.Module, None] = {}  # since the last pass
        self._latest: nn.Module | None = None  # that was called, perhaps with gradients off
        self._starts: deque[Start] = deque(maxlen=_MAX_STARTS)
        self._starts_made, self._starts_before = 0, dict[Any, int]()  # and how many at each site's last pass
        self._origin, self._may_begin, self._in_step = 0, False, False  # of the call that is under way

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The mode itself is left to the caller to remove, since the script may be stopped from inside it."""
        with ExitStack() as exits:
            exits.enter_context(fetches_seen(self.arrivals))
            exits.enter_context(self.updates.listening())
            self.__enter__()
            exits.callback(self.release_modules)
            yield

    def unfinished(self, spots: list[Spot]) -> Pass:
        """What has happened since the last backward, as a pass that ends at these spots."""
        starts = self._starts_since(max(self._starts_before.values(), default=0))
        self._called = self._called or dict.fromkeys([self._latest] if self._latest is not None else [])
        found = Pass((), self.progress.epoch, {}, in_closure=False)
        latest = starts[-1].fetches[-1:] if starts else ()
        same_batch = (start for start in starts if latest and start.fetches and start.fetches[-1] is latest[0])
        self._add_details(found, spots, next(same_batch, starts[-1] if starts else None))
        return found

    def wants(self, args: Any) -> bool:
        """A script may make its data with a million operations, which have nothing to do with the weights."""
        self._in_step = False
        return self.flow.keeps_data or any(isinstance(each, Tensor) and each.requires_grad for each in args)

    def before(self, call: Call) -> Call:
        self._origin, self._may_begin, self._in_step = 0, False, False
        self._see(call)
        return call

    @unobtrusive
    def after(self, call: Call, result: Any) -> None:
        if self._may_begin and any(map(has_graph, tensors_of(result))):
            self._origin = self._start(call)
        if self._origin or call.module in self._called:
            self.updates.are_due = False
        self.flow.after(call, result, self._origin)

    def failed(self, error: Exception, operation: partial[Any] | None) -> None:
        if self.raised is None or self.raised.error is not error:
            name = name_of(operation.func) if operation else None
            self.raised = Raised(error, name, operation, self._in_step, not torch.is_grad_enabled())
            if self._in_step and self.progress.on_step_error():
                self._stop(error)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.backward and function is not torch.autograd.backward:
            return super().__torch_function__(function, types, args, kwargs)
        if os.getpid() != self._pid:  # a forked copy of the script, which would go on to train for real
            os._exit(1)
        self._on_model()
        try:
            with self.paused():
                loss = backward_root(*args, **(kwargs or {}))
                made = self._before_backward(loss)
                function(*args, **(kwargs or {}))
        except Exception as error:
            self.raised = Raised(error, "backward", in_step=True)
            raise
        if made is not None:
            self._after_backward(made, loss)
        return None

    @unobtrusive
    def _see(self, call: Call) -> None:
        inputs, module = read_by(call), call.module
        if module is None:
            uses_weights = call.site[1] not in _NO_COMPUTATION and any(map(is_weight, inputs))
        elif uses_weights := next(module.parameters(), None) is not None:
            self._on_model()
            self._latest = module
        self._in_step = (uses_weights and module is not None) or any(map(has_graph, inputs))
        trains = uses_weights and torch.is_grad_enabled()
        if trains:
            self.updates.undo_by_hand()
        if trains and module is not None:
            self._called[module] = None
            self.first.before_call(module)
            self._stop_if(self.progress.on_forward())
        self.flow.keeps_data = self.progress.wants_details and (trains or self.flow.keeps_data)
        self.flow.before(call, begins=trains)
        if trains and self.progress.wants_details and not any(map(has_graph, inputs)):
            # An operation may yet turn out to compute nothing. A module may raise, or draw random numbers.
            self._may_begin, self._origin = module is None, 0 if module is None else self._start(call)

    def _start(self, call: Call) -> int:
        """Returns its bit."""
        spots, fetches = self._spots(script_frames()), tuple(self.arrivals.fetches)
        self._starts.append(Start(self._starts_made, self.flow.tick, call, spots, Randomness(), fetches))
        self._starts_made += 1
        return 1 << self._starts[-1].number

    def _starts_since(self, number: int) -> list[Start]:
        return [start for start in self._starts if start.number >= number]

    @unobtrusive
    def _before_backward(self, loss: Tensor) -> Pass:
        site = site_of(map(spot_of, script_frames()))
        if site not in self._starts_before and len(self._starts_before) < _MAX_SEARCHES:
            self.first.find_objects()
        ticks = {each: each.last_epoch for each in self.first.schedulers if hasattr(each, "last_epoch")}
        made = Pass(site, 0, ticks, bool(self.updates.stepping), randomness=self.arrivals.randomness)
        made.loss, made.weights = self.updates.unscaled(loss).item(), weights_behind([loss])
        made.cleared = not any(weight.grad is not None and weight.grad.to_dense().any() for weight in made.weights[:4])
        made.in_trainkit = any(f.f_code is Step.backward.__code__ for f, _ in traceback.walk_stack(sys._getframe()))
        trainable = (weight for module in self._called for weight in module.parameters() if weight.requires_grad)
        self.first.keep([*filter(self._is_lasting, made.weights), *trainable], self._called)
        return made

    @unobtrusive
    def _after_backward(self, made: Pass, loss: Tensor) -> None:
        frames = script_frames()
        if self.progress.wants_details:
            origins, starts = self.flow.origins([loss]), self._starts_since(self._starts_before.get(made.site, 0))
            start = next((start for start in starts if origins >> start.number & 1), starts[-1] if starts else None)
            self._add_details(made, self._spots(frames), start)
        if self.passes and self.passes[-1].by_hand:
            self.progress.on_update(None)
        self.passes.append(made)
        self._called, self._starts_before[made.site], self.updates.are_due = {}, self._starts_made, True
        self.first.note_gradients(made.weights)
        self.first.restore_buffers()
        self.arrivals.on_pass()
        self.lines.guard_loop(frames)
        self.on_pass(made, frames)
        fetches = self.arrivals.fetches
        self._stop_if(self.progress.on_pass(fetches[-1].reading if fetches else None))

    def _add_details(self, made: Pass, spots: list[Spot], start: Start | None) -> None:
        made.spots, made.start, made.events, made.called = spots, start, self.flow.take(), list(self._called)
        made.tick, made.arrivals = self.flow.tick, list(self.arrivals.by_frame.values())
        made.modes = {part: part.training for module in self._called for part in module.modules()}
        made.autocast = {
            each: torch.get_autocast_dtype(each) for each in DEVICE_TYPES if torch.is_autocast_enabled(each)
        }

    def _is_lasting(self, weight: Tensor) -> bool:
        """Whether it is trained, and is not an input whose gradient the script asks for."""
        return isinstance(weight, nn.Parameter) or not self.passes or any(weight is w for w in self.passes[-1].weights)

    def _spots(self, frames: list[FrameType]) -> list[Spot]:
        return [spot_of(frame, self.flow.is_derived) for frame in frames]

    def _stop_if(self, is_time: bool) -> None:
        if is_time:
            self._stop(None)
