"""Tells a dataset which epoch it is, here and in persistent workers, and keeps validation from moving it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, Dataset, Sampler, StackDataset, Subset

from trainkit.data.generators import generator_state, generators_kept, is_seedable, set_generator_state
from trainkit.data.seeding import reseed
from trainkit.parallel.values import has_values

_CPU = torch.device("cpu")
_MAX_ORDER = 10_000_000  # items; a longer array is data
_WRAPPED = ("dataset", "datasets", "sampler", "batch_sampler")


class Epoch:
    """The epoch that a dataset was last told."""

    def __init__(self, dataset: Any, seed: int, persistent_workers: bool) -> None:
        self.number: int | None = None
        self.listeners, self._seed = list({id(found): found for found in _listeners(dataset)}.values()), seed
        # A persistent worker has its own copy of the dataset, and of this object. Only this tensor is shared.
        self._announced = torch.tensor(-1).share_memory_() if persistent_workers and self.listeners else None

    def set(self, number: int) -> None:
        self._tell(number)
        if self._announced is not None:
            self._announced.fill_(number)

    def follow(self) -> None:
        """Brings a worker's copy of the dataset up to date."""
        if self._announced is not None and (number := int(self._announced)) not in (-1, self.number):
            with generators_kept(_CPU):
                reseed(self._seed, "set_epoch", number)  # if it reshuffles, the workers must do so alike
                self._tell(number)

    def _tell(self, number: int) -> None:
        self.number = number
        for dataset in self.listeners:
            dataset.set_epoch(number)


def _listeners(dataset: Any) -> Iterator[Any]:
    """torch's wrappers do not pass `set_epoch` on, so it goes to what they hold."""
    if hasattr(dataset, "set_epoch"):
        yield dataset
    elif isinstance(dataset, Subset | ConcatDataset | ChainDataset | StackDataset):
        for part in _wrapped(dataset):
            yield from _listeners(part)


def _wrapped(owner: Any) -> Iterator[Any]:
    for name, held in getattr(owner, "__dict__", {}).items():
        if name == "datasets" and isinstance(held, list | tuple | dict):
            yield from held.values() if isinstance(held, dict) else held
        elif name in _WRAPPED or isinstance(held, Dataset | Sampler) or hasattr(type(held), "set_epoch"):
            yield held


def _parts(loader: Any) -> dict[int, Any]:
    """By id: a loader, its datasets and samplers, and those that they wrap."""
    found, pending = {}, [loader]
    while pending:
        if id(part := pending.pop()) not in found and isinstance(getattr(part, "__dict__", None), dict):
            found[id(part)] = part
            pending += _wrapped(part)
    return found


@contextmanager
def left_alone(val_loader: Any, train_loader: Any, training: Epoch) -> Iterator[None]:
    """Puts back the datasets and samplers that validation shares with training."""
    theirs = _parts(train_loader)
    shared = {key: part for key, part in _parts(val_loader).items() if key in theirs}
    listeners = [found for found in training.listeners if shared and not shared.keys().isdisjoint(_parts(found))]
    with ExitStack() as undo:
        for part in (shared | {id(listener): listener for listener in listeners}).values():
            _keep(part, undo.callback)
        # These run first, and reach what lies deeper than an attribute, such as the strength of a transform.
        for listener in listeners if training.number is not None else ():
            undo.callback(listener.set_epoch, training.number)
        yield


def _keep(part: Any, later: Callable[..., Any]) -> None:
    attributes = vars(part)
    for value in attributes.values():
        if is_seedable(value):
            later(set_generator_state, value, generator_state(value))
    if hasattr(part, "set_epoch") or hasattr(part, "__iter__"):  # in any other, what changes is a cache
        later(attributes.update, dict(attributes))
        for value in filter(_is_order, attributes.values()):
            later(_reorder, value, value.clone() if isinstance(value, torch.Tensor) else copy.copy(value))


def _is_order(value: Any) -> bool:
    """Whether this may be shuffled in place, and is cheap to copy."""
    is_array = type(value) is np.ndarray or (type(value) is torch.Tensor and has_values(value))
    is_flat = type(value) is list or (is_array and value.ndim == 1 and "int" in str(value.dtype))
    return is_flat and len(value) <= _MAX_ORDER


def _reorder(value: Any, before: Any) -> None:
    if len(value) != len(before):  # a log or a cache
        return
    # An array that has not changed may be read-only.
    if isinstance(value, list) or (value != before).any():
        value[:] = before
