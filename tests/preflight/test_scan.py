"""Coverage, budgets and the kinds of batch that the scan must cope with."""

import itertools
import math
import queue

import pytest
import torch
import torch.nn.functional as F
from checks.data.programs import Apply, Made, blobs, loader, notes, only, staged
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from trainkit.checks.data import signal
from trainkit.preflight.scan import reading


def test_coverage_and_class_counts():
    x, y = blobs()
    dataset = TensorDataset(x, y)
    dataset.classes = ["ant", "bee", "cat", "dog"]
    stage, _ = staged(loader(Subset(dataset, range(200))), loader(x[200:], y[200:]))
    assert (stage.name, stage.status) == ("data scan", "passed")
    assert stage.summary == "all 200 training samples; all 56 validation samples"
    assert stage.details["coverage"]["train"] == {"scanned": 200, "total": 200, "stopped by": None}
    assert stage.details["class_counts"] == dict(zip(dataset.classes, y[:200].bincount().tolist(), strict=True))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_huge_dataset_is_sampled_from_end_to_end(shuffle):
    x, y = [part[blobs()[1].argsort()] for part in blobs()]
    total, fetched = 10**12, queue.Queue()  # no list of its indices would fit in memory

    def make(index):
        fetched.put(index)
        return x[index * 256 // total] + 0.1 * torch.randn(12), y[index * 256 // total]

    stage, findings = staged(loader(Made(total, make), batch_size=128, shuffle=shuffle))
    assert stage.summary == f"16,384 of {total:,} training samples"
    fetched = fetched.queue
    assert len(fetched) < 17_000 and min(fetched) < total / 20 and max(fetched) > total * 0.95
    assert len(stage.details["class_counts"]) == 4
    assert [finding.code for finding in findings] == ([] if shuffle else ["sorted-by-class"])


def test_large_samples_end_the_scan_by_bytes(monkeypatch):
    monkeypatch.setattr(reading, "WHOLE", reading.WHOLE._replace(bytes=64 * 56))
    stage, _ = staged(loader(*blobs()))
    assert (stage.status, stage.summary) == ("passed", "64 of 256 training samples")


def test_out_of_time_is_inconclusive():
    stage, _ = staged(loader(*blobs()), seconds=0)
    assert (stage.status, stage.summary) == ("inconclusive", "16 of 256 training samples (out of time)")


def test_an_endless_stream_is_read_a_little():
    seeds = itertools.count()
    stage, _ = staged(blobs(32, seed=seed) for seed in seeds)
    assert (stage.status, stage.summary) == ("passed", "the first 1,024 training samples")
    assert next(seeds) <= 40


def test_samples_that_drop_last_leaves_for_another_epoch_are_scanned():
    x, y = blobs(31)
    x[:, 0] = math.nan
    stage, [finding] = staged(loader(x, y, drop_last=True))
    assert (stage.summary, finding.samples) == ("all 31 training samples", list(range(31)))


def test_samples_that_a_weighted_sampler_may_draw_later_are_scanned():
    x, y = blobs()
    x[:20, 0] = math.nan
    weights = (torch.arange(256) >= 5).float()
    stage, [finding] = staged(loader(x, y, sampler=WeightedRandomSampler(weights, 64)))
    assert (stage.summary, finding.samples) == ("251 of 256 training samples", list(range(5, 20)))


def test_a_dataset_that_takes_a_list_of_indices():
    x, y = blobs()
    x[100] = math.nan
    dataset = TensorDataset(x, y)
    train = DataLoader(dataset, batch_size=None, sampler=BatchSampler(RandomSampler(dataset), 16, False))
    assert only("non-finite-sample", train).samples == [100]


def test_time_first_batches_whose_length_equals_the_batch_size():
    x, y = blobs()
    sequences = x[:, None] + 0.1 * torch.randn(256, 16, 12)

    def time_first(rows):
        x, y = default_collate(rows)
        return x.transpose(0, 1), y

    model = nn.Sequential(nn.Linear(12, 4), Apply(lambda h: h.mean(0)))
    assert notes(loader(sequences, y, collate_fn=time_first), model=model) == []
    sequences[9, 3] = math.nan
    assert only("non-finite-sample", loader(sequences, y, collate_fn=time_first), model=model).samples == [9]


def test_one_graph_split_by_masks():
    x, y = blobs()
    first = torch.arange(256) < 200

    def step(model, b):
        return F.cross_entropy(model(b[0])[b[2]], b[1][b[2]])

    assert notes([(x, y, first)], [(x, y, ~first)], step_fn=step) == []


@pytest.mark.parametrize("with_step", [True, False])
def test_unusual_fields(with_step):
    def collate(rows):
        x, y = default_collate(rows)
        extras = {"text": ["a"] * len(y), "none": None, "scale": torch.tensor(2.0), "empty": x[:, :0]}
        extras |= {"sparse": x.to_sparse(), "complex": torch.complex(x, x), "array": x.numpy()}
        return {"x": x.bfloat16(), "flags": x > 0, "label": y, "extras": extras}

    def step(model, batch):
        return F.cross_entropy(model(batch["x"].float()), batch["label"])

    train, val = (loader(*blobs(seed=seed), collate_fn=collate) for seed in (0, 1))
    assert notes(train, val, step_fn=step, with_step=with_step) == []


def test_bare_tensors():
    x, _ = blobs()
    x[31, 0] = math.inf
    finding = only("non-finite-sample", loader(list(x)), model=nn.Linear(12, 12), loss_fn=F.mse_loss)
    assert (finding.samples, finding.where) == ([31], ["batch"])


def test_a_check_that_breaks_does_not_count_as_passed(monkeypatch):
    monkeypatch.setattr(signal, "_score", None)
    with pytest.raises(AssertionError, match="no_signal could not run"):
        staged(loader(*blobs()))
