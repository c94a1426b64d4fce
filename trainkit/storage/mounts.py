"""File operations that a mounted object store may lack. That is no reason not to save, but a real failure is."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_FORBIDDEN = {errno.EACCES, errno.EPERM}


def fsync(descriptor: int) -> None:
    with _passing_over(_UNSUPPORTED):
        os.fsync(descriptor)


def sync(path: Path) -> None:
    # A store's folders are only prefixes of names. For a file, a refusal may mean that its upload has failed.
    with _passing_over({*_FORBIDDEN, errno.EBADF, errno.EISDIR} if path.is_dir() else ()):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fsync(descriptor)
        finally:
            os.close(descriptor)


def chmod(path: Path, mode: int) -> None:
    with _passing_over(_UNSUPPORTED | _FORBIDDEN):
        path.chmod(mode)


def copy(source: Path, target: Path) -> None:
    """A file or a folder. `shutil.copytree` fails where it cannot set modes and times."""
    if source.is_dir():
        target.mkdir()
        for path in source.iterdir():
            copy(path, target / path.name)
    else:
        shutil.copyfile(source, target)
    chmod(target, source.stat().st_mode & 0o777)


@contextmanager
def _passing_over(numbers: Collection[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise
