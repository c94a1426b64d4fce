"""Resume of programs that keep state, or change, outside the weights."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical, linear
from processes import on_ranks
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from trainkit import DebugTrainer, SettingsError


def fitted(trainer):
    trainer.fit()
    return trainer


def straight_and_resumed(build, stop, end=14):
    straight = fitted(build(config={"max_steps": end}))
    fitted(build(config={"max_steps": stop, "run_dir": "run"}))
    return straight, fitted(build(config={"max_steps": end, "resume": "run"}))


class Shuffler:
    def __init__(self, generator=None):
        self.generator, self.epoch = generator, 0

    def __len__(self):
        return 24

    def __iter__(self):
        order = list(range(24))
        (self.generator or random.Random(self.epoch)).shuffle(order)
        yield from order
        self.epoch += 1


def sampled(sampler, **arguments):
    data = TensorDataset(torch.arange(96.0).view(24, 4).sin(), torch.arange(24) % 3)
    return linear(train_loader=DataLoader(data, 4, sampler=sampler), **arguments)


@pytest.mark.parametrize("stop", [2, 6, 8])
@pytest.mark.parametrize("generator", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_sampler_with_its_own_generator_resumes_exactly(generator, stop):
    straight, resumed = straight_and_resumed(lambda config: sampled(Shuffler(generator(0)), config=config), stop)
    assert (resumed.history["loss"], resumed.findings) == (straight.history["loss"], [])


@pytest.mark.parametrize(("stop", "exact"), [(2, True), (6, False), (8, False)])
def test_a_sampler_that_counts_epochs_is_exact_or_named(stop, exact):
    straight, resumed = straight_and_resumed(lambda config: sampled(Shuffler(), config=config), stop)
    assert (resumed.history["loss"] == straight.history["loss"]) == exact
    assert ["give it a set_epoch" in finding.message for finding in resumed.findings] == [True] * (not exact)


def test_preflight_names_a_sampler_that_counts_epochs():
    report = sampled(Shuffler(), kind=DebugTrainer).preflight()
    assert [finding.where for finding in report.findings if finding.code == "inexact-resume"] == [["sampler"]]


class Unfreeze:
    def __init__(self, new_group):
        self.new_group = new_group

    def on_step(self, run, metrics):
        if run.step == 3:
            run.model[0].requires_grad_()
            if self.new_group:
                run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.01})


def unfreezing(new_group, config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))
    optimizer = Adam((model[2] if new_group else model).parameters(), 0.1)
    return linear(model=model, optimizer=optimizer, callbacks=[Unfreeze(new_group)], config=config)


@pytest.mark.parametrize("new_group", [False, True])
def test_layers_that_a_callback_unfroze_stay_so(new_group):
    fitted(unfreezing(new_group, {"max_steps": 5, "run_dir": "run"}))
    fitted(unfreezing(new_group, {"max_steps": 8, "resume": "run"}))
    resumed = fitted(unfreezing(new_group, {"max_steps": 12, "resume": "run"}))
    assert_identical(resumed.model.state_dict(), fitted(unfreezing(new_group, {"max_steps": 12})).model.state_dict())


def weights_after_unfreezing(new_group):
    return fitted(unfreezing(new_group, {"max_steps": 8})).model.state_dict()


@pytest.mark.parametrize("new_group", [False, True])
@pytest.mark.slow
def test_ranks_share_the_gradients_of_layers_that_a_callback_unfroze(new_group):
    first, second = on_ranks(2, weights_after_unfreezing, new_group)
    assert_identical(first, second)
    torch.testing.assert_close(
        first, fitted(unfreezing(new_group, {"max_steps": 8, "accumulate": 2})).model.state_dict()
    )


@pytest.mark.parametrize(("before", "after"), [(1.0, 5.0), (None, 5.0), (5.0, None)])
def test_new_class_weights_take_effect(before, after):
    def loss(first):
        return nn.CrossEntropyLoss(first and torch.tensor([first, 1, 1]))

    fitted(linear(loss_fn=loss(before), config={"max_steps": 3, "run_dir": "run"}))
    resumed = fitted(linear(loss_fn=(loss_fn := loss(after)), config={"max_steps": 5, "resume": "run"}))
    assert_identical(loss_fn.state_dict(), loss(after).state_dict())
    assert [finding.message for finding in resumed.findings] == ["From step 4 the run uses the new loss_fn.weight."]


def test_a_loss_with_other_parts_is_refused_by_name():
    fitted(linear(config={"max_steps": 3, "run_dir": "run"}))
    loss_fn = nn.CrossEntropyLoss()
    loss_fn.register_buffer("centres", torch.zeros(3))
    with pytest.raises(SettingsError, match="loss_fn is not the one that was saved: centres is new"):
        linear(loss_fn=loss_fn, config={"resume": "run"}).fit()


def scheduled(schedule, **arguments):
    torch.manual_seed(0)
    optimizer = SGD((model := nn.Linear(4, 3)).parameters(), 0.1)
    return linear(model=model, optimizer=optimizer, scheduler=schedule(optimizer), **arguments)


def falling(steps):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (lambda o: lr_scheduler.StepLR(o, 50), lambda o: lr_scheduler.CosineAnnealingLR(o, 9), True),
        (falling(4), falling(9), True),
        (falling(9), falling(9), False),
    ],
)
def test_another_schedule_goes_on_from_where_it_would_be(before, after, changed):
    fitted(scheduled(before, config={"max_steps": 4, "run_dir": "run"}))
    resumed = fitted(scheduled(after, config={"max_steps": 9, "resume": "run"}))
    assert resumed.history["lr"][4:] == fitted(scheduled(after, config={"max_steps": 9})).history["lr"][4:]
    assert [finding.code for finding in resumed.findings] == ["settings-changed"] * changed


def test_a_plateau_scheduler_takes_its_new_settings_and_keeps_its_record():
    def build(patience, **config):
        val = [(torch.ones(2, 4), torch.zeros(2).long())]
        return scheduled(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=patience), val_loader=val, config=config)

    best = fitted(build(9, epochs=2, run_dir="run")).scheduler.best
    resumed = fitted(build(3, epochs=2, resume="run")).scheduler
    assert (resumed.patience, resumed.best) == (3, best)


def test_a_rate_that_no_recipe_reads_is_refused():
    fitted(linear(config={"max_steps": 3, "run_dir": "run"}))
    with pytest.raises(SettingsError, match=r"optim\.lr=0\.001 is read only by a recipe"):
        linear(config={"resume": "run", "optim": {"lr": 1e-3}}).fit()
    assert len(fitted(linear(config={"resume": "run", "optim": {"lr": 0.1}, "max_steps": 5})).history) == 5


def test_a_requeued_job_does_not_train_past_an_early_stop():
    class Stop:
        def on_step(self, run, metrics):
            if run.step == 5:
                run.stop()

    def steps(resume):
        return len(
            fitted(linear(callbacks=[Stop()], config={"run_dir": "run", "resume": resume, "max_steps": 9})).history
        )

    assert [steps("auto"), steps("auto"), steps("run")] == [5, 5, 9]


@pytest.mark.parametrize("name", ["samples.json", "report.html", "status.json"])
def test_a_new_run_leaves_a_users_own_file_alone(name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    with pytest.raises(SettingsError, match=f"has a {name} of its own"):
        linear(config={"run_dir": "mine"}).fit()
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]
