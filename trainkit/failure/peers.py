"""Decides, without a collective, which of several failing ranks saves the run's state."""

import re
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from trainkit.failure import folders
from trainkit.findings import Code, Finding

_PATIENCE_SECONDS = 10.0
_LOST_PEER = re.compile(r"gloo/transport|caused pair closure|NCCL (communicator|error)")


SECONDARY_FAILURE = Code(
    "secondary-failure",
    severity="info",
    stage="failure",
    means="this rank stopped because another failed. It is always `info`.",
    measured="another rank had the bad step or was first to fail, or a collective reports a lost peer. A rank that "
    "still waits three seconds after the other's failure is saved exits with 1.",
    fix="read the failed rank's finding in `findings.jsonl`.",
    limits="a network fault looks like a lost peer, and ranks may fail at once for different reasons.",
)


def is_lost_peer(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


class Claim:
    """A file that the first failing rank creates, and fills in once its failure is saved and explained."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._path, self._rank = run_dir / folders.IN_FLIGHT / "failed", rank
        self._is_ours = False

    def acquire(self) -> bool:
        try:
            self._path.touch(exist_ok=self._is_ours)
        except FileExistsError:
            return False
        except OSError:  # better that every rank tries to save than that none does
            pass
        self._is_ours = True
        return True

    def is_taken(self) -> bool:
        # A network file system may go on saying that a file does not exist, until its folder is listed.
        return self._is_ours or any(self._path.parent.glob(f"{self._path.name}*"))

    def wait_for_another(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    def mark_saved(self) -> None:
        with suppress(OSError):
            self._path.write_text(str(self._rank))

    def failed_rank(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self._path.read_text())
        return None


def secondary(step: int, failed_rank: int | None, error: str = "") -> Finding:
    who = "another rank" if failed_rank is None else f"rank {failed_rank}"
    evidence = {"secondary": True} | ({"error": error} if error else {})
    message = f"This rank's error is secondary: it stopped because {who} failed."
    return SECONDARY_FAILURE.finding(message, step=step, evidence=evidence)
