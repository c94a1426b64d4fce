"""What the callbacks for Lightning and Transformers share: preflight before the first batch, then the Babysitter."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainkit.attach.frameworks import verdict
from trainkit.attach.frameworks.adapted import adapting, unseen_by_ddp
from trainkit.attach.frameworks.adapter import Adapter, Unsupported
from trainkit.attach.frameworks.indices import Indices
from trainkit.attach.observer import Observer
from trainkit.attach.records import Records
from trainkit.attach.sitting import Sitting
from trainkit.config import Config, flatten, settings
from trainkit.data import Batch
from trainkit.findings import Code, Finding, PreflightError, Report, SettingsError, TrainingFailure, console, first_line
from trainkit.parallel.ddp import strategy_for
from trainkit.parallel.ranks import ProcessGroup, Ranks
from trainkit.report import keep_debug_preview

_SETTINGS = ("run_dir", "seed", "verbose", "report", "log_every", "debug")  # and those under `checks`


PREFLIGHT_SKIPPED = Code(
    "preflight-skipped",
    severity="info",
    stage="watch",
    means="preflight could not run inside this Lightning or Transformers trainer. It is always `info`.",
    measured="the trainer's step cannot be rebuilt, or the rebuilt one fails where the trainer's own does not. The "
    "message has the reason.",
    fix="none is needed. To have the step checked, give it to `DebugTrainer`.",
    limits="never, but a bug that preflight would have found goes unreported.",
    about_learning=False,
)


class Guest:
    """`findings` has what was found in the latest fit, and `ok` is whether none of it is a warning or an error.

    `report` is preflight's, or None if that has not run.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.report: Report | None = None
        self._records: Records | None = None
        self._sitting: Sitting | None = None  # while it watches
        self._indices, self._exits = Indices(), ExitStack()
        self._has_begun = False
        self._doubted: Report | None = None  # a report that is held back until the trainer's first step

    @property
    def findings(self) -> list[Finding]:
        return list(self._records.journal.findings) if self._records else []

    @property
    def ok(self) -> bool:
        return all(finding.severity == "info" for finding in self.findings)

    def _open(self) -> None:
        """Call it before the trainer first iterates its loader."""
        self._abandon()
        self.report = self._doubted = self._records = None
        self._indices, self._has_begun = Indices(), False
        self._exits.enter_context(self._indices.listening())

    def _close(self, error: BaseException | None = None) -> None:
        if error is None and self._sitting is not None:
            self._observer.finish()
        self._sitting = None
        self._exits.__exit__(type(error) if error else None, error, None)

    def _abandon(self) -> None:
        self._close(RuntimeError("the trainer did not finish"))

    def _begin(self, adapter: Adapter, batch: Any, has_own_loop: bool) -> None:
        """`has_own_loop` is whether the user's code may take part in the update, and so make a loop's mistakes."""
        self._has_begun, model, span = True, adapter.model, adapter.plan().span
        self._records = records = Records(model, self.config, lambda: {"model": model})
        run = records.run
        run.steps_per_epoch, run.total_steps, run.step, run.epoch = *span[:3], span.epochs_done + 1
        self._batches_step = run.step
        self._exits.enter_context(records.opened())
        try:
            adapter.require_whole_model()
        except Unsupported as refusal:
            self._skip(f"{refusal}. Nor does the Babysitter watch")
            return
        sitting = Sitting(records, len(adapter.optimizers))
        if self.config.debug and (not run.step or self.config.checks.on_resume):
            report, is_sure, reason = self._preflight(adapter, batch)
            if report is None:
                self._skip(reason)
            elif is_sure:
                self._announce(report)
                sitting.babysitter.notices.preflight += [f.code for f in report.findings if f.severity != "info"]
            else:
                self._doubted = report
        self._exits.enter_context(records.training())
        self._sitting = self._exits.enter_context(sitting)
        optimizers = () if has_own_loop else adapter.optimizers
        self._observer = Observer(model, optimizers, report=sitting.report, listener=sitting, rules=has_own_loop)
        self._exits.enter_context(self._observer)

    def _preflight(self, adapter: Adapter, batch: Any) -> tuple[Report | None, bool, str]:
        """On all ranks: the report, and whether its errors are surely the user's. Or else none, and the reason."""
        assert self._records is not None
        folder, ranks = self._records.run.run_dir, Ranks(adapter.device)
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            ranks = ProcessGroup(adapter.device, dist.get_rank(), dist.get_world_size())

        def work() -> tuple[Report | None, bool, str]:
            try:
                with (
                    nullcontext() if ranks.is_alone else unseen_by_ddp(adapter.model),
                    adapting(adapter, self.config, batch) as adapted,
                ):
                    report = adapted.preflight()
                    if folder is not None and self.config.report:
                        keep_debug_preview(folder, adapted.step)
                    # Preflight's own copies may be what memory ran out for.
                    is_full = any(finding.code == "out-of-memory" for finding in report.findings)
                    return report, report.ok or (adapted.ever_runs() and not is_full), ""
            except Unsupported as reason:
                return None, False, str(reason)
            except Exception as error:  # a bug of ours must not end the user's training
                return None, False, f"trainkit met an error of its own, {first_line(error)}"

        with console.verbosity(self.config.verbose, ranks.is_main):
            return strategy_for(ranks, adapter.model).with_whole_model(work)

    def _announce(self, report: Report, cause: Exception | None = None) -> None:
        assert self._records is not None
        self.report = report
        if self._records.rank == 0:
            with console.verbosity(self.config.verbose):
                verdict.show(report)
        verdict.write(report, self._records.run.run_dir, self._records.journal)
        if not report.ok:
            raise PreflightError(report.findings) from cause

    def _testing_doubt(self, training_step: Callable[..., Any]) -> Callable[..., Any]:
        """If our step failed on every batch, that is the user's bug only if the trainer's own first step fails too."""
        if (report := self._doubted) is None:
            return training_step

        @wraps(training_step)
        def first_step(*args: Any, **kwargs: Any) -> Any:
            try:
                result = training_step(*args, **kwargs)
            except Exception as error:
                if not isinstance(error, torch.OutOfMemoryError):  # which a search for the batch size waits for
                    self._announce(report, error)
                raise
            self._skip(f"the step works only inside the trainer. Outside: {report.findings[0].message.rstrip('.')}")
            return result

        return first_step

    def _skip(self, reason: str) -> None:
        assert self._records is not None
        self._records.run.report(PREFLIGHT_SKIPPED.finding(f"Preflight did not run, since {reason}."))

    def _on_batch(self, epoch: int, number: int, indices: list[Any] | None) -> None:
        if self._sitting is not None:
            run = self._sitting.run
            earlier = run.batches if run.step == self._batches_step else ()
            run.batches, run.epoch = [*earlier, Batch(epoch, number, indices)], epoch + 1
            self._batches_step = run.step

    def _on_validation(self, measure: Callable[[], Mapping[str, float]]) -> None:
        if self._sitting is not None:
            self._sitting.on_validation(measure)
            self._stop_if_fatal()

    def _stop_if_fatal(self) -> None:
        """With `checks.strict`, a warning is."""
        if self._records is not None and self._records.journal.fatal:
            self._close(failure := TrainingFailure(self.findings))
            raise failure


def config_for(run_dir: str | Path | None, config: Mapping[str, Any] | None) -> Config:
    if not isinstance(config, Mapping | None):
        raise SettingsError(f"config must be a mapping, not {type(config).__name__}")
    given = dict(flatten(config or {})) | ({} if run_dir is None else {"run_dir": str(run_dir)})
    resolved = settings.from_python({"debug": True} | given)
    for key in given:
        if key not in _SETTINGS and not key.startswith("checks."):
            raise SettingsError(f"{key} is the trainer's own business; config takes {', '.join(_SETTINGS)} and checks")
    if resolved.debug == "only":
        raise SettingsError("debug=only cannot stop another trainer; run python -m trainkit.check on the script")
    return resolved
