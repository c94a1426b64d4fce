"""A bug gets the same diagnosis however it is written, and what only looks like it gets none."""

import pytest
import torch
import torch.nn.functional as F
from helpers import linear
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from trainkit import DebugTrainer
from trainkit.preflight.stages import run_preflight


class Net(nn.Module):
    def __init__(self, hidden=lambda h, training: h, last=lambda scores: scores):
        super().__init__()
        self.encoder, self.head, self.hidden, self.last = nn.Linear(4, 9), nn.Linear(9, 3), hidden, last

    def forward(self, x):
        return self.last(self.head(self.hidden(self.encoder(x).tanh(), self.training)))


def alarms(stage, model, **parts):
    session = linear(model=model, kind=DebugTrainer, **parts)._session
    report = run_preflight(session.step, session.planned_steps(), [stage])
    assert "could not run" not in report.stages[0].summary
    return [finding.code for finding in report.findings if finding.severity != "info"]


@pytest.mark.parametrize(
    "loss_fn",
    [
        F.cross_entropy,
        lambda s, y: -s.log_softmax(1).gather(1, y[:, None]).mean(),
        lambda s, y: -(F.one_hot(y, 3) * F.log_softmax(s, dim=-1)).sum(1).mean(),
        lambda s, y: -s.softmax(1).log()[torch.arange(len(y)), y].mean(),
    ],
)
@pytest.mark.parametrize(
    ("last", "codes"),
    [
        (F.relu, ["activation-on-logits"]),
        (lambda s: s.clamp(min=0), ["activation-on-logits"]),
        (lambda s: torch.clamp_min(s, 0.0), ["activation-on-logits"]),
        (lambda s: torch.maximum(s, torch.zeros_like(s)), ["activation-on-logits"]),
        (lambda s: s.softmax(1), ["activation-twice"]),
        (lambda s: s.clamp(-30, 30), []),
        (lambda s: s.log_softmax(1), []),
        (lambda s: s / 0.5, []),
    ],
)
def test_an_activation_on_the_logits(last, codes, loss_fn):
    assert alarms("verify_step", Net(last=last), loss_fn=loss_fn) == codes


DROPOUTS = [
    lambda h: h * (torch.rand_like(h) < 0.8) / 0.8,
    lambda h: (torch.rand(h.shape) > 0.2).float() * h * 1.25,
    lambda h: h * h.new_empty(len(h), 1).bernoulli_(0.8).div_(0.8),
    lambda h: h.div(0.8) * (0.8 + torch.rand(len(h), 1)).floor(),
    lambda h: h * torch.bernoulli(torch.full_like(h, 0.8)) / 0.8,
]


@pytest.mark.parametrize("drop", DROPOUTS)
def test_a_dropout_that_is_written_by_hand(drop):
    assert alarms("model", Net(lambda h, training: drop(h))) == ["dropout-in-eval"]
    assert alarms("model", Net(lambda h, training: drop(h) if training else h)) == []


@pytest.mark.parametrize(
    "noisy",
    [
        lambda h: h * (torch.rand_like(h) < 0.8),  # masked modelling
        lambda h: h + torch.randn_like(h) * h.exp() * 2.0,  # a VAE's sample
        lambda h: h * torch.bernoulli(h.sigmoid()) * 2.0,  # learned gates
    ],
)
def test_other_noise_may_stay_on(noisy):
    assert alarms("model", Net(lambda h, training: noisy(h))) == []


@pytest.mark.parametrize(("hidden", "codes"), [(torch.Tensor.detach, ["graph-cut"]), (torch.relu, [])])
def test_a_penalty_does_not_hide_a_cut(hidden, codes):
    def step_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + 1e-3 * sum(p.abs().sum() for p in model.parameters())

    assert alarms("check_flow", Net(lambda h, training: hidden(h)), step_fn=step_fn) == codes


@pytest.mark.parametrize(("transposes", "codes"), [(False, ["samples-mixed"]), (True, [])])
def test_samples_that_mix_where_time_comes_first(transposes, codes):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(4, 4), nn.Linear(24, 3)

        def forward(self, frames):
            states = self.gru(frames)[0]
            return self.head((states.transpose(0, 1) if transposes else states).reshape(frames.shape[1], -1))

    def collate(samples):
        return pad_sequence([frames for frames, _ in samples]), torch.tensor([label for _, label in samples])

    loader = DataLoader([(torch.randn(6, 4), number % 3) for number in range(32)], 16, collate_fn=collate)
    assert alarms("model", Recurrent(), train_loader=loader) == codes
