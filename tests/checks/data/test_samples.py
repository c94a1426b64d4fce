"""Single samples that are unreadable, misshapen, non-finite or mislabelled."""

import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks.data.programs import Apply, Made, alarms, blobs, loader, notes, only
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, default_collate


@pytest.mark.parametrize("workers", [0, 2])
def test_every_unreadable_sample_is_named_with_its_file(workers):
    x, y = blobs(64)

    def make(index):
        if index in (5, 6, 40):
            raise OSError("truncated")
        return x[index] * (math.nan if index == 7 else 1), y[index]

    dataset = Made(64, make)
    dataset.files = [Path(f"{index}.png") for index in range(64)]
    unreadable, nan = alarms(loader(Subset(dataset, range(1, 64)), shuffle=False, num_workers=workers))
    assert (unreadable.code, unreadable.severity) == ("unreadable-sample", "error")
    assert (unreadable.samples, unreadable.where) == ([4, 5, 39], ["5.png", "6.png", "40.png"])
    assert "OSError: truncated" in unreadable.message
    assert nan.samples == [6]  # in the same batch as two that cannot be read


def test_a_collate_function_may_drop_bad_samples():
    x, y = blobs()
    dataset = Made(256, lambda i: None if i % 50 == 0 else (x[i], y[i]))
    assert only("unreadable-sample", loader(dataset)).samples == [0, 50, 100, 150, 200, 250]
    assert notes(loader(dataset, collate_fn=lambda rows: default_collate(list(filter(None, rows))))) == []


def test_a_stream_that_raises():
    def stream():
        yield blobs(16)
        raise ValueError("bad record")

    assert "batch 2 of the training data raises ValueError: bad record" in only("unreadable-sample", stream()).message


@pytest.mark.parametrize("batch_size", [1, 2, 16])
@pytest.mark.parametrize("spoil", [lambda x: x[:9], torch.Tensor.double], ids=["shape", "dtype"])
def test_misshapen_sample(batch_size, spoil):
    x, y = blobs(64)
    dataset = Made(64, lambda i: (spoil(x[i]) if i == 21 else x[i], y[i]))
    finding = only("misshapen-sample", loader(dataset, batch_size=batch_size))
    assert (finding.samples, finding.where, finding.severity) == ([21], ["batch[0]"], "error")


def pad(rows):
    """Sorts by length, so that a row's place in the batch says nothing of its index."""
    rows = sorted(rows, key=lambda row: -len(row[0]))
    return pad_sequence([x for x, _ in rows], batch_first=True), torch.stack([y for _, y in rows])


def sequences(lengths):
    x, y = blobs(len(lengths))
    return [(x[i] + 0.1 * torch.randn(length, 12), y[i]) for i, length in enumerate(lengths)]


def pooling():
    return nn.Sequential(nn.Linear(12, 4), Apply(lambda h: h.mean(1)))


def test_varying_lengths_are_fine_once_padded_or_alone():
    rows = sequences([2 + index % 7 for index in range(64)])
    assert "varies" in only("misshapen-sample", loader(rows), model=pooling()).message
    assert notes(loader(rows, collate_fn=pad), model=pooling()) == []
    assert notes(loader(sequences([5] * 63 + [3]), batch_size=1), model=pooling()) == []


def test_rows_are_named_through_a_collate_function_that_sorts():
    rows = sequences([2 + index % 7 for index in range(64)])
    rows[10][0][1, 3] = math.inf
    assert only("non-finite-sample", loader(rows, collate_fn=pad), model=pooling()).samples == [10]


@pytest.mark.parametrize("with_step", [True, False])
def test_non_finite_sample(with_step):
    x, y = blobs()
    x[[17, 200], 3] = math.nan
    finding = only("non-finite-sample", loader(x, y), with_step=with_step)
    assert (finding.samples, finding.where, finding.severity) == ([17, 200], ["batch[0]"], "error")
    assert "skip_samples=[17,200]" in finding.help
    assert only("non-finite-sample", loader(x, y), scan={"tolerate_bad": True}).severity == "warning"
    assert notes(loader(x, y), config={"skip_samples": [17, 200]}) == []
    assert "validation samples 17" in only("non-finite-sample", loader(*blobs(seed=1)), loader(x, y)).message


def test_nan_that_the_step_copes_with():
    x, y = blobs()
    x[::9, 3] = math.nan
    imputing = nn.Sequential(Apply(torch.nan_to_num), nn.Linear(12, 4))
    assert notes(loader(x, y), model=imputing) == ["non-finite-sample"]
    # Masking afterwards mends the loss, and not the gradient.
    late = nn.Sequential(nn.Linear(12, 4), Apply(torch.nan_to_num))
    assert "gradient" in only("non-finite-sample", loader(x, y), model=late).message


def test_nan_is_not_blamed_for_a_step_that_fails_anyway():
    x, y = blobs()
    x[5] = math.nan
    finding = only("non-finite-sample", loader(x, y), model=nn.Linear(11, 4))
    assert (finding.severity, finding.message) == ("warning", "batch[0] has NaN in training sample 5.")


