"""Records the script's first steps, with each update undone."""

import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainkit.analysis.places import is_users
from trainkit.attach.script.calls import Call, Calls, backward_root
from trainkit.attach.script.fetches import Fetch, Reading, fetches_seen
from trainkit.attach.script.flow import Flow, read_by, tensors_of
from trainkit.attach.script.frames import Spot, name_of, position_of, script_frames, spot_of
from trainkit.attach.script.lines import Lines
from trainkit.attach.script.progress import Progress
from trainkit.attach.script.rounds import Arrival, Pass, Randomness, Start
from trainkit.attach.script.templates import parts_by_id, template_for
from trainkit.attach.script.weights import FirstState, parameters_of, weights_behind
from trainkit.attach.taps import tap
from trainkit.data import batches
from trainkit.engine import Step

_DETAILED_PASSES = 64  # later ones are only counted
_FIRST_BATCHES = 3
_MAX_STARTS = 256  # a recurrent loop begins a computation for each position
_MAX_SEARCHES = 4  # of all objects, which is slow
# These take a weight, and yet begin no computation with it. The list saves time, and need not be complete.
_NO_COMPUTATION = {
    "data",
    "set",
    "grad",
    "detach",
    "shape",
    "size",
    "ndim",
    "numel",
    "device",
    "dtype",
    "requires_grad",
}


class Raised(NamedTuple):
    """The latest error of an operation or a module, whether or not the script has caught it."""

    error: Exception
    operation: str | None = None
    arguments: Any = ()
    in_model: bool = False


