"""Gradients, layers and units, each beside the correct run most like it."""

import pytest
import torch
from babysitter.programs import After, alarms, mlp, only_alarm, only_info, same_weights, set_rate, train
from torch import nn


class Gate(nn.Module):
    """Passes values on unchanged, and `gradient` times their gradient."""

    gradient = 1.0

    def forward(self, x):
        return x.detach() if self.gradient is None else x.detach() + self.gradient * (x - x.detach())


def gated(gradient, **keywords):
    model = mlp(Gate())
    return train(150, After(60, lambda run: setattr(model[2], "gradient", gradient)), model=model, **keywords)


def test_a_gradient_that_explodes_behind_clipping():
    finding = only_alarm(gated(1e5, config={"clip_norm": 0.5}), "gradient-exploded")
    assert finding.where == ["0.weight"] and finding.step == 61


def test_a_gradient_that_is_always_large():
    assert alarms(train(150, change=lambda loss, step: loss * 1e4, config={"clip_norm": 1.0})) == []


def test_a_gradient_that_vanishes_midway():
    finding = only_alarm(gated(1e-12), "gradient-vanished")
    assert finding.where == ["0"] and 50 < finding.step <= 61
    assert alarms(gated(0.01)) == []


def test_a_gradient_that_vanishes_with_depth():
    def deep(activation):
        torch.manual_seed(0)
        return mlp(*(m for _ in range(12) for m in (nn.Linear(32, 32), activation())))

    assert "0" in only_alarm(train(120, model=deep(nn.Sigmoid)), "gradient-vanished").where
    assert alarms(train(120, model=deep(lambda: nn.LayerNorm(32)))) == []


@pytest.mark.parametrize(("gradient", "cause"), [(None, "no gradient reaches"), (0.0, "exactly zero")])
def test_a_layer_that_is_cut_off(gradient, cause):
    finding = only_alarm(gated(gradient), "layer-stopped")
    assert finding.where == ["0"] and cause in finding.message and 50 < finding.step <= 61


def test_a_layer_that_is_frozen_on_purpose():
    assert train(150, After(60, lambda run: run.model[0].requires_grad_(False))).findings == []


def test_a_parameter_that_is_replaced_behind_the_optimizer():
    def replace(run):
        run.model[2].weight = nn.Parameter(run.model[2].weight.clone())

    finding = only_alarm(train(150, After(60, replace)), "layer-stopped")
    assert finding.where == ["2"] and "replaced" in finding.message


class Cast(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


def test_updates_that_are_lost_in_rounding():
    def run(dtype):
        model = nn.Sequential(Cast(dtype), mlp().to(dtype), Cast(torch.float32))
        return train(60, model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1e-5))

    assert "rounding" in only_alarm(run(torch.bfloat16), "layer-stopped").message
    assert alarms(run(torch.float32)) == []


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.busy = nn.ModuleList([mlp(), mlp()]), [0, 1]

    def forward(self, x):
        return sum(self.experts[i](x) for i in self.busy)


def test_an_idle_expert_is_only_worth_knowing():
    trainer = train(150, After(40, lambda run: run.model.busy.remove(0)), model=Experts())
    assert all(place.startswith("experts.0.") for place in only_info(trainer, "layer-idle").where)


@pytest.mark.parametrize("count", [24, 32])
def test_units_that_die(count):
    finding = only_alarm(train(150, After(60, lambda run: run.model[2].bias[:count].fill_(-50))), "units-died")
    assert finding.where[0] == "2" and 50 < finding.step <= 61 and finding.evidence["dead_share"] >= 0.7


def test_their_death_is_traced_to_the_learning_rate():
    model = mlp()
    callbacks = After(60, set_rate(2.0)), After(66, set_rate(0.01))
    trainer = train(160, *callbacks, model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0.01))
    assert len(alarms(trainer)) == 1 and "learning rate jumped" in alarms(trainer)[0].message
    assert "units-died" in [finding.code for finding in trainer.findings]


def test_units_that_were_never_alive_or_are_masked_have_not_died():
    model = mlp()
    model[2].bias.data[:20] = -50
    assert train(100, model=model).findings == []

    class Pruned(nn.Module):
        kept = 32

        def forward(self, x):
            return x * (torch.arange(32) < self.kept)

    assert alarms(train(150, After(60, lambda run: setattr(run.model[2], "kept", 12)), model=mlp(Pruned()))) == []


def test_units_that_fade_without_harm_are_only_worth_knowing():
    fade = After(range(30, 140, 5), lambda run: run.model[2].bias[(run.step - 30) // 5].fill_(-50))
    only_info(train(180, fade), "units-dying")


class Stateful(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.BatchNorm1d(32), nn.Parameter(torch.ones(()))
        self.calls, self.noise = 0, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.scale.data *= 0.999
        return self.scale * self.norm(x) + torch.randn(x.shape, generator=self.noise) / self.calls


def test_the_extra_forward_pass_leaves_no_trace():
    kill = After(60, lambda run: run.model[-3].bias[:28].fill_(-50))
    watched, plain = (train(110, kill, model=mlp(Stateful(), nn.Dropout(0.1)), watched=on) for on in (True, False))
    only_alarm(watched, "units-died")
    assert same_weights(watched.model, plain.model) and watched.model[2].calls == 110
