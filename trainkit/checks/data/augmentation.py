"""Randomness that repeats: across workers, across epochs, or from one sample to the next."""

import math
import random
import zlib
from typing import Any

import numpy as np
import torch

from trainkit.analysis.arrays import arrays
from trainkit.analysis.objects import own_generators
from trainkit.data import Batch, IndexedSource
from trainkit.findings import Code, check
from trainkit.preflight import Results, Survey

_DRAWS = 32  # samples from each worker: even a coin toss for each agrees by chance once in four billion


AUGMENTATION_REPEATS = Code(
    "augmentation-repeats",
    severity="warning",
    stage="data scan",
    means='"random" transforms repeat across workers, across epochs or in every sample.',
    measured="the real workers fetch one batch repeatedly under the same global seeds, in two epochs, and what still "
    "varies is compared. A `__getitem__` that sets a constant global seed is found by the state it leaves.",
    fix="use the global generators, which trainkit seeds for each batch, or seed your own in `worker_init_fn` from "
    "`get_worker_info().seed`.",
    limits="a dataset that counts its calls looks the same.",
    symptoms=("conflicting-labels", "duplicate-samples"),
    about_learning=False,
)

WORKERS_REPEAT_STREAM = Code(
    "workers-repeat-stream",
    severity="warning",
    stage="data scan",
    means="every worker reads the whole of an `IterableDataset`, so each batch comes once per worker.",
    measured="the workers' first batches are equal.",
    fix="in `__iter__`, pick a shard or a seed with `get_worker_info()`.",
    limits="random augmentation can hide the repeats.",
    symptoms=("conflicting-labels", "duplicate-samples"),
    about_learning=False,
)


def is_random(source: IndexedSource) -> bool:
    """Whether the same samples come out differently when they are fetched again."""
    indices = [int(index) for index in np.linspace(0, len(source.dataset) - 1, 8)]
    return len({_digest(source.fetch(indices, 0, number)) for number in range(3)}) > 1


@check("data scan", reads="training")
def repeated_randomness(survey: Survey) -> Results:
    source = survey.source
    if not isinstance(source, IndexedSource):
        return
    generators = list(own_generators({"dataset": source.dataset, "collate_fn": source.loader.collate_fn}))
    if repeats := _repeats_in_workers(source, survey.first, bool(generators)):
        owner = f"the generator {generators[0]}" if generators else "the dataset's random generator"
        message = f"Each loader worker starts from an identical copy of {owner}, so augmentations repeat {repeats}."
        hint = (
            "Draw from the global generators, which trainkit seeds for each batch. "
            "Or seed this one in worker_init_fn, from get_worker_info().seed."
        )
    elif library := _reseeded_library(source, survey.ids):
        repeats = "in every sample"
        message = f"Loading a sample reseeds {library} with a constant, so augmentations repeat {repeats}."
        hint = "Remove the call that sets the seed: trainkit seeds each batch."
    else:
        return
    yield AUGMENTATION_REPEATS.finding(
        message,
        generators[:4] or ["train_loader"],
        evidence={"repeats": repeats, "workers": source.loader.num_workers},
        help=hint,
    )


def _repeats_in_workers(source: IndexedSource, first: Batch, owns_generator: bool) -> str | None:
    """Says where the dataset's own generator repeats itself, if it does: across workers, epochs or both.

    Each worker fetches one batch many times with the same global seeds, so whatever varies comes from that generator.
    """
    workers, ticket = source.loader.num_workers, first._replace(data=None)
    if not workers:
        return None
    if not owns_generator and source.loader.worker_init_fn is None:
        again = source.fetch(first.indices or [], first.epoch, first.number)
        if again.error is None and _digest(again) == _digest(first):
            return None
    rounds = max(3, math.ceil(_DRAWS / len(first.indices or [0])))

    def drawn(epoch: int) -> list[tuple[int, ...]]:
        source.set_epoch(epoch)
        digests = [_digest(batch) for batch in source.load([ticket] * (workers * rounds), epoch)]
        return [tuple(digests[worker::workers]) for worker in range(workers)]

    try:
        before = drawn(0)
        if len(set(before[0])) == 1:
            return None
        found = {"workers": len(set(before)) < workers, "epochs": drawn(1) == before}
    finally:
        source.set_epoch(0)
        source.close()
    return " and ".join(f"across {name}" for name, repeats in found.items() if repeats) or None


def _reseeded_library(source: IndexedSource, ids: list[Any]) -> str | None:
    """The library whose global generator the dataset reseeds with a constant, if any.

    Each fetch starts from a different seed, so the next draws can be equal only if the dataset set the seed.
    """
    indices = list({repr(index): index for index in ids[:8] if index is not None}.values())[:3]
    draws = []
    for number, index in enumerate(indices if source.order.batched else ()):
        source.fetch([index], 0, number)
        draws.append((random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()))
    libraries = zip(("Python's random", "NumPy", "torch"), zip(*draws, strict=True), strict=False)
    return next((name for name, values in libraries if len(values) > 1 and len(set(values)) == 1), None)


@check("data scan", reads="training")
def repeated_stream(survey: Survey) -> Results:
    workers = getattr(survey.source.loader, "num_workers", 0)
    if isinstance(survey.source, IndexedSource) or workers < 2:
        return
    digests = [_digest(batch) for batch in survey.source.peek(2 * workers)]
    if len(set(digests[:workers])) == 1 and len(set(digests)) == 2:
        yield WORKERS_REPEAT_STREAM.finding(
            f"Each of the {workers} loader workers reads the same stream, so every batch is duplicated "
            f"{workers} times in a row.",
            ["train_loader"],
            evidence={"distinct batches": 2, "batches read": len(digests)},
            help="In __iter__, use get_worker_info() to give each worker its own shard or seed.",
        )


def _digest(batch: Batch) -> int:
    # Unlike `batches.digest`, this also covers the NumPy arrays that a collate function may return.
    return hash(tuple(zlib.crc32(array.tobytes()) for array in arrays(batch.data).values()))
