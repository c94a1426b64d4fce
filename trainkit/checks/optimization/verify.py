"""verify_step: forward, loss, backward and update, each verified, and then the step after."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from trainkit.analysis import objects
from trainkit.analysis.observation import LabelError
from trainkit.analysis.places import short_path
from trainkit.analysis.sandbox import step_objects
from trainkit.checks.data.inspection import out_of_range
from trainkit.checks.gradients import cuts
from trainkit.checks.optimization.optimizer import check_optimizer
from trainkit.data import Batch
from trainkit.data.tensors import fingerprint, non_finite
from trainkit.engine.errors import NonFiniteError
from trainkit.findings import Finding, StageStatus
from trainkit.findings.wording import listed
from trainkit.preflight.lab import Lab, Note, Results

_PHASES = ("forward", "loss", "backward", "update")
_MOST_ACCUMULATED = 4  # batches; more of them show nothing new
_MOST_WARNINGS = 3


def verify_step(lab: Lab) -> Results:
    phases = {name: {"status": "skipped", "summary": "not reached"} for name in _PHASES}

    def record(phase: str, status: StageStatus, summary: str) -> None:
        phases[phase] = {"status": status, "summary": summary}
        if status == "failed":
            lab.blocker = f"{phase} fails"

    yield Note(details={"phases": phases})
    first = lab.first
    if first.error is not None:
        in_loss = bool(first.loss_calls) or isinstance(first.error, NonFiniteError)
        if in_loss:
            record("forward", "passed", "it runs")
        record("loss" if in_loss else "forward", "failed", f"{type(first.error).__name__}: {first.error}")
        if isinstance(first.error, LabelError):
            yield out_of_range(lab, first, first.error)
        else:
            yield lab.failure([first.batch], first.error)
    else:
        shape = first.main.predictor.shape if first.main else first.layers[-1].shape if first.layers else ()
        record("forward", "passed", f"output {list(shape)}")
        record("loss", "passed", f"loss {first.value:.4g}")
        for result in _backward_and_update(lab):
            if isinstance(result, tuple):
                record(*result)
            else:
                yield result
    yield Note(lab.blocker or ", ".join(phase["summary"] for phase in phases.values()))


def _backward_and_update(lab: Lab) -> Iterator[Finding | tuple[str, StageStatus, str]]:
    program, window = lab.program, lab.probes[: min(lab.config.accumulate, _MOST_ACCUMULATED)]
    if not lab.first.loss.requires_grad:
        yield "backward", "failed", "the loss has no gradient"
        yield cuts.no_gradient_at_all(lab)
        return
    steps = lab.train_on([window], essential=True)
    try:
        with lab.listening():
            next(steps)
        if spoiled := non_finite(lab.model.named_parameters()):
            raise NonFiniteError(f"{spoiled[0]} is not finite after the update")
    except Exception as error:
        phase = "update" if lab.scratch.activity == "update" else "backward"
        yield phase, "failed", f"{type(error).__name__}: {error}"
        yield _kept_graph(lab, error, window[0]) or lab.failure(window, error)
        return
    yield from _python_warnings(lab)
    trainable = [parameter for parameter in program.parameters if parameter.requires_grad]
    pushed = [parameter for parameter in trainable if parameter.grad is not None]
    yield "backward", "passed", f"{len(pushed)} of {len(trainable)} tensors get gradients"
    changed = {parameter for parameter in program.optimized if fingerprint(parameter) != lab.initial[parameter]}
    yield "update", "passed", f"{len(changed)} change"
    for finding in (*check_optimizer(lab), *_unchanged(lab, [p for p in program.optimized if p not in changed])):
        if finding.severity == "error":
            yield "update", "failed", "the update changes no weight"
        yield finding
    if lab.blocker is None and (failure := _second_step(lab, window)):
        yield "backward", "failed", "the second step fails"
        yield failure


def _unchanged(lab: Lab, still: list[Tensor]) -> Iterator[Finding]:
    """A tiny gradient may round away. That is no fault unless the rate or the weights' precision is to blame."""
    pushed = [p for p in still if p.grad is not None and p.grad.abs().sum() > 0]
    groups = zip(lab.program.param_groups, lab.rates.peaks, strict=True)
    stopped = {p for group, peak in groups if not peak and group.get("lr") is not None for p in group["params"]}
    nothing_moves = len(still) == len(lab.program.optimized)
    names = lab.paths(p for p in pushed if p in stopped)
    if stopped.issuperset(lab.program.optimized) and lab.has_callbacks and lab.program.scheduler is None:
        lab.blocker = "the learning rate is 0 until a callback sets it"
    elif stopped.intersection(pushed):
        yield Finding(
            "zero-learning-rate", "error" if stopped.issuperset(lab.program.optimized) else "info", lab.stage,
            f"The learning rate of {listed(names) or 'the optimizer'} is 0 at every step, so nothing there can learn.",
            names, help="Check the optimizer's lr, and the factor that the scheduler multiplies it by.",
        )  # fmt: skip
    elif pushed and nothing_moves:
        dtype = str(pushed[0].dtype).removeprefix("torch.")
        yield Finding(
            "weights-unchanged", "warning", lab.stage,
            f"The gradients are there, but an update at learning rate {lab.rates.peak:.3g} changes no weight: "
            f"the optimizer does not step, or its steps round to nothing in {dtype}.",
            evidence={"optimizer": type(lab.program.optimizer).__name__, "clip_norm": lab.config.clip_norm},
            help="Raise the learning rate. Keep weights in float32, and get speed from precision=bf16.",
        )  # fmt: skip


def _second_step(lab: Lab, window: Sequence[Batch]) -> Finding | None:
    """Only what the first step left behind counts here. A loss that has blown up is for the sweep to diagnose."""
    following = [lab.probes[len(window) % len(lab.probes)]]

    def after_first_step() -> None:
        lab.reset()
        lab.take_step(window, essential=True)

    try:
        lab.take_step(following, lab.scratch, essential=True)
    except NonFiniteError:
        return None
    except Exception as error:
        if (finding := _kept_graph(lab, error, following[0])) or lab.attempt(following) is None:
            return finding or lab.failure(following, error, after_first_step)
    return None


def _kept_graph(lab: Lab, error: Exception, batch: Batch) -> Finding | None:
    """For an error that only a later backward pass gives."""
    signs = ("backward through the graph a second time", "modified by an inplace operation")
    holders = [
        path.removeprefix("model.")
        for path, value in objects.reachable(step_objects(lab.step, with_data=False))
        if isinstance(value, Tensor) and value.grad_fn is not None
    ]
    if not holders or not any(sign in str(error) for sign in signs) or lab.attempt([batch]) is not None:
        return None
    return Finding(
        "state-not-detached", "error", lab.stage,
        f"{listed(holders)} is kept from one batch to the next without being detached, so the second backward "
        "pass runs into the graph of the first.",
        holders, evidence={"error": str(error).partition(".")[0]},
        help="Store it as tensor.detach(), which keeps the values and drops their history.",
    )  # fmt: skip


def _python_warnings(lab: Lab) -> Iterator[Finding]:
    relevant = {
        str(warning.message): warning
        for warning in lab.warnings
        if not issubclass(warning.category, DeprecationWarning | PendingDeprecationWarning | ResourceWarning)
    }
    for text, warning in list(relevant.items())[:_MOST_WARNINGS]:
        yield Finding(
            "step-warning", "info", lab.stage, f"The step gives a {warning.category.__name__}: {text}",
            [f"{short_path(warning.filename)}:{warning.lineno}"],
            help="Python shows a warning once, where it is easily missed.",
        )  # fmt: skip
