"""The built-in callback behind `trackers`: what is sent to them and when, and that none can harm the training."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from trainkit.callbacks import Run
from trainkit.callbacks.tracked import Ending, Tracked, check_names
from trainkit.callbacks.tracked_mlflow import MLflowRun
from trainkit.callbacks.tracked_wandb import WandbRun
from trainkit.data import generators_kept
from trainkit.findings import Code, Finding, Interrupted, PreflightError, TrainingFailure, first_line, to_json
from trainkit.storage import store
from trainkit.storage.history import Row, read_lines
from trainkit.storage.run_folder import FINDINGS, TRACKERS
from trainkit.storage.session import Session

if TYPE_CHECKING:
    from PIL.Image import Image

_KINDS: dict[str, type[Tracked]] = {"mlflow": MLflowRun, "wandb": WandbRun}
_EXIT_SECONDS = 20.0  # how long the trackers may hold up a rank that is about to exit

TRACKER_FAILED = Code(
    "tracker-failed",
    severity="warning",
    stage="training",
    means="a tracker raised an error, and gets no more of this attempt. Training and the other trackers go on.",
    measured="an exception while it starts, logs or ends. `checks.strict` leaves it a warning.",
    fix="check its login, its server and its variables. `metrics.jsonl` has every step, and a resume tries it again.",
    limits="the fault may have been temporary.",
    about_learning=False,
)


class Trackers:
    def __init__(self, names: Sequence[str]) -> None:
        check_names(names)
        self._names = list(dict.fromkeys(names))
        self._runs: list[Tracked] = []  # on the first rank, while it trains
        self._dropped: set[str] = set()
        self._unsent: Row | None = None  # the latest step, which is sent if it turns out to be the last
        self._needs_flush, self._findings_size = False, 0

    @contextmanager
    def opened(self, session: Session) -> Iterator[None]:
        """Starts or continues the tracked runs, and ends them as the block ends."""
        self._session, self._thread = session, threading.current_thread()
        session.journal.listeners.append(self._on_finding)
        try:
            self._start()
            yield
        except (Interrupted, KeyboardInterrupt):
            self._end("interrupted")
            raise
        except BaseException as error:
            self._end("failed", error.findings if isinstance(error, TrainingFailure | PreflightError) else ())
            raise
        else:
            self._end("finished")
        finally:
            session.journal.listeners.remove(self._on_finding)

    def on_start(self, run: Run) -> None:
        if self._runs:
            run._outlets.append(self)
            self._send_findings()

    def on_step(self, run: Run, row: Row) -> None:
        if not self._runs:
            return
        if self._needs_flush:
            self._each(lambda tracked: tracked.flush())
            self._needs_flush = False
        self._unsent = row.copy()
        if run.step % run.config.log_every == 0 or run.step == 1:
            self._send_step()
            self._send_findings()

    def on_validation(self, run: Run, metrics: Row) -> None:
        self.scalars(metrics, run.step)

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        if numbers := {name: float(value) for name, value in values.items()}:
            self._each(lambda tracked: tracked.scalars(numbers, int(step)))

    def image(self, name: str, picture: Image, step: int) -> None:
        self._each(lambda tracked: tracked.image(name, picture, step))

    def text(self, name: str, text: str, step: int) -> None:
        self._each(lambda tracked: tracked.text(name, text, step))

    def _start(self) -> None:
        session = self._session
        if not session.ranks.is_main:
            return
        path, step = session.run_dir / TRACKERS, session.state.progress.step
        ids = next((record for record in read_lines(path) if isinstance(record, dict)), {})

        def start(tracked: Tracked) -> None:
            if (run_id := tracked.start(ids.get(tracked.name))) is not None:
                ids[tracked.name] = run_id
                store.write_text(path, json.dumps(ids))  # at once, since a kill gives no notice
            tracked.settings(session.config.to_dict())

        self._runs = [_KINDS.get(name, Tracked)(name, session.run_dir, step) for name in self._names]
        self._dropped, self._findings_size = set(), 0
        self._each(start)

    def _end(self, ending: Ending, findings: Sequence[Finding] = ()) -> None:
        if not self._runs:
            return
        self._send_step()
        self._send_findings(findings)
        runs, self._runs = self._runs, []
        for tracked in runs:  # one that was dropped too, or it would look as if it were still going
            self._try(tracked, lambda tracked: tracked.end(ending))

    def _on_finding(self, finding: Finding) -> None:
        """The watchdog reports this just before it ends a process that waits in vain for a failed rank."""
        if finding.code == "secondary-failure" and threading.current_thread() is not self._thread:
            closing = threading.Thread(target=self._end, args=("failed",), daemon=True)
            closing.start()
            closing.join(_EXIT_SECONDS)

    def _send_step(self) -> None:
        row, self._unsent = self._unsent, None
        if row is not None:
            step = row.pop("step")
            self.scalars(row, step)

    def _send_findings(self, more: Sequence[Finding] = ()) -> None:
        """All of them whenever there are new ones. The file has those of every rank and of earlier attempts."""
        path, size, records = self._session.run_dir / FINDINGS, 0, []
        with suppress(OSError):
            size = path.stat().st_size
            if size == self._findings_size and not more:
                return
            records = list(read_lines(path))
        self._findings_size = size
        # A rank that does not share this disk has left no line there.
        records += [record for found in more if (record := json.loads(to_json(found.to_dict()))) not in records]
        if records:
            step = self._session.state.progress.step
            self._each(lambda tracked: tracked.findings([Finding.from_dict(record) for record in records], step))

    def _each(self, work: Callable[[Tracked], None]) -> None:
        self._needs_flush = True
        for tracked in self._runs:
            if tracked.name not in self._dropped:
                self._try(tracked, work)

    def _try(self, tracked: Tracked, work: Callable[[Tracked], None]) -> None:
        session = self._session
        try:
            with generators_kept(session.ranks.device):
                work(tracked)
        except (Exception, SystemExit) as error:
            if tracked.name not in self._dropped and TRACKER_FAILED.name not in session.config.checks.ignore:
                message = f"The tracker {tracked.name} failed, and gets no more of this run: {first_line(error)}"
                hint = "Training is not affected, and metrics.jsonl has every step."
                step = session.state.progress.step
                session.journal.record(TRACKER_FAILED.finding(message, [tracked.name], step=step, help=hint))
            self._dropped.add(tracked.name)
