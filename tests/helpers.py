"""What many tests need: the toy recipe, and what a run leaves in its folder."""

import importlib.util
import json
import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Trainer
from trainkit.run import main
from trainkit.storage import store
from trainkit.storage.checkpoints import Checkpoints

TOY = Path(__file__).with_name("toy.py")
RECIPE = f"recipe={TOY}"
QUIET = {"report": False, "verbose": 0}


def toy(*arguments):
    """The toy recipe's command line, in this process. Returns the exit code."""
    return main([RECIPE, "verbose=0", *map(str, arguments)])


def linear(x=None, y=None, model=None, batch_size=4, config=None, kind=Trainer, **arguments):
    """A trainer of a small classifier, with any of its parts replaced."""
    torch.manual_seed(0)
    x = torch.randn(24, 4) if x is None else x
    y = torch.arange(len(x)) % 3 if y is None else y
    model = model or nn.Linear(x.shape[-1], 3)
    defaults = {
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "train_loader": DataLoader(TensorDataset(x, y), batch_size=batch_size),
        "loss_fn": None if "step_fn" in arguments else nn.CrossEntropyLoss(),
    }
    return kind(model=model, config=QUIET | (config or {}), **defaults | arguments)


def timm_schedulers():
    """`timm.scheduler`, without timm's own `__init__`, which needs torchvision."""
    if "timm" in sys.modules:
        return importlib.import_module("timm.scheduler")
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    try:
        return importlib.import_module("timm.scheduler")
    finally:
        del sys.modules["timm"]  # or other libraries would take it for the whole package


def lines(run, name):
    path = Path(run, name)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def findings(run, severity=None):
    return [found for found in lines(run, "findings.jsonl") if severity in (None, found["severity"])]


def weights(run):
    return load_file(Path(run, "model.safetensors"))


def steps_saved(run):
    return [checkpoint.step for checkpoint in Checkpoints(Path(run)).all()]


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def assert_same_run(left, right):
    """Weights, optimizer state and every logged loss, bit for bit."""
    assert_identical(weights(left), weights(right))
    states = [store.read(Checkpoints(Path(run)).all()[-1].path)["optimizer"]["state"] for run in (left, right)]
    assert_identical(*states)
    logs = [[(r["step"], r["loss"], r["lr"]) for r in lines(run, "metrics.jsonl")] for run in (left, right)]
    assert logs[0] == logs[1]


def count_call():
    """The number of calls so far. It is kept in a file, where no snapshot can rewind it."""
    with Path("count").open("ab") as file:
        file.write(b".")
        return file.tell()


def sampled(cases, count):
    """Parameters for a long sweep. A seeded `count` of them always run, and the rest with `-m exhaustive`."""
    chosen = random.Random(0).sample(cases, count)
    return [pytest.param(case, marks=() if case in chosen else pytest.mark.exhaustive) for case in cases]
