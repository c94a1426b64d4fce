"""The gradient is the loss's slope: the user's own `autograd.Function`s, against finite differences."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from trainkit.analysis.places import is_users, short_path
from trainkit.data import tensors_in
from trainkit.findings import POOR_FIT, WEAK_GRADIENT, Code, check
from trainkit.preflight import Lab, Results

_STEPS = (1e-4, 1e-6)  # of the input's size; the two slopes agree where the function is smooth
_WRONG = 0.1  # relative error; an approximate backward does better
_TRIALS, _WEIGHTINGS = 3, 12


WRONG_BACKWARD = Code(
    "wrong-backward",
    severity="warning",
    stage="check_flow",
    means="the `backward` of your own `autograd.Function` is not the derivative of its `forward`.",
    measured="on the arguments of its first real call, in float64, `backward` is over 10% off the finite differences "
    "along three random directions. Left out, since their gradient is made up on purpose, are functions that return "
    "their input, as gradient reversal does, and outputs that move in steps or at random.",
    fix="correct the formula, or what `forward` saves for it. `torch.autograd.gradcheck` confirms it.",
    limits="a smooth function may be given another gradient on purpose. One that cannot run in float64 is not tried.",
    symptoms=(*POOR_FIT, *WEAK_GRADIENT, "exploding-gradient"),
    stands_alone=True,
)


@check("check_flow", cost=0.2)
def check_backward(lab: Lab) -> Results:
    if not (functions := list(dict.fromkeys(_own_functions(Function)))):
        return
    calls: dict[type[Function], Sequence[Any]] = {}
    with _noting_calls(functions, calls):
        lab.observe(lab.probe_batches[0])
    for function, arguments in calls.items():
        with suppress(RuntimeError, TypeError, AssertionError):  # a kernel may have no float64
            for position, error in _errors(function.apply, arguments):
                code = inspect.unwrap(function.backward).__code__
                yield WRONG_BACKWARD.finding(
                    f"The backward of {function.__name__} is wrong: its gradient for argument {position + 1} is "
                    f"{error:.0%} off the slope of its forward, by finite differences.",
                    [function.__name__, f"{short_path(code.co_filename)}:{code.co_firstlineno}"],
                    evidence={"relative error": error, "limit": _WRONG},
                    help="Check the formula, and what forward saves for it. torch.autograd.gradcheck confirms it.",
                )
                break


def _own_functions(base: type[Function]) -> Iterator[type[Function]]:
    for function in base.__subclasses__():
        code = getattr(inspect.unwrap(function.backward), "__code__", None)
        if code and is_users(code.co_filename):
            yield function
        yield from _own_functions(function)


@contextmanager
def _noting_calls(functions: Sequence[type[Function]], calls: dict[type[Function], Sequence[Any]]) -> Iterator[None]:
    """Wraps `forward`, since `apply` is often bound to a name when the class is defined."""

    def noting(function: type[Function], forward: Callable[..., Any]) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            given = args[1:] if function.setup_context is Function.setup_context else args
            if function not in calls and not kwargs:
                with torch._C.DisableTorchFunction():
                    calls[function] = [_widened(a) if isinstance(a, Tensor) else a for a in given]
            return forward(*args, **kwargs)

        run.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        return staticmethod(run)

    originals = {function: vars(function)["forward"] for function in functions if "forward" in vars(function)}
    for function in originals:
        function.forward = noting(function, function.forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for function, forward in originals.items():
            function.forward = forward  # type: ignore[method-assign]


def _widened(tensor: Tensor) -> Tensor:
    device = tensor.device if _has_float64(tensor.device) else "cpu"
    copy = tensor.detach().to(device).to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)
    return copy.requires_grad_(tensor.requires_grad)


def _has_float64(device: torch.device) -> bool:
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # as on MPS
        return False
    return True


def _errors(apply: Callable[..., Any], arguments: Sequence[Any]) -> Iterator[tuple[int, float]]:
    """Each argument whose gradient is wrong, by its position, and the relative error."""

    def output(position: int, value: Tensor) -> Tensor:
        given = [value if number == position else each for number, each in enumerate(arguments)]
        return tensors_in(apply(*(each.clone() if isinstance(each, Tensor) else each for each in given)))[0]

    errors = {}
    for position, value in enumerate(arguments):
        if isinstance(value, Tensor) and value.requires_grad:
            result = output(position, value)
            if result.shape == value.shape and torch.allclose(result, value):
                return
            trials = [_trial(partial(output, position), value) for _ in range(_TRIALS)]
            if any(trial is None for trial in trials):
                return
            errors[position] = min(trial or 0.0 for trial in trials)
    yield from ((position, error) for position, error in errors.items() if error > _WRONG)


def _trial(function: Callable[[Tensor], Tensor], value: Tensor) -> float | None:
    """The error along one random direction. None if the function has no slope there."""
    direction = torch.randn_like(value) * value.detach().abs().mean().clamp(min=1e-3)
    with torch.no_grad():
        coarse, fine = ((function(value + h * direction) - function(value - h * direction)) / (2 * h) for h in _STEPS)
    # Only outputs that move count, since a clamp may let the gradient through on purpose.
    slope = fine * ((coarse - fine).abs() < 0.01 * fine.abs())
    if (slope != 0).sum() < 0.5 * (fine != 0).sum() or not slope.any():
        return None
    errors = []
    for _ in range(_WEIGHTINGS):  # random signs on the outputs, so that errors of either sign do not cancel
        signs = torch.randn_like(slope).sign() * (slope != 0)
        (gradient,) = torch.autograd.grad(function(value), value, signs, materialize_grads=True)
        errors.append(((gradient * direction).sum() - (signs * slope).sum()).item())
    return math.hypot(*errors) / math.sqrt(_WEIGHTINGS) / slope.norm().item()
