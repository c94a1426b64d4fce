"""`watch(model)`, with no optimizer given: one that comes later, several, frozen ones, and DDP's ranks."""

import copy
import gc
import json
import math
import pickle
import sys
import weakref
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import alarms, blobs, mlp, only_alarm, only_info, same_weights
from processes import Process
from torch import nn

from trainkit import TrainingFailure, watch
from trainkit.findings import load


def batches(count, seed=0):
    x, y = blobs(seed=seed)
    return islice(cycle(zip(x.split(16), y.split(16), strict=True)), count)


def train(model, *optimizers, count=30, factor=1.0):
    losses = []
    for x, y in batches(count):
        for optimizer in optimizers:
            optimizer.zero_grad()
        (loss := factor * F.cross_entropy(model(x), y)).backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(part, lr=0.1):
    return torch.optim.SGD(part.parameters(), lr=lr)


def rows():
    return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]


def test_an_optimizer_that_is_built_later_and_one_of_another_model():
    model, other = mlp(nn.Dropout(0.1)), mlp()
    with watch(model, run_dir="run") as watcher:
        train(other, sgd(other), count=5)
        losses = train(model, sgd(model))
        assert b"trainkit" not in pickle.dumps(copy.deepcopy(model))
    assert watcher.findings == [] and [row["loss"] for row in rows()] == losses
    with pytest.raises(TrainingFailure, match="In step 1 the loss is nan"), watch(model):
        train(model, sgd(model), factor=math.nan)


def test_only_an_optimizer_of_another_model():
    with watch(model := mlp()) as watcher:
        train(model, sgd(mlp()))
    assert "holds none of this model's" in only_alarm(watcher, "step-without-gradient").message


@pytest.mark.parametrize("is_given", [False, True])
def test_two_optimizers_on_one_loss(is_given):
    model, plain = mlp(), mlp()
    optimizers = sgd(model[:2]), torch.optim.Adam(model[2:].parameters())
    with watch(model, optimizers if is_given else None, "run") as watcher:
        losses = train(model, *optimizers, count=250)
    train(plain, sgd(plain[:2]), torch.optim.Adam(plain[2:].parameters()), count=250)
    assert alarms(watcher) == [] and same_weights(model, plain)
    assert [row["loss"] for row in rows()] == losses and all("Adam/grad_norm" in row for row in rows())


@pytest.mark.parametrize(("turns", "clears"), [(1, True), (3, True), (1, False)])
def test_a_gan(turns, clears):
    gan = nn.ModuleDict({"critic": mlp(), "maker": nn.Linear(8, 8)})
    with watch(gan, run_dir="run") as watcher:
        for_critic, for_maker = (torch.optim.Adam(part.parameters(), lr=1e-3) for part in gan.values())
        for number, (x, _) in enumerate(batches(210), 1):
            fake = gan.maker(torch.randn(16, 8))
            for_critic.zero_grad()
            (F.softplus(gan.critic(fake.detach())).mean() + F.softplus(-gan.critic(x)).mean()).backward()
            for_critic.step()
            if number % turns == 0:
                if clears:
                    for_maker.zero_grad()
                F.softplus(-gan.critic(fake)).mean().backward()
                for_maker.step()
    assert [finding.code for finding in alarms(watcher)][:1] == ([] if clears else ["missing-zero-grad"])
    assert len(rows()) == 210 and {"critic/loss", "maker/loss"} <= rows()[-1].keys() and "loss" not in rows()[-1]


def test_a_second_stage_has_a_loss_of_its_own_and_frees_the_first_optimizer():
    model = mlp()
    with watch(model) as watcher:
        train(model, first := sgd(model), count=200)
        first = weakref.ref(first)
        train(model, sgd(model, lr=1e-3), count=200, factor=100)
        gc.collect()
        assert first() is None
    assert alarms(watcher) == [] and "400 steps" in repr(watcher)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


def test_an_optimizer_that_steps_another_makes_one_update():
    with watch(model := mlp()) as watcher:
        train(model, Lookahead(sgd(model)))
    assert watcher.findings == [] and "30 steps" in repr(watcher)


def test_updates_inside_backward():
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model = mlp()
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with watch(model) as watcher:
        train(model)
    only_info(watcher, "other-optimizer")


@pytest.mark.parametrize("is_given", [False, True])
def test_an_optimizer_whose_parameters_are_frozen(is_given):
    model = mlp()
    for_body, for_head = sgd(model[:2].requires_grad_(False)), sgd(model[2:])
    with watch(model, for_body if is_given else None) as watcher:
        for x, y in batches(10):  # the head's gradients are cleared after the body's step
            F.cross_entropy(model(x), y).backward()
            for optimizer in (for_body, for_head):
                optimizer.step()
                optimizer.zero_grad()
        train(model.requires_grad_(True), for_body, for_head)
    assert alarms(watcher) == []
    model[:2].requires_grad_(False)
    with watch(model, for_body if is_given else None) as watcher:
        train(model, for_body)  # nothing clears the head's gradients, and nothing uses them
    only_alarm(watcher, "step-without-gradient")


def test_a_compiled_model_is_not_compiled_again(recwarn):
    def count(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, model = [], torch.compile(mlp(nn.Dropout(0.1)), backend=count, fullgraph=True)
    with watch(model) as watcher:
        train(model, sgd(model))
    assert watcher.findings == [] and len(graphs) == 1 and not [w for w in recwarn if "global hooks" in str(w.message)]


def libraries_that_trainkit_loads():
    load()
    return [name for name in ("lightning", "pytorch_lightning", "transformers") if name in sys.modules]


def test_lightning_and_transformers_stay_optional():
    assert Process(libraries_that_trainkit_loads).wait().result == []
