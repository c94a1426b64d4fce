"""Each kind of scheduler steps when it expects to, also across a resume and in a replay."""

import pytest
import torch
from helpers import assert_identical, linear, timm_schedulers
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

VAL = [(torch.ones(3, 4), torch.arange(3))]
EPOCH = 6  # steps


def fit(make, rate=0.1, parts=None, **settings):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    trainer = linear(model=model, optimizer=optimizer, scheduler=make(optimizer), config=settings, **parts or {})
    trainer.fit()
    return trainer


def rates_of(make, parts=None, **settings):
    """Of a straight run, which one that was cut in mid-epoch and at an epoch's end must equal."""
    straight = fit(make, parts=parts, max_steps=5 * EPOCH, **settings)
    for cut in (2 * EPOCH, 2 * EPOCH + 1):
        stopped = fit(make, parts=parts, max_steps=cut, **settings)
        resumed = fit(make, parts=parts, max_steps=5 * EPOCH, resume=str(stopped.run_dir))
        assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    return straight.history["lr"]


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def test_by_epoch():
    assert rates_of(halving, schedule_every="epoch") == [0.1 / 2 ** (step // EPOCH) for step in range(5 * EPOCH)]


def test_by_epoch_on_a_stream_of_unknown_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([(torch.ones(4), 0)] * EPOCH)

    rates = rates_of(halving, {"train_loader": DataLoader(Stream())}, schedule_every="epoch")
    assert rates[::EPOCH] == [0.1 / 2**epoch for epoch in range(5)]


def test_a_new_rate_follows_the_schedule_in_epochs():
    fit(halving, max_steps=2 * EPOCH + 1, schedule_every="epoch", run_dir="run")
    assert fit(halving, rate=0.8, max_steps=2 * EPOCH + 2, resume="run").history["lr"][-1] == 0.2


@pytest.mark.parametrize("in_epochs", [True, False])
def test_timms_are_told_the_time(in_epochs):
    def make(optimizer):
        length, warm_up = (5, 1) if in_epochs else (5 * EPOCH, EPOCH)
        cosine = timm_schedulers().CosineLRScheduler
        return cosine(optimizer, length, warmup_t=warm_up, warmup_lr_init=0.001, t_in_epochs=in_epochs)

    scheduler, expected = make(optimizer := torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)), []
    for epoch in range(5):
        for step in range(EPOCH):
            expected.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(epoch * EPOCH + step + 1)
        scheduler.step(epoch + 1)
    assert rates_of(make) == expected and len(set(expected)) >= 5


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_keeps_its_count_across_a_resume():
    def make(optimizer):
        return timm_schedulers().PlateauLRScheduler(optimizer, 0.5, patience_t=1, threshold=0.9, mode="min")

    assert rates_of(make, {"val_loader": VAL})[::EPOCH] == [0.1, 0.1, 0.1, 0.05, 0.05]


@pytest.mark.parametrize(
    "settings", [{"schedule_metric": "val/b/flat"}, {"best": {"metric": "val/b/flat", "mode": "max"}}]
)
def test_a_plateau_on_any_metric_beside_a_warm_up(settings):
    def make(optimizer):
        return [
            lr_scheduler.ConstantLR(optimizer, 0.25, EPOCH),
            lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1),
        ]

    parts = {"val_loader": {"a": VAL, "b": VAL}, "metrics": {"flat": lambda prediction, target: 1}}
    assert rates_of(make, parts, **settings)[::EPOCH] == [0.025, 0.1, 0.1, 0.05, 0.05]
