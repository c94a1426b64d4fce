"""`on_failure=skip` drops a batch of a stream, and never the rest of its epoch."""

import itertools

import pytest
import torch
from data.rows import ANY_WORKERS, fitted, noting, row
from processes import on_ranks
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from trainkit import TrainingFailure
from trainkit.parallel.ranks import join

pytestmark = ANY_WORKERS


def parse(number):
    if number == 5:
        raise ValueError("a bad record")
    return row(number)


def generator(numbers):
    for number in numbers:
        yield parse(number)


class Around:
    def __init__(self, numbers):
        self.inner = generator(numbers)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.inner)


def sliced(numbers):
    return itertools.islice(map(parse, numbers), 100)


def going_on(numbers):
    return map(parse, numbers)


class Records(IterableDataset):
    def __init__(self, reader, numbers=range(24)):
        self.reader, self.numbers = reader, numbers

    def __iter__(self):
        worker = get_worker_info()
        return self.reader(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


def failure_of(*loaders, **config):
    with pytest.raises(TrainingFailure) as caught:
        fitted(*loaders, on_failure="skip", **config)
    return caught.value


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("reader", [generator, Around, sliced])
def test_a_stream_that_an_error_has_ended_fails_with_that_error(reader, workers):
    failure = failure_of(DataLoader(Records(reader), 2, num_workers=workers))
    assert isinstance(failure.__cause__, ValueError) and "a bad record" in failure.findings[0].message


@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_so_does_one_part_of_a_chain(accumulate):
    chain = ChainDataset([Records(generator), Records(generator, range(30, 40))])
    assert isinstance(failure_of(DataLoader(chain, 2), accumulate=accumulate).__cause__, ValueError)


def test_so_does_a_validation_stream():
    assert isinstance(failure_of([torch.ones(2)], DataLoader(Records(generator), 2)).__cause__, ValueError)


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_a_stream_that_cannot_be_opened(workers):
    loader = DataLoader(Records(lambda _: open("gone.csv")), 2, num_workers=workers)  # noqa: SIM115
    assert isinstance(failure_of([torch.ones(2)], loader).__cause__, FileNotFoundError)


def test_the_failure_replays():
    failure_of(DataLoader(Records(generator), 2), run_dir="run")
    assert noting(DataLoader(Records(generator), 2)).replay("run").reproduced
    assert not noting(DataLoader(Records(generator, range(6, 30)), 2)).replay("run").reproduced


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [6, 12])
def test_an_iterator_that_goes_on_is_skipped_even_at_its_last_record(size, workers):
    trainer = fitted(DataLoader(Records(going_on, range(size)), 1, num_workers=workers), on_failure="skip")
    assert trainer.trained == [number for number in range(size) if number != 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_of_a_generator_that_cannot_be_collated_is_skipped(workers):
    def collate(numbers):
        return torch.stack([parse(number) for number in numbers])

    dataset = Records(lambda numbers: (number for number in numbers), range(6))
    assert fitted(DataLoader(dataset, 2, collate_fn=collate, num_workers=workers), on_failure="skip").trained == [
        *range(4)
    ]


def messages_of_failures():
    shard = range(24)[join().rank :: 2]
    failures = [failure_of(DataLoader(Records(generator, numbers), 2)) for numbers in (range(24), shard)]
    return [failure.findings[0].message for failure in failures]


@pytest.mark.slow
def test_every_rank_fails_with_the_cause():
    for messages in zip(*on_ranks(2, messages_of_failures), strict=True):
        assert any("a bad record" in message for message in messages)
