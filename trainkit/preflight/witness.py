"""Tests preflight's own promise: the run's first steps give the same results after it as before."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainkit.analysis.graph import Op
from trainkit.analysis.places import Place, is_users
from trainkit.analysis.precision import ROUNDING
from trainkit.analysis.recorder import Recorder
from trainkit.analysis.sandbox import try_fetching
from trainkit.analysis.snapshot import Snapshot
from trainkit.data import Batch, IndexedSource, batches, fingerprint, tensors_in
from trainkit.findings import Code, Finding, first_line, listed
from trainkit.preflight.lab import STEP_FAILS, Lab

_BATCHES, _BATCHES_FOR_TAPES = 2, 4
_QUICK_SHARE = 1 / 400  # of the budget; with a slower forward pass, whole steps are not compared
_SLOW_SHARE = 1 / 10  # and with one that is slower than this, nothing is
_CONFIRMATIONS = 3  # a kernel that is not deterministic may well give the same bits twice
_REFETCHES = 8  # an unseeded augmentation may well be left out several times in a row
_MAX_FINGERPRINTED = 1 << 22  # elements
_ENTROPY, _CLOCKS = ("urandom", "getrandom"), ("time", "perf_counter", "monotonic", "process_time", "now", "seed")


PREFLIGHT_LEFT_TRACE = Code(
    "preflight-left-trace",
    severity="warning",
    stage="verify_step",
    means="preflight changed something that it cannot put back, so this run differs from one without `debug`.",
    measured="the first steps are run before preflight and after it. A difference counts if the steps repeat among "
    "themselves, or if what enters the forward pass differs, which no kernel causes. A write to an array with no copy "
    "counts too, as does a draw from an iterator with other random numbers than training will have. Training gets the "
    "batches that preflight read from a stream, so it also counts if the stream runs the model, or if a callback "
    "changes a number or text in it before those batches are used up.",
    fix="run `debug=only` first, and train in a fresh process without it. Or keep that state in an attribute, a "
    "closure or a global, where preflight finds it.",
    limits="a step whose input comes from outside, such as another process, differs each time with or without "
    "preflight. State that first matters in a later step is missed, and so is a change in a dataset that also reads "
    "the clock or draws unseeded numbers.",
    about_learning=False,
)


class _Results(NamedTuple):
    loss: str  # of the first forward pass, or the error's type; as text, so that NaN equals itself
    steps: tuple[Any, ...]  # the metrics and the weights' fingerprints


class Witness:
    """Call `before` ahead of every check, and `after` when they are all done."""

    def __init__(self, lab: Lab, snapshot: Snapshot) -> None:
        self._lab, self._snapshot = lab, snapshot
        self._batches: list[Batch] = []
        self._is_quick = False
        self._results: list[_Results] = []
        self._fetched: list[int | None] = []
        self._errors: list[str] = []  # what the steps have raised

    def before(self) -> None:
        lab, snapshot = self._lab, self._snapshot
        for source in lab.program.sources:
            snapshot.copy_what_numpy_writes(partial(try_fetching, source))
        self._batches = self._first_batches()
        if not self._batches:
            return
        with self._foreseeing_draws(), lab.recording_warnings():  # torch gives some warnings only once
            snapshot.copy_what_numpy_writes(lambda: self._forward(self._batches[0].copy()))
            loss, seconds = _timed(self._loss)
            if _QUICK_SHARE < seconds / lab.budget.seconds < _SLOW_SHARE / 4:  # it may only have been starting up
                seconds = _timed(self._loss)[1]
            self._is_quick = seconds <= _QUICK_SHARE * lab.budget.seconds
            first = _Results(loss, self._steps())
        snapshot.restore(thorough=True)  # which also learns which of the large things are written to
        if self._is_quick:
            second, seconds = _timed(self._run)
            self._results, self._fetched = [first, second], [self._fetch(), self._fetch()]
        elif seconds <= _SLOW_SHARE * lab.budget.seconds:
            self._results = [first]
        lab.budget.reserved = seconds if self._results else 0
        lab.reset()

    def after(self) -> Finding | None:
        self._snapshot.restore(thorough=True)
        if changed := self._snapshot.unrestored():
            return _finding(f"Preflight changed {listed(changed)}, and cannot put it back", changed)
        if self._dataset_has_changed():
            return _finding("The dataset gives other values for its first batch than before preflight", ["dataset"])
        if not self._results:
            return None
        raised, self._errors = self._errors, []
        now = self._run()
        if raised and not self._errors:
            hint = "It did not happen again on the same batch, so look for state outside the model."
            return self._lab.downgrade_if_skipped(STEP_FAILS.finding(f"A step raised {raised[0]}", help=hint))
        if {now} == set(self._results):
            return None
        first, suspects = self._results[0], self._snapshot.out_of_reach()
        evidence = {"first loss before": first.loss, "first loss after": now.loss}
        with _entropy_noted() as entropy:
            place = _first_new_input(self._inputs(), self._inputs())
        if entropy and not suspects:
            return None  # the step differs each time by design, with or without preflight
        if place is not None:
            source = f"perhaps from {listed(suspects)}" if suspects else "from somewhere that cannot be rewound"
            cause = f"The step reads new input each time, {source}, and preflight has used some of it up"
            return _finding(cause, [*suspects, *place.where()], evidence)
        repeated = len(self._results) > 1 and len(set(self._results)) == 1
        if not (repeated or _far_apart(first.loss, now.loss)) or now == first:
            return None
        if any(self._run() != now for _ in range(_CONFIRMATIONS if self._is_quick else 1)):
            return None
        return _finding("The first steps give other results than before preflight", suspects, evidence)

    def _dataset_has_changed(self) -> bool:
        """Whether a first batch that used to repeat no longer comes, and not because it is random by design."""
        if len(set(self._fetched)) != 1 or any(self._fetch() == self._fetched[0] for _ in range(_REFETCHES)):
            return False
        with _entropy_noted() as entropy:
            self._fetch()
        return not entropy

    def _first_batches(self) -> list[Batch]:
        """Those that this rank will train on first, as far as they were sampled."""
        ranks, found = self._lab.program.train.ranks.size, list[Batch]()
        for batch in self._lab.sampled[0]:
            if batch.number == len(found) * ranks and batch.error is None:
                found.append(batch)
        return found[: _BATCHES_FOR_TAPES if self._snapshot.tapes else _BATCHES]

    @contextmanager
    def _foreseeing_draws(self) -> Iterator[None]:
        """These steps draw from an iterator just what training will. Experiments then make do with that."""
        tapes = [tape for tape in self._snapshot.tapes.values() if not tape.ahead]  # the others are the dataset's
        for tape in tapes:
            tape.foreseen = True
        try:
            yield
        finally:
            for tape in tapes:
                tape.foreseen, tape.looping = False, True

    def _run(self) -> _Results:
        return _Results(self._loss(), self._steps())

    def _loss(self) -> str:
        self._lab.reset()
        try:
            return repr(self._forward(self._batches[0].copy()))
        except Exception as error:
            self._errors.append(first_line(error))
            return type(error).__name__

    def _forward(self, batch: Batch) -> float:
        """The sum of the phases' losses."""
        step = self._lab.step
        return sum(step.forward(batch, phase=phase).loss.item() for phase in step.program.phases)

    def _steps(self) -> tuple[Any, ...]:
        if not self._is_quick:
            return ()
        lab, size = self._lab, self._lab.config.accumulate
        windows = [self._batches[start : start + size] for start in range(0, len(self._batches), size)]
        lab.reset()
        try:
            rows = [lab.step.run([batch.copy() for batch in window]) for window in windows]
        except Exception as error:
            self._errors.append(first_line(error))
            return (type(error).__name__,)
        losses = [repr(row.get(f"{phase.prefix}loss")) for row in rows for phase in lab.program.phases]
        return (*losses, *map(fingerprint, lab.program.parameters))

    def _fetch(self) -> int | None:
        """The first batch's checksum. What workers do to their copies of the dataset does not last."""
        source, batch = self._lab.program.train, self._batches[0]
        if not isinstance(source, IndexedSource) or batch.indices is None or source.loader.num_workers:
            return None
        self._lab.reset()
        source.set_epoch(0)
        return batches.digest(source.fetch(batch.indices, batch.epoch, batch.number).data)

    def _inputs(self) -> list["_Event"]:
        self._lab.reset()
        batch = self._batches[0].copy()
        with suppress(Exception), (recorder := _Inputs(self._lab.model)):
            self._forward(batch)
        return recorder.events


class _Event(NamedTuple):
    is_input: bool  # or else it was computed, and may differ by rounding
    value: Any
    place: Place


class _Inputs(Recorder):
    """Notes what enters a pass from outside, and the computed values through which rounding could seem to."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.events: list[_Event] = []

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for tensor in tensors_in((args, kwargs)):
            if self.maker(tensor).name != "source":
                if op.name in ("item", "tolist", "numpy", "array", "bool", "int", "float", "index"):
                    self.events.append(_Event(False, _checksum(tensor), op.place))
            elif not isinstance(tensor, nn.Parameter):  # one with a graph is from a kernel that cannot be seen
                self.events.append(_Event(tensor.grad_fn is None, _checksum(tensor), op.place))
        self.events.append(_Event(True, (op.name, repr(op.settings)), op.place))

    def after(self, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not inputs and "empty" not in op.name:  # as torch.tensor makes one from Python's values
            self.events.append(_Event(True, list(map(_checksum, outputs)), op.place))
        self.events.append(_Event(False, op.shapes, op.place))


def _checksum(tensor: Tensor) -> int:
    return fingerprint(tensor) if tensor.numel() <= _MAX_FINGERPRINTED else 0


def _first_new_input(one: list[_Event], other: list[_Event]) -> Place | None:
    """Where two passes part, if that is at an input."""
    parting = next((a for a, b in zip(one, other, strict=False) if a != b), None)
    return parting.place if parting and parting.is_input else None


@contextmanager
def _entropy_noted() -> Iterator[list[str]]:
    """Gathers the calls that ask the system for random bytes, or by which the user's own code reads the clock."""
    calls: list[str] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event == "c_call" else ""
        reads_clock = name.removesuffix("_ns") in _CLOCKS and is_users(frame.f_code.co_filename)
        if name in _ENTROPY or reads_clock or (name == "seed" and _has_no_seed(frame)):
            calls.append(name)

    earlier = sys.getprofile()
    if earlier is None:  # a profiler of the user's could not be put back
        sys.setprofile(note)
    try:
        yield calls
    finally:
        if earlier is None:
            sys.setprofile(None)


def _has_no_seed(frame: FrameType) -> bool:
    """Whether this is `torch.seed()`, or `random.seed(a=None)`. They ask the system from C, which no profiler sees."""
    return frame.f_globals.get("__name__") in ("random", "torch.random") and frame.f_locals.get("a") is None


def _far_apart(one: str, other: str) -> bool:
    try:
        return abs(float(one) - float(other)) > ROUNDING * abs(float(one))
    except ValueError:  # one of them is an error
        return one != other


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.monotonic()
    return work(), time.monotonic() - started


def _finding(cause: str, where: list[str], evidence: dict[str, Any] | None = None) -> Finding:
    return PREFLIGHT_LEFT_TRACE.finding(
        f"{cause}, so this run will differ from one without debug.",
        where,
        evidence=evidence or {},
        help="If the runs must be equal, use debug=only, and then train in a fresh process without it.",
    )
