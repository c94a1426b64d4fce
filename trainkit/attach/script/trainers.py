"""The step of a script that leaves its loop to Lightning's Trainer or to Transformers'."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from trainkit.attach.frameworks import Adapted, Unsupported, adapt, span_of
from trainkit.attach.script import Refusal, parts
from trainkit.attach.script.proof import agree, mismatch
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Round
from trainkit.attach.script.templates import is_equal
from trainkit.config import Config
from trainkit.findings import first_line
from trainkit.preflight.rates import Span

_ITEMS = "num_items_in_batch"  # Transformers divides each batch's loss by this count of its whole update


class FrameworkRun:
    def __init__(self, trainer: Any, recording: Recording) -> None:
        self.trainer, self._recording = trainer, recording
        self._items: dict[int, Any] = {}  # by the id of the pass
        self.span: Span | None = None  # at the first pass, whose state preflight gets
        recording.progress.is_framework = True

    def on_pass(self, frames: list[FrameType]) -> None:
        holders = (frame for frame in frames if _ITEMS in frame.f_code.co_varnames)
        self._items[id(self._recording.passes[-1])] = next((frame.f_locals.get(_ITEMS) for frame in holders), None)
        with suppress(Exception):  # the script must still be stopped, and `adapted` will raise this again
            self.span = self.span or span_of(self.trainer)

    @contextmanager
    def adapted(self, config: Config) -> Iterator[Adapted]:
        self._recording.first.restore()
        for weight in (weight for each in self._recording.passes for weight in each.weights):
            weight.requires_grad_()  # the script may have been stopped with one of its networks frozen
        try:
            with adapt(self.trainer, config) as adapted:
                yield adapted
        except Unsupported as reason:
            raise Refusal(str(reason)) from None

    def prove(self, adapted: Adapted, rounds: Sequence[Round]) -> int:
        """Returns on how many different batches the adapter's losses were the trainer's."""
        reading = next(iter(self._recording.progress.trained_on), None)
        if reading is None:
            raise Refusal("the trainer's batches do not come from a DataLoader")
        turns, shown = parts.find_turns(rounds[0], self._recording), list[Any]()
        for each, batch in zip(rounds, reading.first_batches, strict=False):
            if each.shape != rounds[0].shape or each.passes[0].randomness is None:
                continue
            wanted = [sum(each.losses[turn.first : turn.last]) for turn in turns]
            each.passes[0].randomness.restore()
            try:
                got = adapted.losses(batch, self._items[id(each.passes[0])])
            except Exception as error:
                raise Refusal(f"the trainer's step raises {first_line(error)} when it is run again") from None
            if agree(wanted, got, adapted.step.device.type == "cpu"):
                shown += [] if any(is_equal(batch, other) for other in shown) else [batch]
            elif len(shown) < 2:  # a later one may depend on the count of steps
                raise Refusal(f"the trainer's step, run again, gives the loss {mismatch(wanted, got)}")
        if len(batches := reading.first_batches) > 1 and all(is_equal(batches[0], batch) for batch in batches):
            raise Refusal("the batches do not vary: the loader gave the same one each time")
        if not shown:
            raise Refusal("none of the trainer's first steps could be run again")
        return len(shown)
