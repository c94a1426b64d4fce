"""Loaders of shapes other than torch's own."""

import random
import uuid

import numpy as np
import pytest
import torch
import torchdata.nodes
from data.rows import fitted, noting, row
from helpers import linear
from processes import on_ranks
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from trainkit import DebugTrainer
from trainkit.parallel.ranks import join


def test_a_loader_of_torchdatas_nodes_resumes_at_any_step():
    def make():
        return torchdata.nodes.Loader(torchdata.nodes.IterableWrapper(torch.arange(4.0).split(1)))

    for cut in (2, 4, 5):
        first = fitted(make(), max_steps=cut, run_dir=f"run{cut}")
        assert first.trained + fitted(make(), max_steps=10, resume=f"run{cut}").trained == [0, 1, 2, 3] * 2 + [0, 1]


@pytest.mark.parametrize("options", [{"config": {"accumulate": 3}}, {}, {"kind": DebugTrainer}])
def test_a_stream_may_fill_one_buffer_again_and_again(options):
    def batches():
        buffer = np.zeros(2, np.float32)
        for number in range(6):
            buffer[:] = 2 * number, 2 * number + 1
            yield torch.from_numpy(buffer)

    trainer = noting(batches(), **options)
    trainer.fit()
    assert trainer.trained == list(range(12))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_any_other_stream_hands_over_its_own_tensors():
    def step_fn(model, batch):
        batch[0].add_(1)
        return model(batch[1] @ torch.ones(300_000, 4)).mean()

    visits = torch.zeros(12)
    edges = torch.sparse_coo_tensor([[0], [1]], [1.0], (300_000, 300_000), check_invariants=True).to_sparse_csr()
    linear(train_loader=((part, edges) for part in visits.split(1)), step_fn=step_fn).fit()
    assert visits.tolist() == [1] * 12


def test_a_loader_may_have_a_length_only_while_it_is_read():
    class Combined:
        batches = None

        def __iter__(self):
            self.batches = torch.arange(4.0).split(1)
            return iter(self.batches)

        def __len__(self):
            if self.batches is None:
                raise RuntimeError("call iter first")
            return len(self.batches)

    fitted(Combined(), max_steps=2, run_dir="run")
    resumed = fitted(Combined(), max_steps=5, resume="run")
    assert resumed.trained == [2, 3, 0] and resumed.findings == []


def test_a_new_collate_fn_holds_from_the_next_epoch():
    class Negate:
        def on_step(self, run, metrics):
            loader.collate_fn = lambda rows: -torch.stack(rows)

    loader = DataLoader([row(1), row(2)])
    trainer = noting(loader, callbacks=[Negate()], config={"epochs": 2})
    trainer.fit()
    assert trainer.trained == [1, 2, -1, -2]


class CountsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return map(row, random.Random(self.passes).sample(range(8), 8))


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return map(row, self.generator.sample(range(8), 8))


@pytest.mark.parametrize(
    ("kind", "cut", "severities"),
    [(CountsPasses, 2, []), (CountsPasses, 6, ["warning"]), (OwnGenerator, 2, []), (OwnGenerator, 4, ["info"])],
)
def test_a_stream_that_is_not_read_the_same_way_again_is_reported(kind, cut, severities):
    first = fitted(DataLoader(kind(), 2), max_steps=cut, run_dir="run")
    resumed, straight = (fitted(DataLoader(kind(), 2), max_steps=8, **more) for more in ({"resume": "run"}, {}))
    assert [(finding.code, finding.severity) for finding in resumed.findings] == [
        ("inexact-resume", severity) for severity in severities
    ]
    assert (first.trained + resumed.trained == straight.trained) == (not severities)


class Files:
    def __init__(self, folder):
        self.samples = [(f"{folder}/{number}.png", number % 2) for number in range(8)]
        self.cache = torch.rand(8) + join().rank  # as good as uninitialised

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (row(index),)


def codes_of_each_dataset():
    rank = join().rank
    datasets = {
        "own tensors": TensorDataset(torch.arange(8.0) + 8 * rank, torch.ones(8)),
        "own part of own tensors": Subset(TensorDataset(torch.arange(16.0) + 16 * rank), range(8)),
        "own list": [(row(8 * rank + number),) for number in range(8)],
        "same rows with ids": [(row(number), uuid.uuid4().hex) for number in range(8)],
        "same tensors": TensorDataset(torch.arange(8.0)),
        "same files in a folder of its own": Files(f"scratch{rank}"),
    }
    runs = {name: fitted(DataLoader(data, 2), numbers=lambda b: b[0].tolist()) for name, data in datasets.items()}
    return {name: [finding.code for finding in run.findings] for name, run in runs.items()}


@pytest.mark.slow
def test_ranks_that_each_load_their_own_part_are_warned():
    for name, codes in on_ranks(2, codes_of_each_dataset)[0].items():
        assert codes == (["data-differs-by-rank"] if name.startswith("own") else []), name
