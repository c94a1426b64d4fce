"""`set_epoch` reaches the dataset wherever it is read, and validation leaves the training data where it was."""

import os
import random
from types import SimpleNamespace

import pytest
import torch
from data.rows import ANY_WORKERS, fitted, noting, row
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from trainkit import DebugTrainer
from trainkit.data import one_shot

pytestmark = ANY_WORKERS


class Curriculum(Dataset):
    def __init__(self):
        self.transform = SimpleNamespace(offset=0)

    def set_epoch(self, epoch):
        self.transform.offset = 100 * epoch

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return row(index + self.transform.offset)


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (row(index + 100 * self.epoch) for index in range(6))


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


THREE_EPOCHS = [100 * epoch + index for epoch in range(3) for index in range(6)]
DATASETS = {
    "map-style": Curriculum,
    "stream": Stream,
    "subset": lambda: Subset(Curriculum(), range(6)),
    "concatenated": lambda: ConcatDataset([Subset(Curriculum(), range(2)), Subset(Curriculum(), range(2, 6))]),
    "chained": lambda: ChainDataset([Stream()]),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("kind", [DataLoader, OwnLoader])
def test_set_epoch_reaches_the_dataset(kind, dataset, workers):
    loader = kind(DATASETS[dataset](), 2, num_workers=workers, persistent_workers=workers > 0)
    assert fitted(loader, epochs=3).trained == THREE_EPOCHS


class Reshuffled(Curriculum):
    def __init__(self):
        self.order = list(range(6))

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.order)

    def __getitem__(self, index):
        return row(self.order[index])


def test_persistent_workers_stay():
    class Whose(Curriculum):
        def __getitem__(self, index):
            return torch.tensor(os.getpid())

    assert len(set(fitted(DataLoader(Whose(), 2, num_workers=1, persistent_workers=True), epochs=3).trained)) == 1


class Wrapper(Dataset):
    def __init__(self, base):
        self.base = base

    def set_epoch(self, epoch):
        self.base.set_epoch(epoch)

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(6)), Wrapper])
@pytest.mark.slow
def test_validation_has_the_first_epoch_of_a_shared_dataset_and_training_its_own(wrap, workers):
    data = Curriculum()
    train, val = (DataLoader(wrap(data), 2, num_workers=workers, persistent_workers=workers > 0) for _ in range(2))
    trainer = fitted(train, val, epochs=3, validate_every=2)
    assert (trainer.trained, trainer.validated) == (THREE_EPOCHS, [*range(6)] * 5)


class Counting:
    """A sampler that counts its own epochs."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(6), 6))


class Cursor(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield row(self.position)
        self.position = 0


@pytest.mark.parametrize(
    "shared",
    [
        lambda: {"dataset": Reshuffled()},
        lambda: {"dataset": Stream()},
        lambda: {"dataset": Cursor()},
        lambda: {"dataset": torch.arange(6.0), "sampler": Counting()},
    ],
)
def test_validation_changes_nothing_in_training(shared):
    parts = shared()
    validated = fitted(DataLoader(batch_size=1, **parts), DataLoader(batch_size=3, **parts), epochs=3, validate_every=2)
    assert validated.trained == fitted(DataLoader(batch_size=1, **shared()), epochs=3).trained


class Holder(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows


def three_batches():
    return (torch.arange(2.0) + start for start in (0, 2, 4))


@pytest.mark.parametrize(
    "val",
    [three_batches, lambda: iter(DataLoader(torch.arange(6.0), 2)), lambda: DataLoader(Holder(map(row, range(6))), 2)],
)
def test_every_validation_sees_an_iterator_that_can_be_read_once(val):
    assert fitted([torch.ones(2)], val(), epochs=3).validated == [*range(6)] * 3


def test_so_it_does_with_val_batches():
    assert fitted([torch.ones(2)], three_batches(), epochs=3, val_batches=2).validated == [*range(4)] * 3


@pytest.mark.slow
def test_so_it_does_after_preflight():
    trainer = noting([torch.arange(7.0, 11)], three_batches(), kind=DebugTrainer, config={"epochs": 3})
    trainer.fit()
    assert (
        trainer.history["val/loss"] == fitted([torch.arange(7.0, 11)], [*three_batches()], epochs=3).history["val/loss"]
    )


def test_one_that_is_too_large_to_keep_is_named(monkeypatch, caplog):
    monkeypatch.setattr(one_shot, "_MAX_BYTES", 10)
    assert fitted([torch.ones(2)], three_batches(), epochs=2).validated == [*range(6)]
    assert "too large to keep" in caplog.text
