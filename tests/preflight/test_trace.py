"""A debug run equals a plain one, or else `preflight-left-trace` says that it does not."""

import itertools
import os
import queue
import random
import sqlite3

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, count_call, linear
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from trainkit import DebugTrainer, Trainer
from trainkit.analysis import snapshot

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
BANK = np.zeros((30_000, 3), np.float32)


def fit(program, kind):
    torch.manual_seed(0)
    config = {"seed": 0, "max_steps": 14, "checks": {"budget": 600}}
    trainer = linear(
        X, Y, **{"model": nn.Sequential(nn.Dropout(0.05), nn.Linear(4, 3))} | program(), kind=kind, config=config
    )
    trainer.fit()
    return trainer


def traces(trainer):
    return [finding for finding in trainer.findings if finding.code == "preflight-left-trace"]


def with_extra(draw):
    """A step whose loss has a second term, on what `draw` gives."""

    def step(model, batch):
        extra = draw()
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * model(extra).square().mean()

    return {"step_fn": step}


def bank_on_the_model():
    def step(model, batch):
        scores = model(batch[0])
        loss = F.cross_entropy(scores, batch[1]) + 0.1 * F.mse_loss(scores, model.bank[batch[1] * 7 + 1])
        model.bank[batch[1] * 7 + 1] = scores.detach()
        return loss

    model = nn.Linear(4, 3)
    model.bank = torch.zeros(100_000, 3)
    return {"model": model, "step_fn": step}


def bank_in_a_global_that_a_method_writes():
    class Loss(nn.Module):
        def forward(self, scores, labels):
            return F.cross_entropy(scores + 0.1 * self.exchange(scores), labels)

        def exchange(self, scores):
            old, BANK[101] = torch.tensor(BANK[101]), scores.detach().mean(0).numpy()
            return old

    BANK[:] = 0
    return {"loss_fn": Loss()}


def cycled_loader():
    extra = itertools.cycle(DataLoader(X * 2, 5, shuffle=True))
    return with_extra(lambda: next(extra))


def generator_that_reshuffles():
    def for_ever():
        while True:
            yield from DataLoader(X * 2, 5, shuffle=True)

    extra = for_ever()
    return with_extra(lambda: next(extra))


def iterator_that_is_made_again():
    loader = DataLoader(X * 2, 5, shuffle=True)
    state = {"extra": iter(loader)}

    def draw():
        try:
            return next(state["extra"])
        except StopIteration:
            state["extra"] = iter(loader)
            return next(state["extra"])

    return with_extra(draw)


def generator_with_its_state_in_attributes():
    class Pool:
        def __init__(self):
            self.random, self.order, self.drawn = np.random.RandomState(0), np.arange(24), 0
            self.batches = self.draw()

        def draw(self):
            while True:
                self.random.shuffle(self.order)
                self.drawn += 1
                yield X[self.order[:4]] + 0.1 * self.drawn

    pool = Pool()
    return with_extra(lambda: next(pool.batches))


def counter():
    steps = itertools.count()
    return with_extra(lambda: X[:4] * min(next(steps), 9) / 9)


def dataset_that_writes(storage):
    class Drifting(Dataset):
        def __init__(self):
            self.rows = storage(X.repeat(1, 1000))

        def __len__(self):
            return 24

        def __getitem__(self, index):
            row = self.rows[index]
            row *= 0.9
            return row[:4], Y[index]

    return lambda: {"train_loader": DataLoader(Drifting(), 4, shuffle=True)}


def stream_that_the_step_holds():
    class Stream(IterableDataset):
        scale = 0.5

        def __init__(self):
            self.random = np.random.RandomState(0)

        def __iter__(self):
            for _ in range(8):
                index = self.random.randint(24)
                yield X[index], Y[index]

    stream = Stream()

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * stream.scale

    return {"train_loader": DataLoader(stream, 4), "step_fn": step}


def stream_and_step_of_one_object():
    class Task:
        def __init__(self):
            self.order, self.read, self.average = itertools.cycle(n * 7 % 24 for n in range(24)), 0, 0.0

        def batches(self):
            while True:
                rows, self.read = [next(self.order) for _ in range(5)], self.read + 1
                yield X[rows] * (1 + self.read / 100), Y[rows]

        def step(self, model, batch):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            self.average = 0.5 * self.average + 0.5 * loss.item()
            return loss / (1 + self.average)

    task = Task()
    return {"train_loader": task.batches(), "step_fn": task.step}


def dataset_with_a_cursor():
    class Table(Dataset):
        def __init__(self):
            self.cursor = sqlite3.connect(":memory:").cursor()

        def __len__(self):
            return 24

        def __getitem__(self, index):
            self.cursor.execute("select ?", [index])
            (row,) = next(self.cursor)
            return X[row], Y[row]

    return {"train_loader": DataLoader(Table(), 4, shuffle=True)}


def quantisation_aware():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return {"model": quantization.prepare_qat(model)}


UNDONE = {
    program.__name__: program
    for program in (
        bank_on_the_model,
        bank_in_a_global_that_a_method_writes,
        cycled_loader,
        generator_that_reshuffles,
        iterator_that_is_made_again,
        generator_with_its_state_in_attributes,
        counter,
        stream_that_the_step_holds,
        stream_and_step_of_one_object,
        dataset_with_a_cursor,
        quantisation_aware,
    )
} | {
    "dataset_writes_a_tensor": dataset_that_writes(lambda rows: rows),
    "dataset_writes_an_array": dataset_that_writes(lambda rows: rows.numpy()),
}


def assert_undone(program):
    plain, debugged = fit(program, Trainer), fit(program, DebugTrainer)
    assert_identical(debugged.model.state_dict(), plain.model.state_dict())
    assert traces(debugged) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNDONE)