@pytest.mark.parametrize("with_step", [True, False])
def test_additive_mask(with_step):
    x, y = blobs()
    mask = torch.zeros(256, 4).scatter(1, (y[:, None] + 1) % 4, -math.inf)

    def step(model, batch):
        return F.cross_entropy(model(batch[0]) + batch[1], batch[2])

    assert notes(loader(x, mask, y), step_fn=step, with_step=with_step) == ["non-finite-sample"]


@dataclass
class Pair:
    features: torch.Tensor
    species: torch.Tensor


@pytest.mark.parametrize("label", [-1, 4, 255])
def test_label_out_of_range(label):
    x, y = blobs()
    y[[3, 99]] = label
    train = loader(x, y, collate_fn=lambda rows: Pair(*default_collate(rows)))

    def step(model, batch):
        return F.cross_entropy(model(batch.features), batch.species)

    finding = only("label-out-of-range", train, step_fn=step)
    assert (finding.samples, finding.where, finding.severity) == ([3, 99], ["batch.species"], "error")
    assert only("label-out-of-range", train, with_step=False, scan={"classes": 4}).samples == [3, 99]
    assert alarms(train, loss_fn=nn.CrossEntropyLoss(ignore_index=label)) == []


def test_labels_that_the_step_recodes_or_masks():
    x, y = blobs()
    assert "subtract 1" in only("label-out-of-range", loader(x, y + 1)).help
    assert notes(loader(x, y + 1), loss_fn=lambda scores, y: F.cross_entropy(scores, y - 1)) == []
    y[::30] = -1

    def masked(scores, y):
        return F.cross_entropy(scores[y >= 0], y[y >= 0])

    assert notes(loader(x, y), loss_fn=masked, scan={"classes": 4}) == []


def test_negative_label_that_a_custom_loss_wraps_round():
    x, y = blobs()
    y[77] = -1

    def picked(scores, y):
        return -scores.log_softmax(1)[torch.arange(len(y)), y].mean()

    assert only("label-out-of-range", loader(x, y), loss_fn=picked).samples == [77]


def test_signed_labels_suit_a_hinge_loss_and_not_binary_cross_entropy():
    x, y = blobs(classes=2)
    train, model = loader(x, 2 * y[:, None] - 1), nn.Linear(12, 1)

    def entropy(scores, y):
        return F.binary_cross_entropy_with_logits(scores, y.float())

    assert only("label-out-of-range", train, model=model, loss_fn=entropy).evidence["values"] == [-1]
    assert notes(train, model=model, loss_fn=lambda scores, y: (1 - scores * y).relu().mean()) == []


def test_unknown_labels_that_are_weighted_away():
    x, y = blobs()
    targets = F.one_hot(y).float().masked_fill(torch.rand(256, 4) < 0.1, -1)

    def known(scores, y):
        return (F.binary_cross_entropy_with_logits(scores, y, reduction="none") * (y >= 0)).mean()

    assert notes(loader(x, targets), loss_fn=known) == []


def test_each_column_is_held_to_its_own_table():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(50, 4), nn.Embedding(4, 4)

        def forward(self, pairs):
            return self.users(pairs[:, 0]) + self.items(pairs[:, 1])

    _, y = blobs()
    pairs = torch.stack([torch.randint(50, (256,)), y], 1)
    assert alarms(loader(pairs, y), model=Tables()) == []
    pairs[123, 1] = 4
    assert only("index-out-of-range", loader(pairs, y), model=Tables()).samples == [123]


def test_the_number_of_classes_may_differ_between_batches():
    torch.manual_seed(0)
    choices = [(torch.randn(8, count, 12), torch.randint(count, (8,))) for count in range(2, 10)]
    model = nn.Sequential(nn.Linear(12, 1), nn.Flatten())
    assert alarms(DataLoader(choices[:1] + choices[-1:] * 5, batch_size=None), model=model) == []
    assert alarms(choices, model=model) == []


def next_token(model, batch):
    return F.cross_entropy(model(batch["ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize("kept", [0, 1], ids=["none", "only one that is shifted away"])
def test_ignored_targets_matter_when_they_can_fill_a_batch(kept):
    torch.manual_seed(0)
    ids = torch.randint(20, (200, 8))
    labels = ids.clone()
    labels[::10, kept:] = -100
    rows = [{"ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    program = {"model": nn.Embedding(20, 20), "step_fn": next_token}
    for size in (1, 2, 3):
        finding = only("all-targets-ignored", loader(rows, batch_size=size), **program)
        assert (finding.samples, finding.where) == (list(range(0, 200, 10)), ["batch['labels']"])
    assert notes(loader(rows, batch_size=20), **program) == ["all-targets-ignored"]
    assert notes(loader(rows, batch_size=2, shuffle=False), **program) == ["all-targets-ignored"]


def test_a_summed_loss_copes_with_ignored_targets():
    x, y = blobs()
    y[::3] = -100
    assert only("all-targets-ignored", loader(x, y, batch_size=2)).severity == "error"
    summed = nn.CrossEntropyLoss(reduction="sum")
    assert notes(loader(x, y, batch_size=2), loss_fn=summed) == ["all-targets-ignored"]
