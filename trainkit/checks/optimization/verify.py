"""verify_step: forward, loss, backward and update, each verified, and then the step after."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch import Tensor

from trainkit.analysis import objects
from trainkit.analysis.places import short_path
from trainkit.analysis.sandbox import step_objects
from trainkit.checks.data.inspection import explain_pass
from trainkit.checks.gradients import cuts
from trainkit.checks.optimization.left_behind import left_on_the_cpu
from trainkit.checks.optimization.optimizer import check_optimizer
from trainkit.checks.optimization.phases import swapped_optimizers
from trainkit.data import Batch, fingerprint, non_finite
from trainkit.engine import NonFiniteError
from trainkit.failure.exceptions import EXCEPTION
from trainkit.failure.numerics import NON_FINITE_LOSS
from trainkit.findings import FAILED_STEP, POOR_FIT, Code, Finding, Severity, StageStatus, check, listed
from trainkit.preflight import Lab, Note, OutOfTime, Results

_PHASES = ("forward", "loss", "backward", "update")
_MAX_ACCUMULATED = 4  # batches; more of them show nothing new
_MAX_WARNINGS = 3
_MAX_SILENT_STEPS = 8  # an optimizer may only gather statistics at first, as a schedule-free RAdam does
_NO_CHANGE = "the update changes no weight"


STATE_NOT_DETACHED = Code(
    "state-not-detached",
    severity="error",
    stage="verify_step",
    means="a tensor is kept from one batch to the next with its graph, as a recurrent state may be.",
    measured="a later backward pass raises about a freed graph or an in-place change, the same batch passes from the "
    "starting state, and the program holds a tensor with a `grad_fn`.",
    fix="store `tensor.detach()`.",
    limits="the failure is real, but `where` lists every such tensor, harmless ones included.",
    symptoms=("graph-growing",),
)

ZERO_LEARNING_RATE = Code(
    "zero-learning-rate",
    severity="warning",
    stage="verify_step",
    means="parameters with a gradient have a learning rate of 0 at every step.",
    measured="the scheduler is stepped through the run without training, and the group's rate never leaves 0. It is an "
    "error if that holds for every group, a warning if for all of one phase, and otherwise `info`.",
    fix="check the optimizer's `lr`, and the factor that the scheduler multiplies it by.",
    limits="your `step_fn` may set the rate. With a callback and no scheduler, the callback is taken to set it, and "
    "the stages that need an update are skipped.",
    symptoms=("learning-rate-vanished",),
)

WEIGHTS_UNCHANGED = Code(
    "weights-unchanged",
    severity="warning",
    stage="verify_step",
    means="there are gradients, but the optimizer does not step, or its steps round to nothing.",
    measured="after nine updates, every parameter in the optimizer has the same checksum as before.",
    fix="raise the learning rate. Keep the weights in float32, and get speed from `precision=bf16`.",
    limits="an optimizer may use even more of its first steps only to gather statistics.",
    symptoms=POOR_FIT,
)

STEP_WARNING = Code(
    "step-warning",
    severity="info",
    stage="verify_step",
    means="the step gives a Python warning, which is easily missed in a log. It is always `info`.",
    measured="the first three distinct warnings of the real step, less deprecation and resource warnings.",
    fix="as the warning says.",
    limits="many warnings are harmless.",
)


@check("verify_step", cost=3, real_precision=True)
def verify_step(lab: Lab) -> Results:
    phases = {name: {"status": "skipped", "summary": "not reached"} for name in _PHASES}
    yield Note(details={"phases": phases})
    problem = ""
    for result in _whole_step(lab):
        if isinstance(result, tuple):
            phase, status, summary = result
            phases[phase] = {"status": status, "summary": summary}
            if status == "failed":
                lab.blocker, problem = f"{phase} fails", summary
        elif (
            problem not in ("", _NO_CHANGE)
            and result.code in lab.config.checks.ignore
            and result.code not in FAILED_STEP
        ):
            # The cause is silenced, but its symptom is still there.
            code = NON_FINITE_LOSS if problem.startswith(NonFiniteError.__name__) else EXCEPTION
            yield code.finding(f"The step cannot run: {problem}", result.where, help=result.help)
        else:
            yield result
    yield Note(lab.blocker or ", ".join(phase["summary"] for phase in phases.values()), inconclusive=bool(problem))


def _whole_step(lab: Lab) -> Iterator[Finding | tuple[str, StageStatus, str]]:
    """Findings, and between them each phase with its status and summary."""
    first = lab.first
    if first.error is None:
        last_layer = first.layers[-1].shape if first.layers else ()
        shape = first.main.predictor.shape if first.main else last_layer
        yield "forward", "passed", f"output {list(shape)}"
        yield "loss", "passed", f"loss {first.value:.4g}"
        yield from _backward_and_update(lab)
    else:
        if in_loss := bool(first.loss_calls) or isinstance(first.error, NonFiniteError):
            yield "forward", "passed", "it runs"
        yield "loss" if in_loss else "forward", "failed", f"{type(first.error).__name__}: {first.error}"
        yield left_on_the_cpu(lab) or explain_pass(lab, first, first.error)


def _backward_and_update(lab: Lab) -> Iterator[Finding | tuple[str, StageStatus, str]]:
    program, window = lab.program, lab.probe_batches[: min(lab.config.accumulate, _MAX_ACCUMULATED)]
    if not lab.first.loss.requires_grad:
        yield "backward", "failed", "the loss has no gradient"
        yield cuts.no_gradient_at_all(lab)
        return
    steps = lab.train_on([window], essential=True)
    try:
        with lab.recording_warnings():
            next(steps)
        if broken := non_finite(lab.model.named_parameters()):
            raise NonFiniteError(f"{broken[0]} is not finite after the update")
    except Exception as error:
        phase = "update" if lab.scratch.activity == "update" else "backward"
        yield phase, "failed", f"{type(error).__name__}: {error}"
        yield _kept_graph(lab, error, window[0]) or lab.explain_failure(window, error)
        return
    yield from _python_warnings(lab)
    trainable = [p for p in program.parameters if p.requires_grad and p not in lab.foreign]
    with_gradient = [parameter for parameter in trainable if parameter.grad is not None]
    yield "backward", "passed", f"{len(with_gradient)} of {len(trainable)} tensors get gradients"
    if swapped := swapped_optimizers(lab):
        yield "update", "failed", _NO_CHANGE
        yield swapped
        return
    findings, changed = list(check_optimizer(lab)), _changed(lab)
    if with_gradient and not changed and lab.rates.peak:
        with suppress(Exception, OutOfTime):  # the second step's check explains an error
            changed = next(filter(None, (_changed(lab) for _ in itertools.islice(steps, _MAX_SILENT_STEPS))), changed)
    yield "update", "passed", f"{len(changed)} change"
    for finding in (*findings, *_unchanged(lab, [p for p in program.optimized if p not in changed])):
        if finding.severity == "error":
            yield "update", "failed", _NO_CHANGE
        yield finding
    # Only the last phase's step holds all of them.
    if lab.blocker is None and lab is lab.whole.phases[-1] and (failure := _second_step(lab, window)):
        yield "backward", "failed", "the second step fails"
        yield failure


def _changed(lab: Lab) -> set[Tensor]:
    return {p for p in lab.program.optimized if fingerprint(p) != lab.initial_fingerprints[p]}


def _unchanged(lab: Lab, unchanged: list[Tensor]) -> Iterator[Finding]:
    """A tiny gradient may round away. That is no fault unless the rate or the weights' precision is to blame."""
    with_gradient = [p for p in unchanged if p.grad is not None and p.grad.abs().sum() > 0]
    groups = list(zip(lab.whole.program.param_groups, lab.rates.peaks, strict=True))
    zero_rate = {p for group, peak in groups if not peak and group.get("lr") is not None for p in group["params"]}
    nothing_moves = len(unchanged) == len(lab.program.optimized)
    names = lab.paths(p for p in with_gradient if p in zero_rate)
    if zero_rate.issuperset(lab.program.optimized) and lab.has_callbacks and not lab.program.schedulers:
        lab.blocker = "the learning rate is 0 until a callback sets it"
    elif zero_rate.intersection(with_gradient):
        severity: Severity = "warning" if zero_rate.issuperset(lab.program.optimized) else "info"
        yield ZERO_LEARNING_RATE.finding(
            f"The learning rate of {listed(names) or 'the optimizer'} is 0 at every step, so nothing there can learn.",
            names,
            severity="error" if zero_rate.issuperset(lab.whole.program.optimized) else severity,
            help="Check the optimizer's lr, and the factor that the scheduler multiplies it by.",
        )
    elif with_gradient and nothing_moves:
        rate = max(peak for group, peak in groups if not set(group["params"]).isdisjoint(with_gradient))
        dtype = str(with_gradient[0].dtype).removeprefix("torch.")
        yield WEIGHTS_UNCHANGED.finding(
            f"The gradients are there, but an update at learning rate {rate:.3g} changes no weight: "
            f"the optimizer does not step, or its steps round to nothing in {dtype}.",
            evidence={"optimizer": type(lab.program.optimizer).__name__, "clip_norm": lab.config.clip_norm},
            help="Raise the learning rate. Keep weights in float32, and get speed from precision=bf16.",
        )


