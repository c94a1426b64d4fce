"""A view of the file system in which a script may overwrite and remove what it likes, and the user loses nothing."""

import os
import shutil
from contextlib import suppress

_DEVICES = ("/dev/", "/proc/", "/sys/")
# What a tracker or a framework's logger writes before the first step is no download, and is not worth keeping.
_LOGS = ("events.out.tfevents", f"{os.sep}lightning_logs{os.sep}", f"{os.sep}wandb{os.sep}", f"{os.sep}.hydra{os.sep}")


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
        self._folders: list[str] = []

    def for_reading(self, path: str) -> str:
        full = os.path.realpath(path)
        return self._in_mirror(full) if self._is_moved(full) else path

    def for_writing(self, path: str, truncates: bool) -> str:
        full = os.path.realpath(path)
        if self._is_exempt(path) or self._is_exempt(full):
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
            self._link(full, self._prepared(full))
            self.moved.add(full)
        self.diverted[full] = None
        copy = self._prepared(full)
        if os.path.islink(copy):
            original = os.readlink(copy)
            os.unlink(copy)
            if not truncates:
                shutil.copyfile(original, copy)
        return copy

    def is_protected(self, path: str) -> bool:
        full = os.path.realpath(path)
        return os.path.isfile(full) and not (self._is_exempt(path) or self._is_exempt(full) or full in self.created)

    def for_folder(self, path: str) -> str:
        """A new folder is a real one, since code that we do not see may write into it."""
        full = _entry(path)
        if self._is_moved(full):
            return self._prepared(full)
        if not os.path.lexists(full) and not self._is_exempt(full):
            self._folders.append(full)
        return path

    def for_removal(self, path: str) -> str | None:
        """None if there is nothing left to do."""
        full = _entry(path)
        if self._is_moved(full):
            return self._in_mirror(full)
        if full in self.created or self._is_exempt(full) or not os.path.lexists(full):
            self.created.pop(full, None)
            return path
        shutil.rmtree(self._in_mirror(full), ignore_errors=True)
        self.moved.add(full)
        if full not in self._folders:
            self.spared[full] = None
        return None

    def rename(self, source: str, target: str) -> None:
        old, new = _entry(source), _entry(target)
        if self._is_exempt(old) and self._is_exempt(new):
            return os.replace(source, target)
        if self.keeps_new and self._is_new(old) and not self._is_moved(new) and not os.path.lexists(new):
            return self._finish_download(old, new)
        os.lstat(self.for_reading(source))  # a missing source is the script's own error
        destination = new if self._is_exempt(new) else self._prepared(new)
        if self._is_moved(old) or self._is_exempt(old) or old in self.created:
            shutil.move(self.for_removal(source) or source, destination)
        elif self._is_exempt(new):  # writing through a link there would reach the original
            (shutil.copytree if os.path.isdir(old) else shutil.copyfile)(old, destination)
            self.for_removal(source)
        else:
            self._link(old, destination)
            self.for_removal(source)
        if not self._is_exempt(new):
            self.diverted.pop(old, None)
            self.moved.add(new)
            self.diverted[new] = None
        return None

    def entries(self, path: str) -> list[os.DirEntry[str]] | None:
        """What the script should find in a folder, or None if that is what is there."""
        full = os.path.realpath(path)
        if self._is_moved(full):
            return list(os.scandir(self._in_mirror(full)))
        if not any(os.path.dirname(moved) == full for moved in self.moved):
            return None
        written = os.scandir(self._in_mirror(full)) if os.path.isdir(self._in_mirror(full)) else ()
        real = [entry for entry in os.scandir(path) if os.path.join(full, entry.name) not in self.moved]
        return real + [entry for entry in written if os.path.join(full, entry.name) in self.moved]

    def clean(self) -> None:
        """Removes the logs that were begun, and the new folders that stayed empty."""
        for path in self.logs & self.created.keys():
            del self.created[path]
            self.diverted[path] = None
            with suppress(OSError):
                os.unlink(path)
        for folder in reversed(self._folders):
            with suppress(OSError):
                os.rmdir(folder)

    def _finish_download(self, old: str, new: str) -> None:
        os.replace(old, new)

        def renamed(path: str) -> str:
            return new + path.removeprefix(old) if _lies_in(path, old) else path

        self.created = dict.fromkeys(map(renamed, self.created))
        self._folders = list(map(renamed, self._folders))

    def _is_new(self, full: str) -> bool:
        return not self._is_moved(full) and (full in self.created or full in self._folders)

    def _link(self, full: str, destination: str) -> None:
        """Shows the user's file or folder in the mirror, without copying it."""
        if os.path.isdir(full):
            os.makedirs(destination, exist_ok=True)
            for name in os.listdir(full):
                self._link(os.path.join(full, name), os.path.join(destination, name))
        elif os.path.exists(full):
            with suppress(FileNotFoundError):
                os.unlink(destination)
            os.symlink(full, destination)

    def _is_moved(self, full: str) -> bool:
        while full not in self.moved and full != (parent := os.path.dirname(full)):
            full = parent
        return full in self.moved

    def _is_exempt(self, path: str) -> bool:
        is_device = path.startswith(_DEVICES) and not path.startswith("/dev/shm/")
        return is_device or _lies_in(path, self._scratch) or f"{os.sep}__pycache__" in path

    def _in_mirror(self, full: str) -> str:
        return self._mirror + full

    def _prepared(self, full: str) -> str:
        os.makedirs(os.path.dirname(self._in_mirror(full)), exist_ok=True)
        return self._in_mirror(full)


def outermost(paths: dict[str, None]) -> list[str]:
    """Less those that lie in a folder which is listed itself."""
    return [path for path in paths if os.path.dirname(path) not in paths]


def _entry(path: str) -> str:
    """Its full path, which for a link is that of the link itself."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _lies_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)
