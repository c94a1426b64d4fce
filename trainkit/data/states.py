"""What a stream's saved state leaves out, and how to tell."""

import copy
import re
from contextlib import suppress
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from trainkit.data.batches import leaves
from trainkit.data.contents import checksum

_OF_DATASET = re.compile("'dataset_state'|'dataset_iter_state'")  # keys in a StatefulDataLoader's state


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_torchdatas(loader: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)


def starts_when_asked(loader: Any) -> bool:
    """Whether `state_dict` begins an epoch, which a state that is loaded next would then wait for."""
    return hasattr(loader, "_iter_for_state_dict")  # torchdata's nodes.Loader


def lacks_order(loader: Any, samplers: list[Any]) -> bool:
    """Whether this is a StatefulDataLoader whose state has its place in the order, but not the order itself."""
    if not is_torchdatas(loader):
        return False
    if isinstance(loader.dataset, IterableDataset) or any(map(has_state, (loader.dataset, *samplers))):
        return False
    fixed = (BatchSampler, SequentialSampler, DistributedSampler, list, range, type(None))
    return not all(isinstance(s, fixed) or type(s).__module__.startswith("torchdata.") for s in samplers)


def lacks_dataset(loader: Any, state: Any) -> bool:
    """Whether a StatefulDataLoader would read its own way forward, which it does with other seeds, and miscounting."""
    if not is_torchdatas(loader) or not isinstance(loader.dataset, IterableDataset):
        return False
    return not any(leaf is not None and _OF_DATASET.search(name) for name, leaf in leaves(state))


def lacks_buffer(dataset: Any) -> bool:
    """Whether this is a shuffled stream of Hugging Face's, whose state drops the samples that wait in its buffer."""
    if type(dataset).__name__ == "BufferShuffledExamplesIterable":
        return True
    held = getattr(dataset, "__dict__", {})
    inner = (held.get("_ex_iterable"), held.get("ex_iterable"), *held.get("ex_iterables", ()))
    return any(lacks_buffer(part) for part in inner if part is not None)


class Bookmark:
    """Notices a stream that starts every epoch at the state that it once loaded, and takes that state back."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._pristine = owner, None
        self._place_after_load: int | None = None
        with suppress(Exception):  # it may have a state only while it is being read
            self._pristine = copy.deepcopy(owner.state_dict())

    def note(self) -> None:
        """Call it after the first batch that follows a load."""
        self._place_after_load = None if self._pristine is None else _place(self._owner.state_dict())

    def is_stuck(self) -> bool:
        """Call it after the first batch of the next epoch."""
        if self._place_after_load in (None, _place(self._pristine)):  # or the state has only the epoch
            return False
        return self._place_after_load == _place(self._owner.state_dict())

    def remove(self) -> None:
        if self._pristine is not None:
            self._owner.load_state_dict(copy.deepcopy(self._pristine))


def _place(state: Any) -> int:
    """A checksum of where a state is within its epoch."""
    return checksum({name: leaf for name, leaf in leaves(state) if "epoch" not in name})
