"""A view of the file system in which a script may overwrite and remove what it likes, and the user loses nothing."""

import errno
import os
import shutil
from collections.abc import Collection
from contextlib import suppress

# What a tracker or a framework's logger writes before the first step is no download, and is not worth keeping.
_LOGS = ("events.out.tfevents", "/lightning_logs/", "/hparams.yaml", "/.hydra/")


class Overlay:
    """Says which path to use in place of the script's. It is called with the real functions of `os` in force.

    Once a path is `moved`, its truth is in the mirror: a file there if it was written, and none if it was removed.
    """

    def __init__(self, scratch: str) -> None:
        self._scratch, self._mirror = scratch, os.path.join(scratch, "mirror")
        self.keeps_new = True  # downloads and caches are made before the model first runs
        self.moved: set[str] = set()
        self.diverted: dict[str, None] = {}
        self.spared: dict[str, None] = {}
        self.created: dict[str, None] = {}
        self.logs: set[str] = set()  # created, but written to during training, and so removed at the end
        self._folders: dict[str, None] = {}  # that the script has made

    def for_reading(self, path: str) -> str:
        full = self._resolved(path)
        return self._in_mirror(full) if self._is_moved(full) else path

    def for_writing(self, path: str, truncates: bool) -> str:
        full = self._resolved(path)
        if _is_device(path) or self._is_exempt(full):
            return path
        if not self._is_moved(full):
            if full in self.created:
                self.logs.update(() if self.keeps_new else (full,))
                return path
            if not os.path.isfile(full) and (os.path.exists(full) or not os.path.isdir(os.path.dirname(full))):
                return path  # a pipe, or an error that the script should get
            if self.keeps_new and not os.path.exists(full) and not any(mark in full for mark in _LOGS):
                self.created[full] = None
                return path
            self._show(full, self._prepared(full))
            self.moved.add(full)
        self.diverted[full] = None
        copy = self._prepared(full)
        if os.path.islink(copy):
            original = os.path.realpath(copy)
            os.unlink(copy)
            if not truncates and os.path.exists(original):
                shutil.copyfile(original, copy)
        return copy

    def is_protected(self, path: str) -> bool:
        full = os.path.realpath(path)
        return os.path.isfile(full) and not (_is_device(path) or self._is_exempt(full) or full in self.created)

    def for_folder(self, path: str) -> str:
        """A new folder is a real one, since code that we do not see may write into it."""
        full = self._entry(path)
        if self._is_moved(full):
            return self._prepared(full)
        if not os.path.lexists(full) and not self._is_exempt(full):
            self._folders[full] = None
        return path

    def for_removal(self, path: str) -> str | None:
        """None if there is nothing left to do."""
        full = self._entry(path)
        if self._is_moved(full):
            return self._in_mirror(full)
        if self._is_exempt(full) or not os.path.lexists(full):
            return path
        shutil.rmtree(self._in_mirror(full), ignore_errors=True)
        if self._is_new(full):
            return path
        self.moved.add(full)
        self.spared[full] = None
        return None

    def rename(self, source: str, target: str) -> None:
        old, new = self._entry(source), self._entry(target)
        is_download = self.keeps_new and self._is_new(old) and not self._is_moved(new) and not os.path.lexists(new)
        if is_download or (self._is_exempt(old) and self._is_exempt(new)):
            os.replace(source, target)
            self._note_renamed(old, new)
            return
        os.lstat(self.for_reading(source))  # a missing source is the script's own error
        if self._is_exempt(new):  # so that a write there cannot reach the original
            (shutil.copytree if os.path.isdir(old) else shutil.copyfile)(self.for_reading(source), new)
        else:
            self._bring(old, self._prepared(new))
            self.moved.add(new)
            self.diverted.pop(old, None)
            self.diverted[new] = None
        if (left := self.for_removal(source)) is not None and os.path.lexists(left):
            shutil.rmtree(left) if os.path.isdir(left) and not os.path.islink(left) else os.unlink(left)

    def link(self, source: str, target: str) -> None:
        """A file of the user's is copied, since a write to its hard link would change it."""
        os.stat(seen := self.for_reading(source))
        if os.path.lexists(self.for_reading(target)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        made = self.for_writing(target, truncates=True)
        is_safe = not self.is_protected(seen) and os.stat(seen).st_dev == os.stat(os.path.dirname(made) or ".").st_dev
        (os.link if is_safe else shutil.copyfile)(seen, made)

    def entries(self, path: str) -> list[os.DirEntry[str]] | None:
        """What the script should find in a folder, or None if that is what is there."""
        full = self._resolved(path)
        if self._is_moved(full):
            return list(os.scandir(self._in_mirror(full)))
        if not any(os.path.dirname(moved) == full for moved in tuple(self.moved)):
            return None
        written = os.scandir(self._in_mirror(full)) if os.path.isdir(self._in_mirror(full)) else ()
        real = [entry for entry in os.scandir(path) if os.path.join(full, entry.name) not in self.moved]
        return real + [entry for entry in written if os.path.join(full, entry.name) in self.moved]

    def clean(self) -> None:
        """Removes the logs that were begun, and the new folders that stayed empty."""
        for path in self.logs & self.created.keys():
            self.diverted[path] = None
            with suppress(OSError):
                os.unlink(path)
        for folder in reversed(self._folders):
            with suppress(OSError):
                os.rmdir(folder)
        self.created = dict.fromkeys(filter(os.path.lexists, self.created))

    def _bring(self, old: str, destination: str) -> None:
        """Puts what the script sees at `old` in the mirror."""
        if self._is_moved(old):
            os.replace(self._in_mirror(old), destination)
        elif os.path.isdir(old) and not os.path.islink(old):
            os.makedirs(destination, exist_ok=True)
            for entry in self.entries(old) or os.scandir(old):
                if os.path.lexists(self.for_reading(inner := os.path.join(old, entry.name))):
                    self._bring(inner, os.path.join(destination, entry.name))
        elif self._is_exempt(old) or self._is_new(old):
            with suppress(FileNotFoundError):
                os.unlink(destination)
            shutil.move(old, destination)
        else:
            self._show(old, destination)

    def _show(self, full: str, destination: str) -> None:
        """Shows a file of the user's in the mirror, without copying it."""
        with suppress(FileNotFoundError):
            os.unlink(destination)
        if os.path.exists(full):
            os.symlink(full, destination)

    def _note_renamed(self, old: str, new: str) -> None:
        def renamed(path: str) -> str:
            return new + path.removeprefix(old) if _lies_in(path, [old]) else path

        self.created = dict.fromkeys(map(renamed, self.created))
        self._folders = dict.fromkeys(map(renamed, self._folders))

    def _is_new(self, full: str) -> bool:
        return not self._is_moved(full) and (full in self.created or _lies_in(full, self._folders))

    def _is_moved(self, full: str) -> bool:
        return _lies_in(full, self.moved)

    def _is_exempt(self, full: str) -> bool:
        return _is_device(full) or _lies_in(full, [self._scratch]) or "/__pycache__" in full

    def _entry(self, path: str) -> str:
        """Its full path, which for a link is that of the link itself."""
        folder, name = os.path.split(path.rstrip("/") or "/")
        folder, name = (folder, name) if name not in (".", "..") else os.path.split(os.path.realpath(path))
        folder = os.path.realpath(folder)
        if self._is_moved(folder):  # a link that the script has made in the mirror may lead out of it
            folder = os.path.realpath(self._in_mirror(folder)).removeprefix(self._mirror)
        return os.path.join(folder, name)

    def _resolved(self, path: str) -> str:
        entry = self._entry(path)
        return entry if self._is_moved(entry) else os.path.realpath(entry)

    def _in_mirror(self, full: str) -> str:
        return self._mirror + full

    def _prepared(self, full: str) -> str:
        os.makedirs(os.path.dirname(self._in_mirror(full)), exist_ok=True)
        return self._in_mirror(full)


def outermost(paths: Collection[str]) -> list[str]:
    """Less those that lie in a folder which is listed itself."""
    return [path for path in paths if not _lies_in(os.path.dirname(path), paths)]


def _is_device(path: str) -> bool:
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")


def _lies_in(path: str, others: Collection[str]) -> bool:
    while path not in others and path != (parent := os.path.dirname(path)):
        path = parent
    return path in others
