"""Chooses each experiment's precision: float32 where it is about the program's logic, and the program allows it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, TypeVar

from torch import Tensor, nn

from trainkit.analysis.memory import read_memory
from trainkit.analysis.observation import Observation
from trainkit.analysis.precision import HALF, Widening, set_full_precision
from trainkit.analysis.tf32 import allows_tf32
from trainkit.engine import NonFiniteError, Step
from trainkit.findings import first_line, logger

_T = TypeVar("_T")
# A step is any work but a traced pass. Its writes must last, so it cannot run on widened copies of half tensors.
_Work = Literal["pass in eval mode", "pass", "step"]


class Precision:
    """Work that fails in float32 is done again in the real precision, and if that helps, so is all later work like it.

    A kernel may accept only half precision, and a batch may fit in memory only then. Neither is a fault.
    """

    def __init__(self, step: Step) -> None:
        self._device, self._parameters = step.device, step.program.parameters
        self.is_reduced = step.config.precision != "no" or allows_tf32(step.device)  # a pass may show it too
        self.is_coarse = False  # whether one of this check's passes in eval mode has had less than float32
        self._is_wanted = self._has_worked = False
        self._refused: set[_Work] = set()

    @contextmanager
    def full(self, wanted: bool = True) -> Iterator[None]:
        """Surrounds experiments. With `wanted` false, it surrounds work that needs the real precision."""
        before, self._is_wanted = self._is_wanted, wanted
        try:
            self._apply()
            yield
        finally:
            self._is_wanted = before
            self._apply()

    def begin_check(self) -> None:
        """Each check compares passes of its own, and those may be on fewer rows than did not fit before."""
        self._refused.discard("pass in eval mode")
        self.is_coarse = False

    def timed_as(self, kind: str) -> str:
        """The budget plans experiments by earlier times, and on a GPU the real precision's may be a tenth of theirs."""
        return f"real {kind}" if self._allows("step") and not self._is_wanted else kind

    def adds_to(self, real: Observation) -> bool:
        """Whether a pass that has been made in the real precision should be made in float32 too."""
        if real.error is None and self.is_reduced and not self._fits(real):
            self._refused |= {"pass", "step"}
        return real.error is None and self._allows("pass")

    def trace(self, run: Callable[[], Observation], in_eval: bool = False) -> Observation:
        """Makes a traced pass. `run` may be called twice."""
        work: _Work = "pass in eval mode" if in_eval else "pass"
        error = None
        if self._is_wanted and self._allows(work):
            trace = self._widened(run, in_eval)
            if (error := trace.error) is None:
                return trace
            del trace
        with self.full(False):
            trace = run()
        self.is_reduced |= trace.has_half
        self.is_coarse |= self._is_wanted and in_eval and self.is_reduced and trace.error is None
        if error is not None and trace.error is None:
            self._refuse(work, error)
        return trace

    def step(self, run: Callable[[], _T]) -> _T:
        """Runs a step. `run` may be called twice."""
        if not self._runs_steps():
            return run()
        try:
            return run()
        except Exception as raised:
            error = raised.with_traceback(None)  # its frames would keep the activations alive
        with self.full(False):
            result = run()
        if not isinstance(error, NonFiniteError):  # a run that diverges may last a step longer by chance
            self._refuse("step", error)
        return result

    def _widened(self, run: Callable[[], Observation], in_eval: bool) -> Observation:
        # A subclass, such as a shard or a quantised weight, has machinery that counts on the types that it asks for.
        is_plain, widening = all(type(p) in (nn.Parameter, Tensor) for p in self._parameters), Widening()
        set_full_precision(True)
        try:
            with widening if is_plain else nullcontext():
                trace = run()
            if trace.error is None:
                self.is_coarse |= in_eval and (trace.has_half or allows_tf32(self._device))
                self._has_worked |= not in_eval
            if widening.was_needed:
                self._refused.add("step")
            return trace
        finally:
            self._apply()

    def _fits(self, real: Observation) -> bool:
        """Where main memory runs out, the process is killed, with no error to catch. This errs on the safe side."""
        values = sum(math.prod(shape) for op in real.ops for shape in op.shapes)
        values += sum(parameter.numel() for parameter in real.uses if parameter.dtype in HALF)
        return self._device.type != "cpu" or 4 * values < read_memory().available

    def _refuse(self, work: _Work, error: Exception) -> None:
        logger.debug("A %s fails in float32, so the checks keep to the run's precision: %s", work, first_line(error))
        self._refused |= {work, "step"}
        self._apply()

    def _allows(self, work: _Work) -> bool:
        return self.is_reduced and work not in self._refused

    def _runs_steps(self) -> bool:
        """Checks also call the step by themselves, with no second try. So a pass must have shown that it works."""
        return self._is_wanted and self._has_worked and self._allows("step")

    def _apply(self) -> None:
        set_full_precision(self._runs_steps())
