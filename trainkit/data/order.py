"""The order of an epoch: the user's sampler, drawn as a function of (seed, epoch)."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainkit.data.generators import generator_state, is_seedable, seed_generator, set_generator_state
from trainkit.data.samplers import unsharded
from trainkit.data.seeding import derive, reseed

# Drawing a chunk at a time keeps memory flat and lets a sampler be endless. The number is part of
# what a seed means: changing it would change the order in which old checkpoints resume.
CHUNK = 256
_COMPARED_BATCHES = 10_000


class Order:
    def __init__(self, loader: DataLoader[Any], seed: int, split: str, shared: bool) -> None:
        self._seed, self._purpose = seed, f"{split}/order"
        self.batched = loader.batch_sampler is not None
        self.sampler: Any = loader.batch_sampler if self.batched else loader.sampler
        if shared:
            self.sampler = unsharded(self.sampler, loader.dataset)

    def draw(self, epoch: int) -> Iterator[list[Any]]:
        """The dataset indices of each batch, for all ranks together. Reseeds the global generators."""
        samplers = nested(self.sampler)
        generators = [value for s in samplers for value in getattr(s, "__dict__", {}).values() if is_seedable(value)]
        batches: Iterator[Any] | None = None
        for number in itertools.count():
            reseed(self._seed, self._purpose, epoch, number)
            # A sampler's own generators are seeded for this chunk, and put back afterwards.
            states = [generator_state(generator) for generator in generators]
            for offset, generator in enumerate(generators):
                seed_generator(generator, (derive(self._seed, self._purpose, epoch, number)[3] + offset) % 2**32)
            try:
                if batches is None:
                    for sampler in samplers:
                        if hasattr(sampler, "set_epoch"):
                            sampler.set_epoch(epoch)
                    batches = iter(self.sampler)
                chunk = [self._as_list(indices) for indices in itertools.islice(batches, CHUNK)]
            finally:
                for generator, state in zip(generators, states, strict=True):
                    set_generator_state(generator, state)
            yield from chunk
            if len(chunk) < CHUNK:
                return

    def batch(self, epoch: int, number: int) -> list[Any] | None:
        """The indices of one batch, if the epoch has that many."""
        return next(itertools.islice(self.draw(epoch), number, None), None)

    def is_stateful(self) -> bool:
        """Whether a user's sampler gives another order when an epoch is drawn again. This may change its state."""
        if all(type(sampler).__module__.startswith(("torch.", "builtins")) for sampler in nested(self.sampler)):
            return False
        first, second = (repr(list(itertools.islice(self.draw(0), _COMPARED_BATCHES))) for _ in range(2))
        return first != second

    def _as_list(self, indices: Any) -> list[Any]:
        if not self.batched:
            return [indices]
        # Always a copy, since a sampler may reuse the list that it yields.
        return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def nested(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *nested(inner)]
