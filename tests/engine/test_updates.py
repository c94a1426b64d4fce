"""Leaving out the profiler's label changes nothing else about an optimizer's step."""

import functools
import warnings

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainkit.engine.updates import step_optimizer


def adam(scheduled):
    weight = torch.nn.Parameter(torch.arange(3.0))
    weight.grad = torch.tensor([0.1, -2.0, 3.0])
    optimizer = torch.optim.Adam([weight], 0.1)
    return weight, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if scheduled else None


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_update_is_the_same_and_a_scheduler_knows_of_it(scheduled):
    def train(step):
        weight, optimizer, scheduler = adam(scheduled)
        for _ in range(3):
            step(optimizer)
            if scheduler:
                scheduler.step()
        return weight

    with warnings.catch_warnings(action="error"):
        assert torch.equal(train(step_optimizer), train(lambda optimizer: optimizer.step()))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_hook_that_comes_later_is_called(register, scheduled):
    (_, optimizer, _), calls = adam(scheduled), []
    step_optimizer(optimizer)
    with register(optimizer, lambda *_: calls.append(1)):
        step_optimizer(optimizer)
    assert calls == [1]


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_users_own_wrapper_is_called(scheduled):
    (_, optimizer, _), calls = adam(scheduled), []
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: calls.append(step()))
    step_optimizer(optimizer)
    step_optimizer(optimizer)
    assert len(calls) == 2


def test_a_profiler_gets_the_label():
    _, optimizer, _ = adam(scheduled=False)
    with torch.profiler.profile() as profile:
        step_optimizer(optimizer)
    assert "Optimizer.step#Adam.step" in {event.name for event in profile.events()}
