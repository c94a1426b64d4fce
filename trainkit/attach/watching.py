"""`watch`: the Babysitter and the stop before a non-finite update, in a loop that trainkit does not own."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.analysis.places import Place, is_users
from trainkit.attach.mistakes import Mistakes
from trainkit.attach.passes import Passes
from trainkit.babysitter.callback import Babysitter, internal_error_finding
from trainkit.babysitter.notices import STAGE
from trainkit.babysitter.records import trainable
from trainkit.callbacks import Run
from trainkit.config import Config
from trainkit.data import non_finite
from trainkit.engine import learning_rates, unwrap
from trainkit.failure.numerics import NON_FINITE_GRADIENT, NON_FINITE_LOSS
from trainkit.findings import Finding, Journal, SettingsError, TrainingFailure, console, listed, render_finding
from trainkit.parallel.norms import total_norm
from trainkit.parallel.ranks import Ranks
from trainkit.report import refresh
from trainkit.storage import status
from trainkit.storage.metrics import MetricsLog
from trainkit.storage.run_folder import FINDINGS, RunFolder

_MAX_PENDING_PASSES = 100  # backward passes that are kept for the next update


def watch(model: nn.Module, optimizer: torch.optim.Optimizer, run_dir: str | Path | None = None) -> Watch:
    """Watches the training in a `with` block, and raises TrainingFailure before a non-finite update.

    With a `run_dir`, it writes findings.jsonl, metrics.jsonl, TensorBoard's events and report.html there.
    """
    return Watch(model, optimizer, run_dir)


class Watch:
    """`findings` has what was found so far, and `ok` is whether none of it is a warning or an error."""

    def __init__(self, model: nn.Module, optimizer: Any, run_dir: str | Path | None) -> None:
        model, _ = unwrap(model)
        while hasattr(optimizer, "optimizer"):  # Accelerate's and Lightning's wrappers
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise SettingsError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        self._rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self._folder = RunFolder(Path(run_dir)) if run_dir is not None and self._rank == 0 else None
        self._journal = Journal(None, Config().checks, self._rank)
        path = self._folder.path if self._folder else None
        ranks = Ranks(torch.device("cpu"))  # each process watches alone, with no collectives
        self._run = Run(model, optimizer, Config(), path, self._report, self._log, ranks, objects=self._variables)
        self._metrics: MetricsLog | None = None
        self._exits: ExitStack | None = None
        self._row: dict[str, Any] | None = None  # the metrics of the update that is under way
        self._grad_scale, self._enabled = 1.0, True

    @property
    def findings(self) -> list[Finding]:
        return list(self._journal.findings)

    @property
    def ok(self) -> bool:
        return all(finding.severity == "info" for finding in self.findings)

    def __repr__(self) -> str:
        heading = f"Watched {self._run.step} steps{'' if self.findings else ', and found nothing'}."
        return "\n\n".join([heading, *(render_finding(finding).plain for finding in self.findings)])

    def __enter__(self) -> Watch:
        if self._exits is not None:
            raise SettingsError("a watch is used once; call watch() again")
        run = self._run
        with ExitStack() as exits:
            if self._folder is not None:
                self._open(self._folder, exits)
            self._passes, self._listening_to_all = Passes(run.model, self._after_pass), True
            self._babysitter = Babysitter()
            exits.callback(self._passes.listen, ())
            self._safely(self._start)
            exits.enter_context(run.optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            exits.enter_context(run.optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        assert self._exits is not None
        if exception[0] is None:
            self._safely(self._check_no_update, True)
        self._exits.__exit__(*exception)

    def _open(self, folder: RunFolder, exits: ExitStack) -> None:
        exits.callback(folder.unlock)
        folder.lock(new=True)
        folder.refuse_if_used()
        self._journal.path = folder.path / FINDINGS
        self._journal.path.touch()
        exits.callback(refresh, folder.path)
        exits.enter_context(status.recorded(folder.path, 0))
        self._metrics = MetricsLog(folder.path, 0, self._run.config.log_every)
        exits.callback(self._write, MetricsLog.close)

    def _start(self) -> None:
        run = self._run
        self._mistakes = Mistakes(run)
        self._passes.listen(list(trainable(run.model, run.optimizer).values()))
        self._babysitter.on_start(run)

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._passes):  # a new backward pass, so any update under way has raised
            self._row = None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._safely(self._check_update)
            return None

        def checked() -> Any:  # with a closure, as in Lightning, the gradients are not there before it ran
            loss = closure()
            self._safely(self._check_update)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _after_step(self, *_: Any) -> None:
        if self._row is not None:
            self._safely(self._record_update, self._row)

    def _after_pass(self) -> None:
        if len(self._passes) >= _MAX_PENDING_PASSES:
            self._safely(self._check_no_update, False)

    def _check_update(self) -> None:
        if self._row is not None:  # LBFGS calls its closure again, and a subclass's step may call its parent's
            return
        run, optimizer = self._run, self._run.optimizer
        with_grad = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        # A GradScaler leaves skipping and unscaling to a fused optimizer, through these two attributes.
        overflow, grad_scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
        passes, (norm, skipped, self._grad_scale, loss_scale) = self._passes.take(
            total_norm([p.grad for p in with_grad]),
            0.0 if overflow is None else overflow,
            1.0 if grad_scale is None else grad_scale,
            self._loss_scale(),
        )
        if skipped:
            self._report_once(self._mistakes.on_no_update(passes))
            return
        summed = self._passes.loss
        loss = {"loss": summed / loss_scale} if summed is not None and loss_scale else {}
        if not math.isfinite(norm + loss.get("loss", 0)):
            self._stop_unless_finite(loss.get("loss", 0))
        run.step += 1
        rate = learning_rates(optimizer.param_groups)[0]
        self._row = {"step": run.step, **loss, "lr": rate, "grad_norm": norm / self._grad_scale}
        self._report_once(self._mistakes.on_update(passes, norm))
        if with_grad and (self._listening_to_all or not passes):
            # A hook on every parameter is slow. Three that get gradients are enough to see each pass.
            self._passes.listen(
                [p for p in {with_grad[0], with_grad[len(with_grad) // 2], with_grad[-1]} if p.requires_grad]
            )
            self._listening_to_all = False
        self._babysitter.before_update(run)

    def _record_update(self, row: dict[str, Any]) -> None:
        self._row = None
        self._passes.clear()  # those that a line search made during the update
        self._write(MetricsLog.on_step, self._run, row)
        self._babysitter.on_step(self._run, row | {"grad_scale": self._grad_scale})

    def _check_no_update(self, ended: bool) -> None:
        self._report_once(self._mistakes.on_no_update(self._passes.take()[0], ended))

    def _stop_unless_finite(self, loss: float) -> None:
        """The norm of finite gradients can overflow, so this looks at the values."""
        run, step = self._run, self._run.step + 1
        bad_grads = non_finite((name, p.grad) for name, p in reversed(trainable(run.model, run.optimizer).items()))
        if math.isfinite(loss) and not bad_grads:
            return
        code, what = NON_FINITE_LOSS, f"the loss is {loss}"
        if math.isfinite(loss):
            code, what = NON_FINITE_GRADIENT, f"the gradient of {listed(bad_grads)} is NaN or infinite"
        finding = code.finding(
            f"In step {step} {what}, so the update was not made and the weights are as they were.",
            [*bad_grads, *self._user_location()],
            step=step,
            help="Look at the batch with trainkit.inspect_batch, and rerun it under detect_anomaly.",
        )
        self._passes.clear()
        self._report(replace(finding, stage=STAGE))
        raise TrainingFailure(self.findings)

    def _loss_scale(self) -> Tensor | float:
        """The scale of the GradScaler that is calling `step`, if one is."""
        step = torch.amp.GradScaler.step.__code__
        scales = [frame.f_locals["self"]._scale for frame in self._passes.stack() if frame.f_code is step]
        return scales[0] if scales and scales[0] is not None else 1.0

    def _variables(self) -> dict[str, Any]:
        """The model, and the variables of the user's functions that are running."""
        variables: dict[str, Any] = {}
        for frame in reversed([f for f in self._passes.stack() if is_users(f.f_code.co_filename)]):
            snapshot = frame.f_locals
            variables |= snapshot
            # Before Python 3.13 `f_locals` is a copy that the frame keeps, which would keep this step's tensors alive.
            if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not sys.gettrace():
                snapshot.clear()
        return {"model": self._run.model} | {k: v for k, v in variables.items() if not k.startswith("__")}

    def _user_location(self) -> list[str]:
        frame = next((f for f in self._passes.stack() if is_users(f.f_code.co_filename)), None)
        return Place(None, frame.f_code.co_filename, frame.f_lineno).where() if frame else []

    def _report_once(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._babysitter.notices.report(self._run, replace(finding, where=[*finding.where, *self._user_location()]))

    def _report(self, finding: Finding) -> None:
        with console.verbosity(1, self._rank == 0):
            self._journal.report(finding)

    def _log(self, values: Mapping[str, float], step: int) -> None:
        self._write(MetricsLog.scalars, values, step)

    def _write(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._metrics is not None:
            with suppress(OSError):  # a full disk must not end the user's loop
                method(self._metrics, *arguments)

    def _safely(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._enabled:
                work(*arguments)
        except TrainingFailure:
            raise
        except Exception as error:
            self._enabled = False
            self._report(internal_error_finding(self._run.step, error))
