"""Callbacks that draw random numbers or change the parameters, in one process and on two ranks."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import linear
from processes import on_ranks
from torch import nn

from trainkit import Babysitter
from trainkit.callbacks.hooks import HOOKS
from trainkit.data import reseed
from trainkit.parallel.ranks import join


class Draws:
    def __init__(self, hooks=HOOKS):
        self.drawn, self.step = {}, 0
        for hook in hooks:
            setattr(self, hook, partial(self.call, hook))

    def call(self, hook, run, *_):
        self.draw(hook, 0 if hook == "on_start" else run.step)
        self.step = run.step - (hook == "before_update")

    def draw(self, *when):
        self.drawn[when] = random.random(), np.random.rand(), torch.rand(()).item()


class Preview(Draws):
    pass


def draws(hooks, *last, **config):
    callback, model = Draws(hooks), nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
    first = [Preview(hooks)] if join().is_main else []
    val = [(torch.ones(2, 4), torch.zeros(2, dtype=torch.long))] * 3
    config = {"seed": 0, "max_steps": 6, "validate_every": 2} | config
    trainer = linear(model=model, val_loader=val, callbacks=[*first, callback, *last], config=config)
    trainer.optimizer.register_step_post_hook(lambda *_: callback.draw("update", callback.step + 1))
    torch.manual_seed(join().rank)
    trainer.fit()
    return callback.drawn


def draws_of_all_runs(hooks):
    straight = draws(hooks)
    assert draws(hooks, Babysitter()) == straight
    draws(hooks, max_steps=3, run_dir="cut")
    assert draws(hooks, resume="cut").items() < straight.items()
    assert draws(hooks, resume="cut").items() < straight.items()  # a run that had already ended
    return straight


@pytest.mark.parametrize("hooks", [HOOKS, ("on_start", "on_step", "on_validation", "on_end")])
def test_draws_are_the_same_on_a_resume_and_with_the_babysitter(hooks):
    draws_of_all_runs(hooks)


@pytest.mark.slow
def test_a_draw_on_the_main_rank_shifts_no_other():
    first, second = on_ranks(2, draws_of_all_runs, HOOKS)
    assert first == second and len(set(first.values())) == len(first)


def test_one_process_draws_on_from_the_last_batchs_seed():
    linear(callbacks=[callback := Draws(["on_step"]), Babysitter()], config={"seed": 0, "max_steps": 1}).fit()
    reseed(0, "train/model", 0, 0)
    assert callback.drawn["on_step", 1][0] == random.random()


class Grow:
    def __init__(self, change):
        self.change = change

    def on_step(self, run, metrics):
        held = run.optimizer.param_groups[0]["params"]
        if run.step == 2 and self.change == "replace":
            held[1] = run.model.bias = nn.Parameter(run.model.bias.detach().clone())
        elif run.step == 2:
            run.model.shift = nn.Parameter(torch.zeros(3))
            held.append(run.model.shift)


def shifted(model, batch):
    return F.cross_entropy(model(batch[0]) + getattr(model, "shift", 0), batch[1])


def grown():
    for change in ("replace", "append"):
        config = {"epochs": 2, "accumulate": 2 // join().size}
        (trainer := linear(step_fn=shifted, callbacks=[Grow(change)], config=config)).fit()
        by_hand = linear(step_fn=shifted)
        torch.manual_seed(0)
        batches = list(zip(torch.randn(24, 4).split(8), (torch.arange(24) % 3).split(8), strict=True))
        for by_hand.step, batch in enumerate(batches * 2, 1):
            by_hand.optimizer.zero_grad()
            shifted(by_hand.model, batch).backward()
            by_hand.optimizer.step()
            Grow(change).on_step(by_hand, {})
        torch.testing.assert_close(trainer.model.state_dict(), by_hand.model.state_dict())


def test_a_parameter_that_a_callback_replaces_or_appends_is_trained():
    grown()


@pytest.mark.slow
def test_such_a_parameter_is_averaged_over_the_ranks():
    on_ranks(2, grown)