def test_a_debug_run_equals_a_plain_one(name):
    assert_undone(UNDONE[name])


@pytest.mark.parametrize("name", [name for name in UNDONE if name.startswith(("bank", "dataset"))])
def test_so_it_does_where_the_arrays_are_too_large_to_copy_in_advance(name, monkeypatch):
    monkeypatch.setattr(snapshot, "_BYTES_COPIED", 10_000)
    monkeypatch.setattr(snapshot, "_BYTES_IN_MEMORY", 10_000)
    assert_undone(UNDONE[name])


def iterator_in_a_tuple():
    extras = (itertools.cycle(DataLoader(X * 2, 5)),)
    return with_extra(lambda: next(extras[0]))


def queue_of_inputs():
    waiting = queue.Queue()
    for number in range(20_000):
        waiting.put(number)
    return with_extra(lambda: X[:4] + waiting.get() / 1e4)


def count_in_a_file():
    def draw():
        return X[:4] + count_call() / 1e4

    return with_extra(draw)


def flag_in_a_file():
    """It changes once, so the steps repeat both before preflight and after it."""

    def draw():
        return X[:4] * (count_call() > 20)

    return with_extra(draw)


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (iterator_in_a_tuple, "extras[0]"),
        (queue_of_inputs, "waiting"),
        (count_in_a_file, "test_trace.py"),
        (flag_in_a_file, ""),
    ],
)
def test_what_cannot_be_undone_is_reported(program, named):
    [finding] = traces(fit(program, DebugTrainer))
    assert finding.severity == "warning" and named in " ".join(finding.where)


def test_a_dataset_with_state_out_of_reach_is_reported():
    class Ageing(TensorDataset):
        def __getitem__(self, index):
            return X[index] + (count_call() > 60), Y[index]

    [finding] = traces(fit(lambda: {"train_loader": DataLoader(Ageing(X), 4)}, DebugTrainer))
    assert finding.where == ["dataset"]


@pytest.mark.parametrize("unseeded", [False, True])
def test_an_augmentation_that_is_out_of_reach_is_not_blamed_on_preflight(unseeded):
    """The worst luck: it is left out before preflight, and then made at all fetches but one in four, or at all."""

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        if unseeded:
            np.random.default_rng()
        calls = count_call()
        return x + (calls > 20 and (unseeded or calls % 4 != 0)), y

    def program():
        return {"train_loader": DataLoader(TensorDataset(X, Y), 4, collate_fn=collate)}

    assert traces(fit(program, DebugTrainer)) == []


@torch.library.custom_op("trainkit_tests::racing_sum", mutates_args=())
def racing_sum(values: torch.Tensor) -> torch.Tensor:
    """Adds in another order each time, as threads on a GPU do. Nothing that a profiler sees says so."""
    order = np.argsort([hash(str(next(RACE)) * 2) for _ in values])
    return torch.tensor(sum(values.numpy()[order], np.float32(0)))


racing_sum.register_autograd(lambda context, gradient: gradient.expand(12))
RACE = itertools.count()


def racing_kernel():
    def step(model, batch):
        scores = model(batch[0])
        total = torch.ops.trainkit_tests.racing_sum(scores.flatten() * 1000)
        return F.cross_entropy(scores, batch[1]) + (total - scores.sum() * 1000) * 0.01 + total.item() * 0

    return {"step_fn": step}


def noisy_gradients():
    model = nn.Linear(4, 3)
    model.weight.register_hook(lambda gradient: gradient * (1 + 1e-7 * os.urandom(1)[0]))
    return {"model": model}


def unseeded_noise():
    return with_extra(lambda: torch.from_numpy(np.random.default_rng().normal(size=(4, 4))).float())


def unseeded_python_noise():
    return with_extra(lambda: X[:4] + random.Random().random())


def reseeded_noise():
    return with_extra(lambda: X[:4] + torch.seed() % 1000003 / 1e6)


@pytest.mark.parametrize(
    "program", [racing_kernel, noisy_gradients, unseeded_noise, unseeded_python_noise, reseeded_noise]
)
def test_a_step_that_never_repeats_is_not_blamed_on_preflight(program):
    first, second = (fit(program, Trainer) for _ in range(2))
    assert first.history["loss"] != second.history["loss"]
    assert traces(fit(program, DebugTrainer)) == []


class Scaled(IterableDataset):
    scale, read = 1.0, 0

    def __iter__(self):
        for x, y in zip(X, Y, strict=True):
            self.read += 1
            yield x * self.scale, y


def stream_with_a_callback(hook, scale):
    data = Scaled()
    callback = type("Curriculum", (), {hook: lambda *_: setattr(data, "scale", scale)})()
    return {"train_loader": DataLoader(data, 4), "callbacks": [callback]}


def stream_labelled_by(teacher):
    model = nn.Linear(4, 3)
    teacher = teacher or model
    return {"model": model, "train_loader": ((x, teacher(x).argmax(1)) for x in X.repeat(3, 1).split(4))}


@pytest.mark.parametrize(
    ("program", "places"),
    [
        (lambda: stream_with_a_callback("on_start", 2.0), [["dataset.scale"]]),
        (lambda: stream_with_a_callback("on_step", 2.0), [["dataset.scale"]]),
        (lambda: stream_with_a_callback("on_step", 1.0), []),
        (lambda: stream_labelled_by(None), [["train_loader"]]),
        (lambda: stream_labelled_by(nn.Linear(4, 3)), []),
    ],
)
def test_a_stream_that_depends_on_the_run_is_reported(program, places):
    debugged = fit(program, DebugTrainer)
    assert [finding.where for finding in traces(debugged)] == places
    if not places:
        assert_identical(debugged.model.state_dict(), fit(program, Trainer).model.state_dict())
