"""Findings that were untrue of these programs, and the true ones in their place."""

import pytest
import torch
import torch.nn.functional as F
from helpers import linear
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from trainkit import DebugTrainer

pytestmark = pytest.mark.slow


def found(model, rate=0.01, **parts):
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    return linear(model=model, optimizer=optimizer, kind=DebugTrainer, **parts).preflight().findings


def codes(findings):
    return {finding.code for finding in findings}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("batch_size", [3, 8])  # the first is also the number of channels
def test_the_channels_of_zipped_samples_are_not_samples(batch_size):
    images = (torch.rand(48, 3, 4, 4) > 0.7).float()
    images[:, 0] = 0
    samples = list(zip(images, images[:, 1, 0, 0].long(), strict=True))
    loader = DataLoader(samples, batch_size, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))

    def step_fn(model, batch):
        return F.cross_entropy(model(torch.stack(batch[0])), torch.stack(batch[1]))

    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    assert not codes(found(model, train_loader=loader, step_fn=step_fn)) & {"duplicate-samples", "samples-mixed"}


def next_token(model, tokens):
    return F.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].flatten(), ignore_index=0)


@pytest.mark.parametrize("container", [lambda loader: loader, list])
def test_time_steps_are_not_samples(container):
    texts = [F.pad(torch.randint(2, 20, (int(length),)), (1, 0), value=1) for length in torch.randint(4, 12, (96,))]
    loader = container(DataLoader(texts, 8, collate_fn=pad_sequence))
    assert "duplicate-samples" not in codes(found(nn.Embedding(20, 20), train_loader=loader, step_fn=next_token))


def test_a_graphs_nodes_are_not_samples():
    graph = F.one_hot(torch.randint(5, (60,))).float(), torch.randint(60, (2, 200)), torch.randint(5, (60,))

    def step_fn(model, batch):
        features, (ends, starts), labels = batch
        return F.cross_entropy(model(features.index_add(0, ends, features[starts])), labels)

    assert "duplicate-samples" not in codes(found(nn.Linear(5, 5), train_loader=[graph], step_fn=step_fn))


def test_padded_text_is_not_misshapen_when_a_batch_fails_for_another_reason():
    texts = [torch.randint(2, 20, (3 + number % 2,)) for number in range(40)]
    texts[:4] = [torch.tensor([5] + [0] * length) for length in (4, 5, 4, 5)]  # with no target
    loader = DataLoader(texts, 4, collate_fn=lambda batch: pad_sequence(batch, batch_first=True))
    findings = found(nn.Embedding(20, 20), train_loader=loader, step_fn=lambda model, batch: next_token(model, batch.T))
    assert findings and "misshapen-sample" not in codes(findings)


def test_an_absurd_rate_is_not_blamed_on_the_model():
    x = torch.randn(128, 6)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    findings = found(model, 1e12, x=x, y=x[:, :3].argmax(1), batch_size=16)
    assert [finding.code for finding in findings if finding.severity != "info"] == ["learning-rate-too-high"]


@pytest.mark.parametrize(
    "objective", [{"loss_fn": None}, {"step_fn": lambda model, batch: sum(model(*batch).values())}]
)
def test_a_detector_is_told_that_it_has_no_loss_in_eval_mode(objective):
    class Detector(nn.Linear):
        def forward(self, x, y):
            scores = super().forward(x)
            return {"loss": F.cross_entropy(scores, y)} if self.training else [{"scores": row} for row in scores]

    findings = found(Detector(4, 3), val_loader=[(torch.randn(4, 4), torch.arange(4) % 3)], **objective)
    assert "in eval mode the model returns a list, where in training it returns a dict" in findings[0].message.lower()
