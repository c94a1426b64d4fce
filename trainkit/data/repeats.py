"""Notices a stream that does not give the same batches when a resume reads its epoch again."""

from collections.abc import Callable, Sequence

from trainkit.data.batches import tensors
from trainkit.data.contents import checksum, glance
from trainkit.data.source import Batch


class FirstBatch:
    def __init__(self) -> None:
        self.seen: Sequence[int] | None = None  # its epoch and its checksum
        self._expected: Sequence[int] | None = None
        self._if_not: Callable[[], None] = lambda: None

    def expect(self, seen: Sequence[int] | None, if_not: Callable[[], None]) -> None:
        self._expected, self._if_not = seen, if_not

    def note(self, batch: Batch) -> None:
        if batch.error is None:
            self.seen = [batch.epoch, checksum({name: glance(t) for name, t in tensors(batch.data).items()})]
            if self._expected and self._expected[0] == batch.epoch and self._expected[1] != self.seen[1]:
                self._if_not()