class Recording(Calls):
    """`stop` ends the script where it is, with the error that it has raised, if any."""

    def __init__(self, seconds: float, on_model: Callable[[], None], stop: Callable[[Exception | None], NoReturn]):
        super().__init__()
        self.passes: list[Pass] = []
        self.readings: list[Reading] = []
        self.fetches: deque[Fetch] = deque(maxlen=3)
        self.flow, self.first, self.lines = Flow(), FirstState(), Lines(stop)
        self.progress = Progress(self.passes, self.lines, seconds)
        self.raised: Raised | None = None
        self.clip_norm: float | None = None
        self.has_scaler = False
        self.on_pass: Callable[[Pass, list[FrameType]], None] = lambda *_: None  # before each backward
        self._on_model, self._stop, self._pid = on_model, stop, os.getpid()
        self._live: deque[tuple[Fetch, Any]] = deque(maxlen=2)  # the latest batches, and their parts as handed out
        self._arrivals: dict[int, Arrival] = {}  # by frame, since the last pass
        self._called: dict[nn.Module, None] = {}  # likewise
        self._starts: deque[Start] = deque(maxlen=_MAX_STARTS)
        self._starts_made, self._starts_before = 0, dict[Any, int]()  # and how many at each site's last pass
        self._beginning: Start | None = None
        self._scaled: tuple[Any, Any] = (None, None)  # a GradScaler's result, and the loss that it was given
        self._stepping: list[Optimizer] = []
        self._may_have_moved = False
        self._began, self._randomness = time.monotonic(), Randomness()  # at the last fetch or backward

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The mode itself is left to the caller to remove, since the script may be stopped from inside it."""
        with ExitStack() as exits:
            exits.enter_context(fetches_seen(self))
            exits.enter_context(register_optimizer_step_pre_hook(self._before_step))
            exits.enter_context(register_optimizer_step_post_hook(self._after_step))
            exits.enter_context(tap(torch.amp.GradScaler, "scale", self._on_scale))
            exits.enter_context(tap(nn.utils.clip_grad, "_clip_grads_with_norm_", self._on_clip))
            exits.callback(self.lines.close)
            self.__enter__()
            exits.callback(self.release_modules)
            yield

    def unfinished(self, spots: list[Spot]) -> Pass:
        """What has happened since the last backward, as a pass that ends at these spots."""
        recent = [start for start in self._starts if start.number >= max(self._starts_before.values(), default=0)]
        shared = [start for start in recent if start.spots and any(spot.same_frame_in(spots) for spot in start.spots)]
        last_fetch = shared[-1].fetches[-1:] if shared else ()
        same_batch = [start for start in shared if last_fetch and start.fetches[-1:][0] is last_fetch[0]]
        found = Pass((), self.progress.epoch, {}, in_closure=False)
        self._add_details(found, spots, (same_batch or shared[-1:] or [None])[0])
        return found

    # What the script's loaders do.

    def on_reading(self, reading: Reading) -> None:
        reading.passes_before = len(self.passes)
        if self.passes and not any(reading.loader is earlier.loader for earlier in self.readings if earlier.name):
            reading.name = name_of(reading.loader, self._spots(script_frames()))
        self.readings.append(reading)

    def has_seen_enough_of(self, reading: Reading) -> bool:
        return self.progress.has_seen_enough_of(reading)

    def on_cut(self, reading: Reading) -> None:
        self.progress.has_cut = True

    def on_fetch(self, fetch: Fetch | None) -> None:
        if fetch is not None:
            fetch.reading.passes_after = len(self.passes)
            with self._unseen():
                kept = (
                    fetch._replace(data=batches.clone(fetch.data)) if self._is_detailed else fetch._replace(data=None)
                )
            self.fetches.append(kept)
            fetch.reading.first_batches += (
                [kept.data] if fetch.reading.count <= _FIRST_BATCHES and self._is_detailed else []
            )
            self._live.append((kept, parts_by_id(fetch.data)))
        if self._is_detailed:
            self._randomness = Randomness()
            frames = [frame for frame in script_frames() if is_users(frame.f_code.co_filename)]
            self.lines.after_statement(frames, self._on_arrival)

    def _on_arrival(self, frame: FrameType) -> None:
        with self._unseen():
            spot = spot_of(frame, self.flow.is_derived)
            for fetch, parts in reversed(self._live):  # a wrapper that reads ahead hands out the one before the last
                found = {name: template_for(value, parts) for name, value in spot.locals.items()}
                if templates := {name: template for name, template in found.items() if template}:
                    self._arrivals[spot.frame] = Arrival(spot, Randomness(), fetch, templates)
                    return

    # What it computes.

    def before(self, call: Call) -> Call:
        self._beginning, inputs = None, read_by(call)
        if call.module is not None and next(call.module.parameters(), None) is not None:
            self._on_model()
            uses_weights = True
        else:
            uses_weights = call.module is None and any(t.requires_grad and t.grad_fn is None for t in inputs)
            uses_weights = uses_weights and call.site[1] not in _NO_COMPUTATION
        trains = uses_weights and torch.is_grad_enabled()
        if trains:
            self.undo_updates_by_hand()
            self.flow.keeps_data = self._is_detailed
            self._stop_if(self.progress.on_forward())
        if trains and call.module is not None:
            self._called[call.module] = None
            self.first.before_call(call.module)
        self.flow.before(call, begins=trains)
        if trains and self._is_detailed and not any(tensor.grad_fn is not None for tensor in inputs):
            self._beginning = self._start(call)
        return call

    def after(self, call: Call, result: Any) -> None:
        start, self._beginning = self._beginning, None
        if start and call.module is None and not any(tensor.grad_fn is not None for tensor in tensors_of(result)):
            self._starts.pop()
            start = None
        self._may_have_moved &= start is None and call.module not in self._called
        self.flow.after(call, result, 1 << start.number if start else 0)

    def failed(self, error: Exception, operation: str | None, arguments: Any) -> None:
        if self.raised is None or self.raised.error is not error:
            self.raised = Raised(error, operation, arguments)
        if operation is None:
            self.raised = self.raised._replace(in_model=True)
            if self.progress.on_model_error():
                self._stop(error)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.backward and function is not torch.autograd.backward:
            return super().__torch_function__(function, types, args, kwargs)
        if os.getpid() != self._pid:  # a forked copy of the script, which would go on to train for real
            os._exit(1)
        made, frames = self._before_backward(backward_root(*args, **(kwargs or {})))
        self.depth += 1
        try:
            function(*args, **(kwargs or {}))
        except Exception as error:
            self.passes.pop()
            self._put_back(made)
            self.raised = Raised(error, "backward", in_model=True)
            raise
        finally:
            self.depth -= 1
        self._starts_before[made.site] = self._starts_made
        self.first.note_gradients(made.weights)
        self.first.restore_buffers()
        self._may_have_moved, self._randomness = True, Randomness()
        self.lines.guard_loop(frames)
        self._stop_if(self.progress.on_pass(self.fetches[-1].reading if self.fetches else None))
        return None

    def _start(self, call: Call) -> Start:
        spots = self._spots(script_frames())
        self._starts.append(Start(self._starts_made, self.flow.tick, call, spots, Randomness(), tuple(self.fetches)))
        self._starts_made += 1
        return self._starts[-1]

    def _before_backward(self, loss: Tensor) -> tuple[Pass, list[FrameType]]:
        self._on_model()
        frames, scaled = script_frames(), self._scaled
        site, self._scaled = tuple(map(position_of, frames)), (None, None)
        if site not in self._starts_before and len(self._starts_before) < _MAX_SEARCHES:
            self.first.find_objects()
        ticks = {
            scheduler: scheduler.last_epoch for scheduler in self.first.schedulers if hasattr(scheduler, "last_epoch")
        }
        made = Pass(site, 0, ticks, bool(self._stepping), randomness=self._randomness, in_trainkit=_is_in_trainer())
        made.loss, made.weights = (scaled[1] if scaled[0] is loss else loss).item(), weights_behind([loss])
        made.cleared = not any(weight.grad is not None and weight.grad.to_dense().any() for weight in made.weights[:4])
        trainable = (weight for module in self._called for weight in module.parameters() if weight.requires_grad)
        self.first.keep([*(weight for weight in made.weights if self._is_lasting(weight)), *trainable], self._called)
        if self._is_detailed:
            origins, oldest = self.flow.origins([loss]), self._starts_before.get(site, 0)
            recent = [start for start in self._starts if start.number >= oldest]
            start = next((start for start in recent if origins >> start.number & 1), recent[-1] if recent else None)
            self._add_details(made, self._spots(frames), start)
        self._called = {}
        if self.passes and self.passes[-1].by_hand:
            self.progress.on_update(None)
        self.passes.append(made)
        self.on_pass(made, frames)
        return made, frames

    def _add_details(self, made: Pass, spots: list[Spot], start: Start | None) -> None:
        made.spots, made.start, made.events, made.called = spots, start, self.flow.take(), list(self._called)
        made.arrivals, self._arrivals = list(self._arrivals.values()), {}
        made.modes = {part: part.training for module in self._called for part in module.modules()}
        kinds = ("cpu", "cuda", "mps", "xpu")
        made.autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}

    def _put_back(self, made: Pass) -> None:
        """A backward that raises leaves its pass unfinished."""
        self._called = dict.fromkeys(made.called)
        self._arrivals = {arrival.spot.frame: arrival for arrival in made.arrivals}
        self.flow.put_back(made.events)

    def _is_lasting(self, weight: Tensor) -> bool:
        """Whether it is trained, and is not an input whose gradient the script asks for."""
        return isinstance(weight, nn.Parameter) or not self.passes or any(weight is w for w in self.passes[-1].weights)

    # How it updates.

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        with self._unseen():
            if not self._stepping:
                self.first.keep_optimizer(optimizer)
                self.first.keep(weight for weight in parameters_of(optimizer) if weight.requires_grad and self.passes)
            self._stepping.append(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.pop()
        if self._stepping:  # one optimizer may step another
            return
        with self._unseen():
            self.first.undo_update(optimizer)
        if self.passes:
            self.passes[-1].stepped.append(optimizer)
        self._stop_if(self.progress.on_update(optimizer))

    def undo_updates_by_hand(self) -> None:
        if self.passes and self._may_have_moved and self.first.undo_updates_by_hand(count=not self._stepping):
            self.passes[-1].by_hand = True

    def _on_scale(self, result: Any, scaler: Any, outputs: Any) -> None:
        self._scaled, self.has_scaler = (result, outputs), scaler.is_enabled()

    def _on_clip(self, _: Any, parameters: Any, max_norm: Any, *rest: Any, **keywords: Any) -> None:
        if self._may_have_moved and not self.passes[-1].stepped and 0 < float(max_norm) < float("inf"):
            self.clip_norm = float(max_norm)

    @property
    def _is_detailed(self) -> bool:
        return len(self.passes) < _DETAILED_PASSES

    def _spots(self, frames: list[FrameType]) -> list[Spot]:
        with self._unseen():
            return [spot_of(frame, self.flow.is_derived) for frame in frames]

    def _unseen(self) -> Any:
        return torch._C.DisableTorchFunction()

    def _stop_if(self, is_time: bool) -> None:
        if is_time:
            self._stop(None)


def _is_in_trainer() -> bool:
    return any(frame.f_code is Step.backward.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))
