"""What shows when a sample is fetched twice: writes in place, random validation and targets that are left behind."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks.data.pictures import classifier, crop, erase, flip, noise, photographs, scenes, tint, turn
from checks.data.programs import Made, alarms, blobs, loader, notes, only
from helpers import count_call
from torch import nn
from torch.utils.data import default_collate


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.mul_(1.1),
        lambda row: row.neg_(),
        lambda row: row.add_(0.1 * torch.randn(12)),
        lambda row: row.index_fill_(0, torch.randint(12, (1,)), 0),
        lambda row: torch.from_numpy(np.subtract(row.numpy(), 0.1, out=row.numpy())),
    ],
)
def test_a_dataset_that_writes_to_what_it_stores(change):
    x, y = blobs(64)
    before = x.clone()
    assert only("dataset-changed-in-place", loader(Made(64, lambda i: (change(x[i]), y[i]))))
    assert torch.equal(x, before)
    assert notes(loader(Made(64, lambda i: (change(x[i].clone()), y[i])))) == []


def test_a_stored_list_that_grows():
    rows = [[label, n] for n, label in enumerate(blobs(64)[1].tolist())]

    def read(index):
        rows[index].append(64)
        return torch.tensor([*rows[index], *[65] * 64][:64]), rows[index][0]

    assert only("dataset-changed-in-place", loader(Made(64, read)), model=nn.EmbeddingBag(66, 4))


def test_state_that_is_not_the_samples():
    (x, y), own, calls, visits, cache = blobs(64), np.random.default_rng(0), itertools.count(), Counter(), {}
    buffer = torch.empty(64, 12)

    def shaken(index, generator):
        return x[index] + 0.1 * torch.from_numpy(generator.normal(size=12)).float()

    def by_visit(index):
        visits[index] += 1
        return shaken(index, np.random.default_rng([index, visits[index]]))

    for read in (
        lambda i: shaken(i, own),
        lambda i: buffer[i].copy_(shaken(i, np.random.default_rng())),
        lambda i: shaken(i, np.random.default_rng(next(calls))),
        by_visit,
        lambda i: cache[i].float() if i in cache else (cache.setdefault(i, x[i].bfloat16()), x[i])[1],
        lambda i: x[i].div_(x[i].norm() + 1e-6),
    ):
        assert notes(loader(Made(64, lambda i, read=read: (read(i), y[i])))) == []


@pytest.mark.parametrize("seed", range(12))
def test_a_coin_that_is_out_of_reach(seed):
    """Its tosses are seeded, and counted in a file, where nothing can rewind them."""
    tosses = np.random.default_rng(seed).random(4096) < 0.5

    def collate(rows):
        x, y = default_collate(rows)
        return x + 0.1 * tosses[count_call()], y

    assert notes(loader(*blobs(64), collate_fn=collate)) == []


def validated(read):
    x, y = photographs(128)
    return loader(x[64:], y[64:]), loader(Made(64, lambda i: read(x[i], y[i])), shuffle=False)


@pytest.mark.parametrize("augment", [flip, crop, turn, erase, lambda x: erase(tint(flip(crop(x))))])
def test_augmented_validation(augment):
    found = alarms(*validated(lambda x, y: (augment(x), y)), model=classifier())
    assert "validation-augmented" in [finding.code for finding in found]


def test_validation_whose_randomness_may_be_the_task():
    pool, labels = photographs(512, seed=1)

    def afresh(x, y):
        return pool[labels == y][torch.randint(200, ())], y

    assert "validation-augmented" in notes(*validated(afresh), model=classifier())
    assert "validation-augmented" in notes(
        *validated(lambda x, y: (x + 0.02 * torch.randn_like(x), y)), model=classifier()
    )
    train, val = (loader(Made(32, lambda i, n=n: (erase(pool[n + i]), pool[n + i]))) for n in (0, 32))
    assert notes(train, val, nn.Conv2d(3, 3, 1), loss_fn=F.mse_loss) == ["validation-augmented"]


def segmented(read, seed=0):
    x, masks = scenes(seed=seed)

    def sample(index):
        both = read(x[index], masks[index, None].float())
        return both[0], both[1][0].long()

    return loader(Made(len(x), sample))


def together(move):
    return lambda x, mask: move(torch.cat([x, mask])).split(3)


@pytest.mark.parametrize("move", [flip, crop, turn])
def test_masks_that_do_not_move_with_their_pictures(move):
    model = nn.Conv2d(3, 5, 1)
    assert "another way" in only("target-misaligned", segmented(lambda x, m: (move(x), move(m))), model=model).message
    assert "stays" in only("target-misaligned", segmented(lambda x, m: (move(x), m)), model=model).message
    assert notes(segmented(together(move)), model=model) == []


@pytest.mark.parametrize("change", [tint, erase, noise])
def test_changes_to_the_picture_alone_that_move_nothing(change):
    def read(x, mask):
        x, mask = together(lambda both: turn(flip(crop(both)), 180))(x, mask)
        return change(x), mask

    assert notes(segmented(read), model=nn.Conv2d(3, 5, 1)) == []
    assert notes(segmented(lambda x, mask: (change(x), mask)), model=nn.Conv2d(3, 5, 1)) == []


@pytest.mark.parametrize(("target", "is_bug"), [("stays", True), ("moves", False), ("is no place", False)])
def test_keypoints_under_flips(target, is_bug):
    torch.manual_seed(0)
    points, sizes, grid = torch.rand(128, 2), torch.rand(128, 2), torch.linspace(0, 1, 16)
    down, across = (-((grid - points[:, n, None]) ** 2) * (50 + 100 * sizes[:, n, None]) for n in (0, 1))
    x = (down[:, None, :, None] + across[:, None, None]).exp() + 0.02 * torch.randn(128, 1, 16, 16)
    y = sizes if target == "is no place" else points

    def read(i):
        if torch.rand(()) < 0.5:
            return x[i], y[i]
        return x[i].flip(-1), torch.stack([y[i, 0], 1 - y[i, 1]]) if target == "moves" else y[i]

    found = alarms(loader(Made(64, read)), loader(x[64:], y[64:]), classifier(2, 1), loss_fn=F.mse_loss)
    assert [finding.code for finding in found] == ["target-misaligned"] * is_bug
