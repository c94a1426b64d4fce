"""Spikes, divergence, stalls and the validation gap, each beside the correct run most like it."""

import math

import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import (
    After,
    alarms,
    blobs,
    build,
    loader,
    mlp,
    only_alarm,
    only_info,
    set_rate,
    train,
)
from torch import nn
from torch.optim import lr_scheduler

from trainkit import TrainingFailure


def shifted(amount):
    """Moves the loss that is reported, and leaves its gradient alone."""
    return lambda loss, step: loss + amount(step)


def test_a_record_spike_after_a_whole_epoch_names_its_step_and_samples():
    finding = only_alarm(train(120, change=shifted(lambda step: 50 * (step == 85))), "loss-spike")
    assert finding.step == 85 and len(finding.samples) == 16


def test_the_same_spike_in_the_first_epoch_may_be_a_rare_sample():
    trainer = train(120, change=shifted(lambda step: 50 * (step == 85)), train_loader=loader(*blobs(3200)))
    assert only_info(trainer, "loss-jumped").step == 85


@pytest.mark.parametrize("seed", range(3))
def test_heavy_tailed_losses_are_no_spikes(seed):
    tail = (1 / torch.rand(401, generator=torch.Generator().manual_seed(seed))).tolist()
    assert alarms(train(400, change=shifted(lambda step: tail[step] / 3))) == []


def test_a_spike_is_traced_to_a_jump_of_the_learning_rate():
    trainer = train(160, After(80, set_rate(6.0)), After(81, set_rate(0.1)))
    finding = only_alarm(trainer, "loss-spike")
    assert "learning rate jumped from 0.1 to 6 at step 81" in finding.message and finding.step == 82


def test_warm_restarts_are_neither_a_spike_nor_a_vanished_rate():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.6)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 70)
    assert alarms(train(300, model=model, optimizer=optimizer, scheduler=scheduler)) == []


def test_losing_all_that_was_learned_is_divergence():
    data = loader(*blobs(1600))

    def scramble(run):
        labels = data.dataset.tensors[1]
        labels.copy_(labels[torch.randperm(len(labels))])

    finding = only_alarm(train(180, After(100, scramble), train_loader=data), "loss-diverged")
    assert finding.step == 101


def test_a_new_task_that_is_learned_in_turn_is_not():
    data = loader(*blobs(1600))
    relabel = After(100, lambda run: data.dataset.tensors[1].add_(1).remainder_(4))
    assert alarms(train(180, relabel, train_loader=data)) == []


def test_an_explosion_is_reported_before_it_reaches_infinity():
    x, _ = blobs()
    trainer = build(
        300,
        After(60, set_rate(3.0)),
        model=nn.Linear(8, 1),
        train_loader=loader(x, x[:, :1]),
        loss_fn=F.mse_loss,
    )
    with pytest.raises(TrainingFailure):
        trainer.fit()
    (finding,) = [f for f in alarms(trainer) if f.stage == "babysitter"]
    assert finding.code == "loss-diverged" and "learning rate jumped" in finding.message
    assert 61 <= finding.step <= 70


@pytest.mark.parametrize("offset", [0, -5])
def test_a_slow_climb_is_divergence_whatever_the_sign(offset):
    trainer = train(260, change=shifted(lambda step: offset + 0.002 * max(step - 60, 0) ** 2))
    assert 60 <= only_alarm(trainer, "loss-diverged").step <= 90


@pytest.mark.parametrize(
    "amount",
    [lambda step: -5, lambda step: min(step / 150, 1), lambda step: math.sin(step / 20) - 1.35],
    ids=["negative", "annealed penalty", "adversarial"],
)
def test_losses_that_are_negative_or_rise_by_design(amount):
    assert alarms(train(260, change=shifted(amount))) == []


@pytest.mark.parametrize(
    ("code", "broken", "sound"),
    [
        ("weights-decayed", {"lr": 0.1, "weight_decay": 2.0}, {"lr": 0.1, "weight_decay": 0.02}),
        ("updates-too-small", {"lr": 1e-9}, {"lr": 1e-4}),
    ],
)
def test_a_stuck_loss_is_traced_to_a_setting(code, broken, sound):
    def run(settings):
        model = mlp()
        return train(120, model=model, optimizer=torch.optim.SGD(model.parameters(), **settings))

    only_alarm(run(broken), code)
    assert alarms(run(sound)) == []


def test_a_rate_that_is_too_high_to_learn():
    def run(rate):
        torch.manual_seed(0)
        model = nn.Sequential(*(m for n in (8, 32, 32, 32) for m in (nn.Linear(n, 32), nn.Sigmoid())))
        model.extend([nn.Linear(32, 4), nn.Tanh()])
        return train(140, model=model, optimizer=torch.optim.Adam(model.parameters(), lr=rate))

    assert "learning rate (1) is too high" in only_alarm(run(1.0), "updates-too-large").message
    assert alarms(run(0.01)) == []


def test_a_plateau_without_a_known_cause_is_only_worth_knowing():
    x, y = blobs(3200)
    assert only_info(train(120, train_loader=loader(x, y.flip(0))), "loss-plateau").step == 1
    assert only_info(train(600, train_loader=loader(*blobs(3200, spread=1.5))), "loss-plateau").step > 10


def test_a_converged_loss_with_tiny_gradients_gets_no_finding():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    assert train(600, model=model, optimizer=optimizer, train_loader=loader(*blobs(spread=0.05))).findings == []


def scheduled(make, steps=200):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return train(steps, model=model, optimizer=optimizer, scheduler=make(optimizer))


def test_a_rate_that_vanishes_at_once_or_too_soon():
    assert only_alarm(train(150, After(70, set_rate(0.0))), "learning-rate-vanished").step == 71
    assert only_alarm(scheduled(lambda o: lr_scheduler.ExponentialLR(o, 0.7)), "learning-rate-vanished").step < 25


def test_schedules_that_end_at_zero():
    assert scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 200)).findings == []
    only_info(scheduled(lambda o: lr_scheduler.LinearLR(o, 1, 0, 100)), "learning-rate-vanished")


def test_validation_with_other_label_numbers():
    x, y = blobs(64, seed=1)
    assert only_alarm(train(140, val_loader=loader(x, (y + 1) % 4)), "validation-mismatch").step <= 60
    assert train(140, val_loader=loader(x, y)).findings == []


def test_going_on_with_a_model_that_has_memorised_its_data():
    data = {
        "train_loader": loader(*blobs(64, spread=2.5)),
        "val_loader": loader(*blobs(64, seed=1, spread=2.5)),
    }
    model = train(200, train_loader=data["train_loader"], watched=False).model
    assert alarms(train(120, model=model, **data)) == []


@pytest.mark.parametrize("every", [20, 100])
def test_overfitting_a_small_set_is_only_worth_knowing(every):
    model = mlp()
    trainer = train(
        500,
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.005),
        train_loader=loader(*blobs(64, spread=2.5)),
        val_loader=loader(*blobs(64, seed=1, spread=2.5), batch_size=64),
        config={"validate_every": every},
    )
    only_info(trainer, "overfitting")
