"""The step by itself, against loops written by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical
from processes import on_ranks
from torch import nn

from trainkit import Config
from trainkit.data import Batch
from trainkit.engine import NonFiniteError, Objective, Phase, Program, Step
from trainkit.parallel.choice import strategy_for
from trainkit.parallel.ranks import join

CPU = torch.device("cpu")


def make_step(model, phases, schedulers=(), **settings):
    program, config = Program(model, phases, None, {}, schedulers), Config(seed=0, **settings)
    step = Step(program, config, strategy_for(join(), program, config))
    step.strategy.wrap(step.program)
    return step


def objective(step_fn):
    return Objective(None, step_fn, "no", CPU)


def numbered(parts):
    return [Batch(0, number, None, data) for number, data in enumerate(parts)]


def critic_loss(model, x):
    return F.softplus(model["d"](model["g"](x))).mean() + F.softplus(-model["d"](x)).mean()


def generator_loss(model, x):
    return F.softplus(-model["d"](model["g"](x))).mean()


def gan():
    torch.manual_seed(0)
    model = nn.ModuleDict({"g": nn.Linear(4, 4), "d": nn.Linear(4, 1)})
    return model, {name: torch.optim.Adam(part.parameters(), 0.1) for name, part in model.items()}


def gan_step(model, optimizers, generator_loss=generator_loss):
    losses = {"d": critic_loss, "g": generator_loss}
    return make_step(model, [Phase(objective(loss), [optimizers[name]], f"{name}/") for name, loss in losses.items()])


def gan_by_hand(data):
    model, optimizers = gan()
    for x in data:
        for name, loss_fn in (("d", critic_loss), ("g", generator_loss)):
            model.zero_grad()
            (loss := loss_fn(model, x)).backward()
            optimizers[name].step()
    return model.state_dict(), loss.item()


def test_phases_run_in_order_and_each_trains_its_own_parameters():
    model, optimizers = gan()
    step, data = gan_step(model, optimizers), torch.randn(5, 8, 4)
    rows = [step.run(numbered([x])) for x in data]
    weights, loss = gan_by_hand(data)
    assert_identical(model.state_dict(), weights)
    assert list(rows[-1]) == ["d/loss", "d/lr", "d/grad_norm", "g/loss", "g/lr", "g/grad_norm"]
    assert rows[-1]["g/loss"] == loss


def test_a_bad_phase_stops_before_its_own_update():
    model, optimizers = gan()
    before = copy.deepcopy(model["g"].state_dict())
    with pytest.raises(NonFiniteError, match="the loss is nan"):
        gan_step(model, optimizers, lambda m, x: generator_loss(m, x) * torch.nan).run(numbered([torch.randn(8, 4)]))
    assert_identical(model["g"].state_dict(), before)


def test_several_optimizers_share_one_loss_one_norm_and_their_schedulers():
    def train(by_hand):
        model, optimizers = gan()
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers.values()]
        step = make_step(model, [Phase(objective(critic_loss), [*optimizers.values()])], schedulers, clip_norm=0.1)
        for x in torch.randn(4, 8, 4):
            if not by_hand:
                step.run(numbered([x]))
                continue
            model.zero_grad()
            critic_loss(model, x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for part in (*optimizers.values(), *schedulers):
                part.step()
        return model.state_dict()

    torch.testing.assert_close(train(by_hand=False), train(by_hand=True))


def train_padded(parts):
    """One step on 12 rows with uneven padding, cut into `parts` batches and dealt to the ranks."""
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(12, 4), torch.tensor([0, -100, -100, -100, 1, 2, -100, 0, 1, 2, 0, 1])
    step = make_step(
        model, [Phase(Objective(F.cross_entropy, None, "no", CPU), [torch.optim.SGD(model.parameters(), 1.0)])]
    )
    ranks, batches = step.strategy.ranks, numbered(zip(x.chunk(parts), y.chunk(parts), strict=True))
    return step.run(batches[ranks.rank :: ranks.size], parts), model.state_dict()


def test_with_counts_accumulation_equals_one_large_batch():
    torch.testing.assert_close(train_padded(3), train_padded(1), rtol=1e-5, atol=1e-6)


def on_two_ranks():
    model, optimizers = gan()
    step, data = gan_step(model, optimizers), torch.randn(3, 8, 4)
    for x in data:
        step.run(numbered(x.chunk(2))[step.strategy.ranks.rank :: 2], 2)
    return train_padded(3), train_padded(1), model.state_dict(), gan_by_hand(data)[0]


def test_phases_and_counts_hold_on_two_ranks():
    for uneven, one_rank_idle, phases, by_hand in on_ranks(2, on_two_ranks):
        for result in (uneven, one_rank_idle):
            torch.testing.assert_close(result, train_padded(1), rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(phases, by_hand)
