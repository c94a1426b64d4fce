"""Stands around a stream's dataset in the loader's workers, where the trainer cannot see it."""

import array
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from trainkit.data.endings import Watched
from trainkit.data.epochs import Epoch
from trainkit.data.states import has_state
from trainkit.data.workers import WorkerInit

_OURS = "trainkit"  # a key in a worker's state. A state without it is the dataset's alone.


def with_own_workers(loader: DataLoader[Any], init: WorkerInit, epoch: Epoch) -> DataLoader[Any]:
    """A copy of the loader, whose workers follow the epoch and tell when an error has ended their share."""
    own = copy.copy(loader)
    own.worker_init_fn = init
    # Workers that the user has started know none of this. The second name is StatefulDataLoader's.
    vars(own).update(_iterator=None, _initial_iter_for_state_dict=False)
    if not isinstance(loader.dataset, IterDataPipe | MapDataPipe):  # torch shards and seeds those by their type
        kind = _Iterable if isinstance(loader.dataset, IterableDataset) else _Indexed
        init.dataset = loader.dataset
        vars(own)["dataset"] = kind(loader.dataset, epoch)  # DataLoader refuses an assignment
    return own


class _InWorker:
    """Its state, which StatefulDataLoader asks for, also has the worker's global generators."""

    def __init__(self, dataset: Any, epoch: Epoch) -> None:
        self._dataset, self._epoch = dataset, epoch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_dataset", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._dataset, name)  # for a subclass of DataLoader that looks at its dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def _state(self) -> dict[str, Any]:
        return {_OURS: _generators(), "dataset": self._dataset.state_dict() if has_state(self._dataset) else None}

    def _load(self, state: Any) -> None:
        if isinstance(state, dict) and _OURS in state:
            _set_generators(*state[_OURS])
            state = state["dataset"]
        if state is not None:
            self._dataset.load_state_dict(state)


class _Indexed(_InWorker):
    state_dict, load_state_dict = _InWorker._state, _InWorker._load

    def __getitem__(self, index: Any) -> Any:
        self._epoch.follow()
        return self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        self._epoch.follow()
        at_once = getattr(self._dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self._dataset[index] for index in indices]


class _Iterable(_InWorker, IterableDataset[Any]):
    def __init__(self, dataset: Any, epoch: Epoch) -> None:
        super().__init__(dataset, epoch)
        self._samples: Any = None
        self._ended_in: Any = None  # a loaded state in which this worker's share had ended
        if has_state(dataset):  # otherwise StatefulDataLoader must read its way forward
            self.state_dict, self.load_state_dict = self._state, self._load

    def __iter__(self) -> Iterator[Any]:
        self._epoch.follow()
        samples = self._samples = Watched(self._dataset)
        if (state := self._ended_in) is not None:
            # A dataset that rewinds itself at its end would give its share a second time.
            if any(True for _ in samples):
                super()._load(state)
            self._ended_in, samples.inner, samples.ended = None, iter(()), True
        elif has_state(samples.inner):
            vars(samples).update({name: getattr(samples.inner, name) for name in ("state_dict", "load_state_dict")})
        return samples

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"ended": self._samples is not None and self._samples.ended}

    def _load(self, state: Any) -> None:
        if isinstance(state, dict) and _OURS in state and state["ended"]:
            self._ended_in = copy.deepcopy(state)
        super()._load(state)


def _generators() -> tuple[Any, ...]:
    """As bytes, which are quick to compare and to copy after every batch."""
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    python, numpy = (version, array.array("I", words).tobytes(), gauss), (name, np.asarray(keys).tobytes(), *rest)
    return python, numpy, torch.get_rng_state().numpy().tobytes()


def _set_generators(python: Any, numpy: Any, of_torch: bytes) -> None:
    random.setstate((python[0], tuple(array.array("I", python[1])), python[2]))
    name, keys, position, has_gauss, gauss = numpy
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
