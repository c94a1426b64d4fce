"""What all tools promise: to leave no trace, and to show users' text as text."""

import random
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tools.models import dataset, deep, loader, state, trainer
from torch import nn

import trainkit
from trainkit.data.seeding import reseed

X, Y = dataset(16).tensors
NAME = "[bold]<img src=x>\x1b[2J"


class Restless(nn.Module):
    """A forward pass changes its weights, buffers and attributes, and every generator."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.calls, self.raises = (
            nn.Embedding(2, 4, max_norm=0.1),
            nn.BatchNorm1d(4),
            0,
            None,
        )
        self.add_module(NAME, nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1).eval(), nn.Linear(8, 3)))

    def forward(self, x):
        self.calls += 1
        noise = 1e-3 * (random.random() + np.random.rand() + torch.rand(()))
        h = self.norm(x.add_(noise)) + self.table(torch.tensor(0))
        if self.raises:
            raise self.raises
        return getattr(self, NAME)(h)


TOOLS = {
    "summary": lambda t: trainkit.summary(t.model, X),
    "check_gradients": lambda t: trainkit.check_gradients(t.model),
    "check_dead_neurons": lambda t: trainkit.check_dead_neurons(t.model, X),
    "verify_step": lambda t: trainkit.verify_step(t.model, t.optimizer, F.cross_entropy, X, Y),
    "overfit": lambda t: trainkit.overfit(t, loader(4)),
    "check_flow": trainkit.check_flow,
    "validate_data": lambda t: trainkit.validate_data(t._session.program.train.loader),
    "validate_model": lambda t: trainkit.validate_model(t.model),
    "profile_training": lambda t: trainkit.profile_training(t, 2),
    "profile_memory": lambda t: trainkit.profile_memory(t.model, t._session.program.train.loader),
    "visualize_model": lambda t: trainkit.visualize_model(t.model, sample_input=X),
}


def in_mid_step():
    """With optimizer state, gradients, and weights that the next forward pass will renormalise."""
    reseed(0, "test")
    subject = trainer(Restless(), loader(shuffle=True, generator=torch.Generator().manual_seed(1)), lr=0.05)
    F.cross_entropy(subject.model(X.clone()), Y).backward()
    subject.optimizer.step()
    subject.model.table.weight.data.fill_(1)
    return subject


@pytest.mark.parametrize("raises", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("tool", TOOLS)
def test_leaves_no_trace(tool, raises, tmp_path, capsys):
    subject = in_mid_step()
    subject.model.raises = raises
    data = subject._session.program.train.loader

    def everything():
        tensors = X, data.generator.get_state(), data.dataset.tensors[0]
        return state(subject.model, subject.optimizer), [tensor.tolist() for tensor in tensors]

    before = everything()
    with suppress(raises or ()):
        TOOLS[tool](subject)
    assert everything() == before
    assert not list(tmp_path.iterdir()) and subject.run_dir is None and capsys.readouterr().out == ""


def test_training_after_all_the_tools_gives_the_same_weights():
    probed = in_mid_step()
    for tool in TOOLS.values():
        tool(probed)
    probed.fit()
    plain = in_mid_step()
    plain.fit()
    assert state(probed.model)["tensors"] == state(plain.model)["tensors"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "tool",
    ["summary", "check_gradients", "check_dead_neurons", "check_flow", "profile_memory", "visualize_model"],
)
def test_names_stay_text(tool):
    subject = in_mid_step()
    getattr(subject.model, NAME)[0].bias.data.fill_(-100)  # so that findings name it too
    result = TOOLS[tool](subject)
    page = Page(result._repr_html_())
    assert "img" not in page.tags and str(result) == repr(result)
    for text in (page.text, str(result)):
        assert "[bold]<img src=x>\\x1b[2J" in text and "\x1b" not in text


def test_a_long_table_is_cut_in_a_terminal_but_keeps_its_flagged_rows():
    model = deep()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model[250].weight.grad.fill_(1e4)
    result = trainkit.check_gradients(model)
    lines = str(result).splitlines()
    assert lines[0] == "Gradients of 500 tensors: warning[exploding-gradient]" and len(lines) < 80
    assert any(line.split()[:2] == ["250.weight", "exploding"] for line in lines)
    assert Page(result._repr_html_()).tags.count("tr") == 501


def test_importing_trainkit_and_its_tools_loads_neither_matplotlib_nor_tensorboard():
    script = f"""
import sys, trainkit
assert "torch" not in sys.modules
for name in {[*TOOLS, "shape", "memory_report", "inspect_batch"]}:
    getattr(trainkit, name)
print([name for name in sys.modules if name.startswith(("matplotlib", "tensorboard"))])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
