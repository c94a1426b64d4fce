"""An optimizer's state follows its parameters' names, in whatever order a new process lists them."""

import pytest
import torch
from helpers import assert_identical, linear
from torch import nn
from torch.optim import Adam, lr_scheduler

from trainkit import SettingsError

SCHEDULES = {
    "none": lambda optimizer, rates: None,
    "cosine": lambda optimizer, rates: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "lambda": lambda optimizer, rates: lr_scheduler.LambdaLR(optimizer, [lambda n, r=r: r**n for r in rates]),
    "cycle": lambda optimizer, rates: lr_scheduler.OneCycleLR(optimizer, rates, total_steps=9),
    "sequential": lambda optimizer, rates: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer),
            lr_scheduler.ConstantLR(optimizer),
            lr_scheduler.CosineAnnealingLR(optimizer, 9),
        ],
        [2, 5],
    ),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))


def assert_resumes_in_another_order(build, order):
    build(1, max_steps=3, run_dir="run").fit()
    resumed, straight = build(order, max_steps=8, resume="run"), build(1, max_steps=8)
    resumed.fit(), straight.fit()
    assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    assert resumed.findings == []
    return resumed


@pytest.mark.parametrize("named", [False, True])
def test_parameters_in_another_order(named):
    def build(order, **config):
        model = layers()
        parameters = list(model.named_parameters() if named else model.parameters())[::order]
        return linear(model=model, optimizer=Adam(parameters, 0.1), config=config)

    group = assert_resumes_in_another_order(build, -1).optimizer.param_groups[0]
    assert group.get("param_names") == (["3.weight", "2.weight", "1.weight", "0.weight"] if named else None)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_groups_in_another_order_keep_their_settings_and_schedule(schedule):
    def build(order, **config):
        model = layers()
        groups = [
            {"params": [model[0].weight, model[1].weight][::order], "lr": 0.1, "weight_decay": 0.1},
            {"params": [model[2].weight], "lr": 0.03},
            {"params": [model[3].weight], "lr": 0.01, "betas": (0.5, 0.9)},
        ]
        optimizer = Adam(groups if order == 1 else [*groups[1:], groups[0]])
        scheduler = SCHEDULES[schedule](optimizer, [group["lr"] for group in optimizer.param_groups])
        return linear(model=model, optimizer=optimizer, scheduler=scheduler, config=config)

    assert_resumes_in_another_order(build, -1)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))

    def forward(self, scores, y):
        return nn.functional.cross_entropy(scores * self.scale + self.shift, y)


@pytest.mark.parametrize("held_by", ["module", "closure"])
def test_parameters_outside_the_model_in_another_order(held_by):
    def build(order, **config):
        model, loss = layers(), Learned()
        optimizer = Adam([*model.parameters(), *loss.parameters()][::order], 0.1)
        loss_fn = loss if held_by == "module" else lambda scores, y: loss(scores, y)
        return linear(model=model, optimizer=optimizer, loss_fn=loss_fn, config=config)

    assert_resumes_in_another_order(build, -1)


def test_other_parameters_are_refused_by_name():
    def build(first, **config):
        model = layers()
        return linear(model=model, optimizer=Adam(model[first : first + 2].parameters()), config=config)

    build(0, max_steps=2, run_dir="run").fit()
    with pytest.raises(SettingsError, match=r"same groups of parameters as the saved one: 0\.weight is gone"):
        build(1, resume="run").fit()


def test_a_state_dict_with_a_layout_of_its_own_needs_the_same_order():
    class Wrapped(Adam):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, saved):
            super().load_state_dict(saved["inner"])

    def build(order, **config):
        model = layers()
        return linear(model=model, optimizer=Wrapped(list(model.parameters())[::order], 0.1), config=config)

    assert_resumes_in_another_order(build, 1)
    with pytest.raises(SettingsError, match="its order of parameters cannot change"):
        build(-1, resume="run").fit()


def test_state_keeps_a_dtype_of_its_own():
    class Counting(torch.optim.SGD):
        def step(self):
            super().step()
            state = self.state[self.param_groups[0]["params"][0]]
            state.update(count=state.get("count", torch.tensor(2**40)) + 1, mode="fast")

    def build(**config):
        trainer = linear(model=(model := layers()), optimizer=Counting(model.parameters(), 0.1), config=config)
        trainer.fit()
        return trainer.optimizer.state[model[0].weight]

    build(max_steps=2, run_dir="run")
    state = build(max_steps=2, resume="run")
    assert (state["count"].item(), state["mode"]) == (2**40 + 2, "fast")
