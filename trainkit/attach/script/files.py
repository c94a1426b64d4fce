"""Puts the overlay behind each function by which Python code reaches a file."""

import builtins
import functools
import importlib
import inspect
import io
import os
import pkgutil
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import safetensors
import torch

from trainkit.attach.script.overlay import Overlay

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_Route = Callable[[str, dict[str, Any]], str | None]  # from a path and the other arguments; None skips the call


class WriteStopped(PermissionError):
    """A write to a user's file came by a way that cannot be diverted."""


class FileGuard:
    """It stays in place until the process ends, since any module may by then hold its functions."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self._inside = threading.local()
        self._writing: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        importlib.import_module("safetensors.torch")
        wrappers = {id(function): wrapper for function, wrapper in self._wrappers()}
        # By identity, so that `from os import remove` is found too. The import system keeps to the built-in modules.
        for module in [builtins, *(each for each in list(sys.modules.values()) if inspect.ismodule(each))]:
            if module is builtins or "__file__" in vars(module):
                found = {name: wrappers[id(value)] for name, value in vars(module).items() if id(value) in wrappers}
                vars(module).update(found)
        numpys: Any = importlib.import_module("numpy.lib._datasource")  # savetxt keeps `open` in a table
        numpys._file_openers._file_openers[None] = io.open
        sys.addaudithook(self._audit)

    def begin_training(self) -> None:
        """From now on, nothing that is written stays. A file that is still open is a log."""
        self.overlay.keeps_new = False
        with self._unguarded():
            self.overlay.logs.update(os.path.realpath(path) for file, path in self._writing.items() if not file.closed)

    def close(self) -> None:
        """Lets this thread write. A thread of the script's stays guarded."""
        self._inside.now = True
        self.overlay.clean()

    def _wrappers(self) -> Iterator[tuple[Any, Any]]:
        overlay = self.overlay

        def read(path: str, _: Any) -> str:
            return overlay.for_reading(path)

        def overwrite(path: str, _: Any) -> str:
            return overlay.for_writing(path, truncates=True)

        def change(path: str, _: Any) -> str:
            return overlay.for_writing(path, truncates=False)

        def by_mode(path: str, others: dict[str, Any]) -> str:
            mode = str(others.get("mode", others.get("second", "r")))
            return overlay.for_writing(path, "w" in mode) if set(mode) & set("wax+") else read(path, others)

        def by_flags(path: str, others: dict[str, Any]) -> str:
            flags = others.get("flags", others.get("second", 0))
            return overlay.for_writing(path, bool(flags & os.O_TRUNC)) if flags & _WRITE_FLAGS else read(path, others)

        def touch(path: str, _: Any) -> str | None:
            return None if overlay.is_protected(seen := overlay.for_reading(path)) else seen

        def remove(path: str, _: Any) -> str | None:
            return overlay.for_removal(path)

        yield io.open, self._noting_logs(self._routed(io.open, by_mode, "file"))
        yield os.open, self._routed(os.open, by_flags)
        yield os.mkdir, self._routed(os.mkdir, lambda path, _: overlay.for_folder(path))
        yield os.truncate, self._routed(os.truncate, change)
        for toucher in (os.chmod, os.utime):
            yield toucher, self._routed(toucher, touch)
        for reader in (os.stat, os.lstat, os.access):
            yield reader, self._routed(reader, read, only_reads=True)
        for remover in (os.remove, os.unlink, os.rmdir, shutil.rmtree):
            yield remover, self._routed(remover, remove)
        yield os.symlink, self._routed(os.symlink, overwrite, "dst", 1)
        yield os.link, self._joining(os.link, overlay.link)
        for renamer in (os.rename, os.replace):
            yield renamer, self._joining(renamer, overlay.rename)
        yield os.scandir, self._listing(os.scandir, _Entries)
        yield os.listdir, self._listing(os.listdir, lambda entries: [entry.name for entry in entries])
        # These open their files in compiled code.
        yield torch.save, self._routed(torch.save, overwrite, "f", 1, is_final=False)
        yield torch.load, self._routed(torch.load, read, "f", is_final=False)
        yield torch.jit.save, self._routed(torch.jit.save, overwrite, "f", 1, is_final=False)
        yield torch.jit.load, self._routed(torch.jit.load, read, "f", is_final=False)
        yield safetensors.serialize_file, self._routed(safetensors.serialize_file, overwrite, "filename", 1)
        yield safetensors.safe_open, self._routed(safetensors.safe_open, read, "filename")
        scripted: Any = torch.jit.RecursiveScriptModule
        scripted.save = self._routed(scripted.save, overwrite, "f", 1, is_final=False)

    def _routed(
        self,
        function: Any,
        route: _Route,
        name: str = "path",
        at: int = 0,
        only_reads: bool = False,
        is_final: bool = True,
    ) -> Any:
        """The path is the argument `name`, or else the one `at`. Unless `is_final`, it may go on to open others."""

        def call(*args: Any, **kwargs: Any) -> Any:
            given = args[at] if len(args) > at else kwargs.get(name)
            if not self._applies(given) or (only_reads and not self.overlay.moved):
                return function(*args, **kwargs)
            with self._unguarded():
                path = _text(given, kwargs.get("dir_fd"))
                routed = route(path, kwargs | ({"second": args[1]} if len(args) > 1 else {}))
                if routed is None:
                    return None
                if routed != path and len(args) > at:
                    args = (*args[:at], routed, *args[at + 1 :])
                elif routed != path:
                    kwargs[name] = routed
                if is_final and "opener" not in kwargs:
                    return function(*args, **kwargs)
            return function(*args, **kwargs)

        return _Function(function, call)

    def _noting_logs(self, opening: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            file = opening(*args, **kwargs)
            if self.overlay.keeps_new and isinstance(getattr(file, "name", None), str) and file.writable():
                self._writing[file] = os.path.abspath(file.name)
            return file

        return _Function(opening, call)

    def _joining(self, function: Any, instead: Callable[[str, str], None]) -> Any:
        """For a function that takes two paths."""

        def call(src: Any, dst: Any, **kwargs: Any) -> Any:
            if not self._applies(src):
                return function(src, dst, **kwargs)
            with self._unguarded():
                return instead(_text(src, kwargs.get("src_dir_fd")), _text(dst, kwargs.get("dst_dir_fd")))

        return _Function(function, call)

    def _listing(self, function: Any, present: Callable[[list[os.DirEntry[str]]], Any]) -> Any:
        def call(path: Any = ".") -> Any:
            if not (self.overlay.moved and self._applies(path)):
                return function(path)
            with self._unguarded():
                entries = self.overlay.entries(_text(path))
            return function(path) if entries is None else present(entries)

        return _Function(function, call)

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & _WRITE_FLAGS and self._applies(details[0]):
            with self._unguarded():
                if self.overlay.is_protected(path := _text(details[0])):
                    raise WriteStopped(f"the check does not let the script write to {path}")

    def _applies(self, path: Any) -> bool:
        return isinstance(path, str | bytes | os.PathLike) and not getattr(self._inside, "now", False)

    @contextmanager
    def _unguarded(self) -> Iterator[None]:
        self._inside.now = True
        try:
            yield
        finally:
            self._inside.now = False


class _Function:
    """Like a built-in function, and unlike a Python one, it does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call, self._binds = call, inspect.isfunction(original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__module__}:{vars(self)['__qualname__']}",)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return functools.partial(self, owner) if self._binds and owner is not None else self


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _text(path: Any, folder: int | None = None) -> str:
    text = os.fsdecode(path)
    return text if folder is None else os.path.join(os.path.realpath(f"/dev/fd/{folder}"), text)
