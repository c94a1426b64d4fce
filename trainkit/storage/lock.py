"""The lock on a live run's folder. It ends with the process that took it, however that ends, and not before."""

import fcntl
import os
import struct
from pathlib import Path

_held: dict[Path, int] = {}  # this process's locks, with their descriptors


def acquire(path: Path) -> bool:
    """False if another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    if not _try(descriptor, fcntl.F_WRLCK):
        os.close(descriptor)
        return False
    _held[path] = descriptor
    return True


def release(path: Path) -> None:
    if (descriptor := _held.pop(path, None)) is not None:
        _try(descriptor, fcntl.F_UNLCK)  # a child that has only just been forked may still have it open
        os.close(descriptor)


def is_held(path: Path) -> bool:
    if path in _held:  # known even where the file system has no locks
        return True
    try:
        with path.open("rb") as file:
            return not _try(file.fileno(), fcntl.F_RDLCK)
    except OSError:
        return False


def _try(descriptor: int, kind: int) -> bool:
    # These locks belong to the open file. One from `lockf` belongs to the process, which loses it on closing any
    # descriptor of the file, as copying the folder does. Both kinds see the `lockf` lock of an earlier version.
    try:
        if command := getattr(fcntl, "F_OFD_SETLK", None):  # Linux
            fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        else:
            operation = {fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_UNLCK: fcntl.LOCK_UN}[kind]
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # some cluster file systems have no locks, which is no reason not to train
        pass
    return True


def _close_in_child() -> None:
    """Or a loader's worker that outlives a killed run would keep its folder locked."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_close_in_child)
