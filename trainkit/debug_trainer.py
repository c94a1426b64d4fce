"""The stages of preflight, then the ordinary fit with the Babysitter on."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trainkit.babysitter.callback import Babysitter
from trainkit.callbacks.hooks import as_tuple
from trainkit.engine import StopSignals
from trainkit.findings import PreflightError, Report, console, terminal, to_json
from trainkit.preflight.stages import run_preflight
from trainkit.report import keep_debug_preview, keep_worst, refresh
from trainkit.trainer import Trainer


class DebugTrainer(Trainer):
    """A Trainer, with the same arguments, that looks for bugs before the first step and keeps watching."""

    def __init__(self, *arguments: Any, callbacks: Sequence[Any] = (), **keywords: Any) -> None:
        callbacks = as_tuple(callbacks)
        if not any(isinstance(callback, Babysitter) for callback in callbacks):
            callbacks = (*callbacks, Babysitter())
        super().__init__(*arguments, callbacks=callbacks, **keywords)
        self.config.debug = self.config.debug or True
        self._report: Report | None = None
        self._report_written = False

    def preflight(self) -> Report:
        """Runs every check and leaves no trace on the run. Writes files only if `run_dir` is set."""
        session = self._session
        own = [callback for callback in self.callbacks if not isinstance(callback, Babysitter)]
        with session.opened(write=self.config.run_dir is not None):
            report = session.strategy.with_whole_model(
                lambda: run_preflight(
                    session.step,
                    session.planned_steps(),
                    has_callbacks=bool(own),
                    adds_metrics=any(hasattr(callback, "on_validation") for callback in own),
                    done=(session.state.progress.step, session.state.progress.position.epoch),
                )
            )
            self._report, self._report_written = report, False
            if session.ranks.is_main:
                alarming = any(finding.severity != "info" for finding in report.findings)
                console.show(terminal.render_report(report), logging.WARNING if alarming else logging.INFO)
            self._write_report()
        return report

    def fit(self) -> None:
        """Raises PreflightError, before the first step, if preflight finds an error."""
        session = self._session
        with session.opened():
            if self._report is None and (
                session.origin is None or self.config.checks.on_resume or self.config.debug == "only"
            ):
                self.preflight()
            self._write_report()
            if self._report is not None and not self._report.ok:
                with self._built_in.tracking(session):  # so that the trackers show why it never began
                    raise PreflightError(self._report.findings)
            if self.config.debug != "only":
                super().fit()
            else:
                self._keep_worst(seconds=0.3)
                refresh(session.report_dir)

    def _write_report(self) -> None:
        """Every rank must call it."""
        session = self._session
        if self._report is None or self._report_written or session.folder is None:
            return
        self._report_written = True
        if session.ranks.is_main:
            for finding in self._report.findings:
                session.journal.record(finding, show=False)
            (session.folder.path / "preflight.json").write_text(to_json(asdict(self._report)))
        if self.config.report:
            session.strategy.with_whole_model(lambda: keep_debug_preview(session.run_dir, session.step))
            refresh(session.report_dir)

    def _train(self, signals: StopSignals) -> None:
        started = time.monotonic()
        super()._train(signals)
        self._keep_worst(0 if signals.received else min(max((time.monotonic() - started) / 100, 1), 30))

    def _keep_worst(self, seconds: float) -> None:
        """Every rank must call it."""
        session = self._session
        if self.config.report and session.program.vals:
            done = session.state.progress.step
            session.strategy.with_whole_model(lambda: keep_worst(session.run_dir, session.step, done, seconds))
