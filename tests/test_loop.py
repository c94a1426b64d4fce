"""The loop's edges: around callbacks, validation and signals."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, assert_same_run, findings, linear, lines, weights
from processes import on_ranks
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from trainkit import DebugTrainer, Interrupted, Trainer, TrainingFailure
from trainkit.parallel.ranks import join


def table(rows, seed=1):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


@pytest.mark.parametrize("kind", [Trainer, DebugTrainer])
@pytest.mark.parametrize("factor", [0.0, 50.0])
def test_clipping_measures_the_gradients_that_a_callback_leaves(kind, factor):
    class ScaleBias:
        def before_update(self, run):
            run.model.bias.grad.data *= factor

    loader, config = DataLoader(table(24), 4), {"epochs": 1, "clip_norm": 0.8}
    trainer, by_hand = linear(train_loader=loader, callbacks=[ScaleBias()], config=config, kind=kind), linear()
    trainer.fit()
    for x, y in loader:
        by_hand.optimizer.zero_grad()
        F.cross_entropy(by_hand.model(x), y).backward()
        by_hand.model.bias.grad *= factor
        nn.utils.clip_grad_norm_(by_hand.model.parameters(), 0.8)
        by_hand.optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), by_hand.model.state_dict())


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("size", [1, 8])
def test_a_validation_batch_of_one_sample_weighs_one_whatever_its_first_tensor_holds(size, kind):
    torch.manual_seed(0)
    clouds = [(torch.randn(20 + 3 * number, 4), number % 3) for number in range(17)]

    def collate(samples):
        points, labels = zip(*samples, strict=True)
        return torch.cat(points), torch.tensor(list(map(len, points))), torch.tensor(labels)

    def step(model, batch):
        return F.cross_entropy(
            torch.stack([part.mean(0) for part in model(batch[0]).split(batch[1].tolist())]), batch[2]
        )

    def loss(size):
        train, val = (DataLoader(kind(clouds), count, collate_fn=collate) for count in (8, size))
        (trainer := linear(step_fn=step, train_loader=train, val_loader=val, config={"max_steps": 2})).fit()
        return trainer.history["val/loss"][-1]

    assert loss(size) == pytest.approx(loss(17))


@pytest.mark.parametrize("collate", [default_collate, list])
def test_a_validation_batch_of_texts_weighs_as_much_as_the_texts_in_it(collate):
    def step(model, batch):
        texts = batch["text"] if isinstance(batch, dict) else [sample["text"] for sample in batch]
        return model.bias.sum() * 0 + sum(map(len, texts)) / len(texts)

    texts = DataLoader(Stream([{"text": "a" * size} for size in range(1, 6)]), 4, collate_fn=collate)
    (trainer := linear(step_fn=step, train_loader=texts, val_loader=texts, config={"max_steps": 1})).fit()
    assert trainer.history["val/loss"][-1] == pytest.approx(3)


def time_first(samples):
    return [torch.stack(field, 1) for field in zip(*samples, strict=True)]


def without_some(samples):
    return default_collate([sample for sample in samples if sample is not None])


def joined(samples):
    return [torch.cat(field)[None] for field in zip(*samples, strict=True)]


def flattened(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


@pytest.mark.parametrize(
    ("kind", "collate"),
    [(list, time_first), (Stream, time_first), (list, without_some), (Stream, without_some), (list, joined)],
)
def test_a_validation_batch_weighs_as_much_as_the_samples_in_it(kind, collate):
    x, y = table(27).tensors
    samples = list(zip(x.split(3), y.split(3), strict=True))
    if collate is without_some:  # one is left of a batch, and it has as many features as a batch has samples
        samples = [None if 4 < number < 8 else sample for number, sample in enumerate(table(9))]

    def loss(size):
        val = DataLoader(kind(samples), size, collate_fn=collate)
        (trainer := linear(step_fn=flattened, val_loader=val, config={"max_steps": 1})).fit()
        return trainer.history["val/loss"][-1]

    assert loss(4) == pytest.approx(loss(9))


def test_an_empty_validation_is_reported_once():
    linear(val_loader=DataLoader(table(3), 4, drop_last=True), config={"epochs": 3, "run_dir": "run"}).fit()
    assert [(found["code"], found["step"]) for found in findings("run")] == [("no-validation-data", 6)]


class Score:
    def __init__(self, restores):
        self.restores = restores

    def on_validation(self, run, metrics):
        run.model.eval()
        if self.restores:
            run.model.train()


@pytest.mark.parametrize("kind", [Trainer, DebugTrainer])
@pytest.mark.parametrize(
    ("dropout", "restores", "reported"), [(0.1, False, True), (0.1, True, False), (0, False, False)]
)
def test_a_callback_that_leaves_the_model_in_eval_mode_is_named(kind, dropout, restores, reported):
    model, config = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 3)), {"epochs": 3, "run_dir": "run"}
    linear(model=model, val_loader=DataLoader(table(8), 4), callbacks=[Score(restores)], kind=kind, config=config).fit()
    found = [(f["step"], f["evidence"]) for f in findings("run") if f["code"] == "training-in-eval-mode"]
    assert found == [(7, {"callback": "Score.on_validation"})] * reported


class Log:
    def __init__(self, stop_at=None):
        self.validations, self.stop_at = [], stop_at

    def on_step(self, run, metrics):
        if run.step == self.stop_at:
            run.stop()

    def on_validation(self, run, metrics):
        self.validations.append((run.epoch, run.step, metrics["val/loss"]))

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


def on_a_plateau(trouble=None, at=0, stop_at=None, **config):
    """Its rate halves after every validation but the first. `trouble` is called in validation batch number `at`."""
    seen, log = [], Log(stop_at)

    def step(model, batch):
        if not model.training:
            seen.append(batch)
            if len(seen) == at:
                trouble()
        return F.cross_entropy(model(batch[0]), batch[1])

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := nn.Linear(4, 3)).parameters(), 0.1)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "callbacks": [log]}
    trainer = linear(step_fn=step, val_loader=DataLoader(table(20), 1), config={"epochs": 4} | config, **parts)
    try:
        trainer.fit()
    except (Interrupted, TrainingFailure) as error:
        return type(error), len(seen)
    return log.validations


def terminate():
    if join().rank == join().size - 1:
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("at", "settings"), [(23, {}), (63, {}), (23, {"validate_every": 5}), (23, {"stop_at": 12}), (23, {"epochs": 2})]
)
def test_a_signal_cuts_a_validation_short_and_the_resume_finishes_it(at, settings):
    assert on_a_plateau(terminate, at, run_dir="stopped", **settings) == (Interrupted, at)
    assert on_a_plateau(resume="stopped", **settings) == on_a_plateau(run_dir="straight", **settings)
    assert_same_run("stopped", "straight")
    logs = [[row.get("val/loss") for row in lines(run, "metrics.jsonl")] for run in ("stopped", "straight")]
    assert logs[0] == logs[1]


def stop_resume_and_compare():
    stopped = on_a_plateau(terminate, 13, run_dir="stopped")
    return stopped, on_a_plateau(resume="stopped") == on_a_plateau(run_dir="straight")


@pytest.mark.slow
def test_a_signal_on_one_rank_cuts_the_validation_short_on_all():
    assert on_ranks(2, stop_resume_and_compare) == [((Interrupted, 13), True)] * 2


@pytest.mark.parametrize("trouble", [terminate, lambda: 1 / 0])
def test_a_validation_that_is_cut_short_leaves_the_buffers_as_it_found_them(trouble):
    def seen(at=0, **config):
        def step(model, batch):
            model.seen += 1
            if model.seen == at:
                trouble()
            return F.cross_entropy(model(batch[0]), batch[1])

        (model := nn.Linear(4, 3)).register_buffer("seen", torch.tensor(0))
        linear(model=model, step_fn=step, val_loader=DataLoader(table(8), 1), config={"epochs": 2} | config).fit()
        return model.seen

    with pytest.raises((Interrupted, TrainingFailure)) as raised:
        seen(at=10, run_dir="run")
    assert seen(resume="run" if raised.type is Interrupted else "run/failures/step-6") == seen() == 28


def test_a_validation_that_failed_is_run_on_resume_so_that_a_plateau_schedule_keeps_its_course():
    assert on_a_plateau(lambda: 1 / 0, 23, run_dir="failed")[0] is TrainingFailure
    assert on_a_plateau(resume="failed/failures/step-12") == on_a_plateau(run_dir="straight")
    assert_identical(weights("failed"), weights("straight"))
