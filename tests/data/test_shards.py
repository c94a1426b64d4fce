"""On several ranks each sample is used once, whoever does the sharding."""

import dataclasses
import os
import subprocess
import sys
import uuid

import numpy as np
import pytest
import torch
from data.rows import fitted
from processes import TIMEOUT, on_ranks, start_ranks
from torch.utils.data import DataLoader, DistributedSampler

from trainkit import SettingsError
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Record:
    numbers: list


class Slotted:
    __slots__ = ("itself", "marker", "numbers")

    def __init__(self, numbers):
        self.numbers, self.itself, self.marker = numbers, self, object()


# How to make a batch of some numbers, and how to get them back.
FORMS = {
    "strings": (lambda numbers: list(map(str, numbers)), lambda batch: list(map(int, batch))),
    "numbers": (list, list),
    "numpy": (np.array, np.ndarray.tolist),
    "dataclass": (Record, lambda batch: batch.numbers),
    "object": (Slotted, lambda batch: batch.numbers),
    "beside equal labels": (lambda numbers: (Record(numbers), torch.eye(2)), lambda batch: batch[0].numbers),
    "beside a note": (
        lambda numbers: (torch.tensor(numbers)[:, None] + torch.arange(4) / 4, uuid.uuid4().hex),
        lambda batch: batch[0][:, 0].tolist(),
    ),
}


def pairs(numbers):
    return [list(numbers[start : start + 2]) for start in range(0, len(numbers), 2)]


def seen_in_each_form():
    seen = {}
    for name, (make, numbers) in FORMS.items():
        for sharded in (False, True):
            batches = list(map(make, pairs(range(22)[join().rank :: 2] if sharded else range(22))))
            trainer = fitted(batches, batches, numbers)
            seen[name, sharded, "train"], seen[name, sharded, "val"] = trainer.trained, trainer.validated
    return seen


def test_a_stream_is_used_once_whatever_its_batches_hold():
    first, second = on_ranks(2, seen_in_each_form)
    assert {case: sorted(first[case] + second[case]) for case in first} == {case: [*range(22)] for case in first}


def seen_after_a_common_start(common):
    batches = pairs([*range(100, 100 + 2 * common), *range(20)[join().rank :: 2]])
    straight = fitted(batches, None, list, max_steps=9).trained
    pieces = [fitted(batches, None, list, max_steps=cut, run_dir="run", resume="auto").trained for cut in (1, 3, 9)]
    assert [number for piece in pieces for number in piece] == straight
    return fitted(batches, None, list).trained


@pytest.mark.parametrize(("common", "uses"), [(1, 2), (4, 1)])
def test_shards_that_begin_alike_lose_nothing(common, uses):
    first, second = (process.wait() for process in start_ranks(2, seen_after_a_common_start, common))
    assert sorted(first.result + second.result) == sorted([*range(20), *[*range(100, 100 + 2 * common)] * uses])
    assert ("the same 4 batches, which were used once" in first.output) == (uses == 1)


def test_a_checksum_does_not_depend_on_the_hash_seed():
    code = (
        "from trainkit.data.contents import checksum; words = set('a stream of some words'.split());"
        "print(checksum([words, list(words), dict.fromkeys(words), object(), lambda: 0]))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, timeout=TIMEOUT
        )
        for seed in "12"
    }
    assert len(printed) == 1


class Strided:
    def __init__(self, size, rank):
        self.size, self.rank, self.world_size = size, rank, 2

    def __iter__(self):
        return iter(range(self.rank, self.size, self.world_size))


class Precomputed(Strided):
    def __init__(self, size, rank):
        super().__init__(size, rank)
        self.count = size // 2

    def __iter__(self):
        return iter(range(self.rank * self.count, (self.rank + 1) * self.count))


class OwnStride(DistributedSampler):
    stride = 2

    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.stride))


def seen_with_each_sampler():
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, DistributedSamplerWithLoop

    rank, data, seen = join().rank, torch.arange(23.0), {}
    for sampler in (
        DistributedLengthGroupedSampler(4, lengths=list(range(23))),
        DistributedSamplerWithLoop(data, 4),
        Strided(23, rank),
    ):
        seen[type(sampler).__name__] = fitted(DataLoader(data, 4, sampler=sampler)).trained
    for sampler in (Precomputed(23, rank), OwnStride(data)):
        with pytest.raises(SettingsError, match="give every rank the same"):
            fitted(DataLoader(data, 4, sampler=sampler))
    return seen


def test_a_sampler_that_shards_gives_each_sample_once_or_is_refused():
    first, second = on_ranks(2, seen_with_each_sampler)
    assert [sorted(first[name] + second[name]) for name in first] == [[*range(23)]] * 3