def _second_step(lab: Lab, window: Sequence[Batch]) -> Finding | None:
    """Only what the first step left behind counts here. A loss that has blown up is for the sweep to diagnose."""
    following = [lab.probe_batches[len(window) % len(lab.probe_batches)]]

    def after_first_step() -> None:
        lab.reset()
        lab.take_step(window, essential=True)

    try:
        lab.take_step(following, lab.scratch, essential=True)
    except NonFiniteError:
        return None
    except Exception as error:
        if (finding := _kept_graph(lab, error, following[0])) or lab.attempt(following) is None:
            return finding or lab.explain_failure(following, error, after_first_step)
    return None


def _kept_graph(lab: Lab, error: Exception, batch: Batch) -> Finding | None:
    """Explains an error that only a later backward pass gives, if a tensor kept from the last batch causes it."""
    signs = ("backward through the graph a second time", "modified by an inplace operation")
    holders = [
        path.removeprefix("model.")
        for path, value in objects.reachable(step_objects(lab.step, with_data=False))
        if isinstance(value, Tensor) and value.grad_fn is not None
    ]
    if not holders or not any(sign in str(error) for sign in signs) or lab.attempt([batch]) is not None:
        return None
    if len(lab.whole.phases) > 1 and lab.config.accumulate > 1 and lab is not lab.whole.phases[0]:
        hint = "If it comes from an earlier phase, compute it again in this one, or set accumulate=1."
    else:
        hint = "Store it as tensor.detach(), which keeps the values and drops their history."
    return STATE_NOT_DETACHED.finding(
        f"{listed(holders)} is kept from one batch to the next without being detached, so the second backward "
        "pass runs into the graph of the first.",
        holders,
        evidence={"error": str(error).partition(".")[0]},
        help=hint,
    )


def _python_warnings(lab: Lab) -> Iterator[Finding]:
    relevant = {
        str(warning.message): warning
        for warning in lab.warnings
        if not issubclass(warning.category, DeprecationWarning | PendingDeprecationWarning | ResourceWarning)
    }
    for text, warning in list(relevant.items())[:_MAX_WARNINGS]:
        yield STEP_WARNING.finding(
            f"The step gives a {warning.category.__name__}: {text}",
            [f"{short_path(warning.filename)}:{warning.lineno}"],
            help="Python shows a warning once, where it is easily missed.",
        )
