"""Writes a checkpoint from a copy, on a thread, while training goes on."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainkit.analysis import memory
from trainkit.findings import logger
from trainkit.storage.codec import Encoded, Encoder

_WORTH_A_COPY = 32 << 20  # bytes; a smaller state is written in a few hundredths of a second
_HEADROOM = 2  # the copy may take at most half of the memory that is free


class Writer:
    """One write at a time."""

    def __init__(self) -> None:
        self.error: BaseException | None = None  # of the last write, until `wait` has raised it
        self._thread: threading.Thread | None = None

    def write(self, tree: Mapping[str, Any], save: Callable[[Any], Any], background: bool | None) -> None:
        """Calls `save` with the tree. `background` is whether to do so later, or None to go by the size."""
        self.wait()
        if background is False or (copy := _copied(tree, 0 if background else _WORTH_A_COPY)) is None:
            save(tree)
        else:
            self._thread = threading.Thread(target=self._save, args=(save, copy), name="trainkit checkpoint")
            self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self.error = self.error, None, None
        if error is not None:
            raise error

    def _save(self, save: Callable[[Any], Any], copy: Encoded) -> None:
        try:
            save(copy)
        except Exception as error:
            self.error = error


def _copied(tree: Mapping[str, Any], least: int) -> Encoded | None:
    """The tree in main memory, apart from the run's. None if it is too small to be worth that, or too large."""
    encoder = Encoder()
    node = encoder(tree)
    if (size := sum(tensor.nbytes for tensor in encoder.tensors)) < least:
        return None
    try:
        if _HEADROOM * size > memory.read_memory().available:
            raise MemoryError
        copies = [t.to("cpu", memory_format=torch.contiguous_format, copy=True) for t in encoder.tensors]
    except (MemoryError, RuntimeError):  # the second is how torch says so
        logger.debug("Memory is short, so training waits for this checkpoint")
        return None
    return Encoded(node, {str(key): copy for key, copy in enumerate(copies)})
