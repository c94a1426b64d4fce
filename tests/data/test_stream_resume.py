"""A stream with a state resumes exactly, wherever it was saved."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from data.rows import ANY_WORKERS, fitted, row
from processes import on_ranks
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from trainkit.parallel.ranks import join

pytestmark = [ANY_WORKERS, pytest.mark.filterwarnings("ignore:.*set_vital")]


class Rewinding(IterableDataset):
    """Counts its epochs, and rewinds itself at the end of each."""

    def __init__(self, size, first=0):
        self.size, self.first, self.epoch, self.position = size, first, 0, 0

    def share(self):
        order, worker = random.Random(self.epoch).sample(range(self.size), self.size), get_worker_info()
        return order[worker.id :: worker.num_workers] if worker else order

    def rest(self):
        for number in self.share()[self.position :]:
            self.position += 1
            yield row(self.first + number + random.random())

    def __iter__(self):
        yield from self.rest()
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Restarting(Rewinding):
    """Starts the next epoch whenever it is iterated, except just after a load."""

    loaded = False

    def __iter__(self):
        if not self.loaded:
            self.epoch, self.position = self.epoch + 1, 0
        self.loaded = False
        yield from self.rest()

    def load_state_dict(self, state):
        vars(self).update(state, loaded=True)


class Eager(Restarting):
    def __iter__(self):
        if not self.loaded:
            self.epoch, self.position = self.epoch + 1, 0
        self.loaded = False
        return self.rest()


class Sticky(Rewinding):
    """Starts at the loaded position every time."""

    start = 0

    def __iter__(self):
        self.position = self.start
        yield from self.rest()

    def load_state_dict(self, state):
        self.start = state["position"]


class EpochOnly(Rewinding):
    def state_dict(self):
        return {"epoch": self.epoch}


class Stateless(IterableDataset):
    def __iter__(self):
        return (row(number + random.random()) for number in range(5))


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return row(index + (random.random() + np.random.rand() + torch.rand(()).item()) / 3)


def in_pieces(make, cuts, **config):
    """The numbers trained on by a run that stops at each of the cuts, and by one that does not."""
    pieces = [fitted(make(), max_steps=cut, run_dir="run", resume="auto", **config).trained for cut in cuts]
    return [number for piece in pieces for number in piece], fitted(make(), max_steps=cuts[-1], **config).trained


@pytest.mark.parametrize("size", [3, 8, 10])
@pytest.mark.parametrize("dataset", [Rewinding, Restarting, Sticky])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_stream_resumes_after_any_step(kind, dataset, size):
    resumed, straight = in_pieces(lambda: kind(dataset(size), 4), range(1, 6))
    assert resumed == straight


@pytest.mark.parametrize("cut", [1, 3])
def test_a_loaded_position_does_not_reach_into_later_epochs(cut):
    resumed, straight = in_pieces(lambda: DataLoader(Sticky(12), 4), [cut, 9])
    assert resumed == straight


def test_a_state_of_the_epoch_alone_serves_at_an_epochs_end():
    resumed, straight = in_pieces(lambda: DataLoader(EpochOnly(12), 4), [3, 9])
    assert resumed == straight


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [partial(Rewinding, 11), partial(Eager, 11), Stateless])
def test_a_stream_resumes_in_the_workers_of_a_stateful_loader(dataset, persistent):
    def make():
        return StatefulDataLoader(dataset(), 4, num_workers=2, persistent_workers=persistent)

    # Persistent workers carry their generators on, and a dataset without a state has no place to keep them.
    cuts = [1, 3, 4] if persistent and dataset is Stateless else [1, 3, 4, 7, 9]
    resumed, straight = in_pieces(make, cuts)
    assert resumed == straight


ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "with a generator": lambda: {"shuffle": True, "generator": torch.Generator()},
    "torch's sampler": lambda: {"sampler": RandomSampler(range(10))},
    "a sampler's generator": lambda: {"sampler": RandomSampler(range(10), generator=torch.Generator().manual_seed(1))},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stateful_loader_of_a_map_style_dataset_resumes(order, workers):
    def make():
        torch.manual_seed(0)
        return StatefulDataLoader(Augmented(), 4, num_workers=workers, **ORDERS[order]())

    resumed, straight = in_pieces(make, [2, 3, 5, 7])
    assert resumed == straight


@pytest.mark.slow
def test_a_shuffled_loader_with_persistent_workers_resumes():
    def make():
        torch.manual_seed(0)
        return StatefulDataLoader(Augmented(), 4, shuffle=True, num_workers=2, persistent_workers=True)

    resumed, straight = in_pieces(make, [2, 3, 5, 7])
    assert resumed == straight


def shards_in_pieces():
    rank = join().rank
    return in_pieces(lambda: DataLoader(Rewinding((12, 4)[rank], 100 * rank), 4), range(1, 8))


@pytest.mark.slow
def test_shards_of_different_lengths_resume_after_any_step():
    for resumed, straight in on_ranks(2, shards_in_pieces):
        assert resumed == straight
