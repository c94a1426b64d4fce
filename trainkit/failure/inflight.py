"""Records what each rank is working on in a memory-mapped file, which survives even SIGKILL."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.failure.folders import IN_FLIGHT, mapped_file

_SIZE = 1 << 16
_encode = json.JSONEncoder(check_circular=False, default=str).encode


class InFlight:
    """Writing a record costs no system call, and the kernel keeps it however the process ends."""

    def __init__(self, run_dir: Path, rank: int, ranks: int) -> None:
        self._path = run_dir / IN_FLIGHT / f"rank-{rank}.json"
        who = b'{"rank": %d, "ranks": %d, ' % (rank, ranks)
        self._template, self._length = who + b'"step": %d, "phase": "%b", "epoch": %d, "batch": %d, "samples": %b}', 0
        self._memory = mapped_file(self._path, _SIZE)

    def write(self, step: int, phase: str, epoch: int, batch: int, samples: Any = None) -> None:
        """`epoch` and `batch` are the position in the training data, and count from 0."""
        listed = b"%a" % (samples or [],)
        if listed.strip(b"[], 0123456789"):  # the repr of integers is already JSON, and the encoder is slow
            listed = _encode(samples).encode()
        record = self._template % (step, phase.encode(), epoch, batch, listed)
        if len(record) > _SIZE:
            self.write(step, phase, epoch, batch)
            return
        padded = record.ljust(self._length)
        self._memory[: len(padded)], self._length = padded, len(record)

    def remove(self) -> None:
        self._memory.close()
        with suppress(OSError):
            self._path.unlink()
