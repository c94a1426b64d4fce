"""A thread that notices when a step does not end, writes every stack, and names the rank that lags."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from trainkit.analysis.places import Locator, short_path
from trainkit.failure import folders, peers
from trainkit.failure.monitor import Monitor
from trainkit.findings import Code
from trainkit.storage.session import Session

_PEER_GRACE_SECONDS = 3.0  # time for another rank's exit to raise an ordinary error in this one
_WAITING = "waiting for the other ranks"
_COLLECTIVE_PATHS = (f"torch{os.sep}distributed", f"nn{os.sep}parallel")
# Where the gradients' all-reduce is waited for.
_BLOCKING_FUNCTIONS = ("_engine_run_backward", "to_floats", "wait_for_ranks", "_fetch_notes")


STALLED_STEP = Code(
    "stalled-step",
    severity="warning",
    stage="failure",
    means="a step does not end. The run goes on waiting. It is a warning, or `info` inside a callback.",
    measured="loading, computing or a validation batch takes over `stall_after` (300) seconds, or four times that in "
    "the first step of a compiled model. The message names the rank that lags, and `stalls/rank-N.txt` has the stacks "
    "of its threads and loader workers.",
    fix="look in the stacks for a lock, a read that hangs, or a collective that only some ranks call.",
    limits="your steps may really take this long. Raise `stall_after` then.",
)


class Watchdog:
    def __init__(self, session: Session, monitor: Monitor, claim: peers.Claim) -> None:
        self._session, self._monitor, self._claim = session, monitor, claim
        self._run_dir, self._rank = session.run_dir, session.ranks.rank
        self._first_step, self._main_thread = session.state.progress.step + 1, threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="trainkit-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        session, limit, reported = self._session, self._session.config.stall_after, None
        while not self._stopped.wait(min(1.0, (limit or 4) / 4)):  # polls at least once a second
            if not session.ranks.is_alone and (rank := self._claim.failed_rank()) not in (None, self._rank):
                self._exit_after_peer_failure(rank)
            if session.strategy.shards > 1 and self._claim.is_taken():  # the failed rank needs this one's shards
                session.strategy.release()
            if (heartbeat := self._monitor.heartbeat) is None or limit is None or heartbeat[0] == reported:
                continue
            step, began = heartbeat
            compiling = step == self._first_step and session.program.compiled is not None
            if (waited := time.monotonic() - began) > limit * (4 if compiling else 1):
                reported = step
                with suppress(OSError):
                    self._report(step, waited)

    def _exit_after_peer_failure(self, failed_rank: int | None) -> None:
        """Exits the process. A collective cannot be interrupted, so it would otherwise wait until its time-out."""
        if not self._stopped.wait(_PEER_GRACE_SECONDS):
            self._session.journal.record(peers.secondary(self._session.state.progress.step + 1, failed_rank))
            self._monitor.in_flight.remove()
            os._exit(1)

    def _report(self, step: int, waited: float) -> None:
        session, since = self._session, time.time() - waited
        frames = list(traceback.walk_stack(sys._current_frames()[self._main_thread]))
        code = frames[0][0].f_code
        waiting = not session.ranks.is_alone and (
            code.co_name in _BLOCKING_FUNCTIONS or any(part in code.co_filename for part in _COLLECTIVE_PATHS)
        )
        activity = session.step.activity
        working = "loading a batch" if activity == "load" else f"in {activity}"
        doing = _WAITING if waiting else working
        path = self._stacks_file(self._rank)
        self._write_stacks(path, f"Rank {self._rank}, {waited:.0f} s into step {step}, {doing}")
        place, lagging = Locator(session.program.model).place(frames), [self._rank]
        message = f"Step {step} has stalled for {waited:.0f} s: rank {self._rank} lags, {doing}."
        if waiting:  # a rank that lags reports itself, unless it is frozen
            self._stopped.wait(2)  # for the other ranks to write their stacks
            states = {rank: self._is_waiting(rank, since) for rank in range(session.ranks.size)}
            answers = {rank: state for rank, state in states.items() if state is not None}
            # If all ranks that answer are waiting, the lowest of them reports.
            if self._stopped.is_set() or min(answers, default=None) != self._rank or not all(answers.values()):
                return
            lagging = [rank for rank in states if rank not in answers]
            who = f"rank {', '.join(map(str, lagging))} lags, and does not answer" if lagging else "every rank waits"
            message = f"Step {step} has stalled for {waited:.0f} s: {who}."
        session.journal.report(
            STALLED_STEP.finding(
                message,
                [] if waiting else place.where(),
                severity="info" if activity == "callback" else "warning",
                step=step,
                evidence={"lagging ranks": lagging, "stacks": short_path(str(path))},
                help="The run goes on waiting. If steps are meant to take this long, raise stall_after.",
            )
        )

    def _is_waiting(self, rank: int, since: float) -> bool | None:
        """Whether that rank is waiting too. None if it has written nothing in this stall."""
        with suppress(OSError):
            if (path := self._stacks_file(rank)).stat().st_mtime >= since:
                return _WAITING in path.read_text(errors="replace").partition("\n")[0]
        return None

    def _stacks_file(self, rank: int) -> Path:
        return self._run_dir / "stalls" / f"rank-{rank}.txt"

    def _write_stacks(self, path: Path, heading: str) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            print(heading, end="\n\n", file=file, flush=True)
            faulthandler.dump_traceback(file, all_threads=True)
            shared = folders.stacks_file(self._run_dir, self._rank)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError):
                    before = shared.stat().st_size
                    child.send_signal(signal.SIGURG)  # workers answer with their stacks; others ignore it
                    time.sleep(0.1)
                    if stacks := shared.read_bytes()[before:].decode(errors="replace"):
                        print(f"\nLoader worker, process {child.pid}\n{stacks}", file=file, flush=True)
