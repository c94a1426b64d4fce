"""Training on the pretend accelerator."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from device.pretend import state
from device.running import DEVICE, on_the_device, start
from helpers import assert_identical, assert_same_run, findings, linear, lines, toy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Babysitter
from trainkit.data.batches import to_device
from trainkit.recipes.shapes import small_cnn
from trainkit.run import main


class Waits:
    """The host's waits in each step."""

    changes_gradients = False

    def __init__(self):
        self.by_step = {}

    def on_step(self, run, metrics):
        self.by_step[run.step], state.waits = state.waits, []


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 3))


@on_the_device
def test_the_main_job():
    settings = ["recipe=shapes", "debug=true", "max_steps=30", "validate_every=15", "deterministic=true"]
    small = ["data.size=16", "data.batch_size=8", "val_batches=2", "checks.budget=3"]
    assert main([*settings, *small, "run_dir=run"]) == 0
    assert "could not run" not in Path("run/preflight.json").read_text()
    assert not [found for found in findings("run") if found["severity"] != "info" or "stood-down" in found["code"]]
    assert "val/accuracy" in lines("run", "metrics.jsonl")[-1] and "data:image" in Path("run/report.html").read_text()


@on_the_device
def test_a_program_with_phases():
    settings = ["recipe=gan", "debug=true", "max_steps=3", "data.size=8", "data.batch_size=8", "model.width=8"]
    assert main([*settings, "checks.budget=2", "report=false", "run_dir=run"]) == 0
    assert "could not run" not in Path("run/preflight.json").read_text() and Path("run/generated.png").exists()


def test_the_shapes_recipe_pools_as_it_was_released():
    model, released = small_cnn(3, 0.0), small_cnn(3, 0.0)
    released.pool = nn.AdaptiveMaxPool2d(1)
    released.load_state_dict(model.state_dict())
    pictures = torch.randn(4, 3, 40, 24)
    pictures[0] = 0  # so that there are ties
    for each in (model, released):
        each(pictures).square().sum().backward()
    assert_identical(*([p.grad for p in each.parameters()] for each in (model, released)))


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@on_the_device
def test_resume_and_debug_are_exact(precision):
    state.has_float64 = precision == "fp16"  # torch's GradScaler does without it on MPS alone
    program = [f"precision={precision}", "data.size=40", "ema=0.9", "best.metric=val/loss", "clip_norm=1"]
    assert toy(*program, "run_dir=straight") == 0
    assert toy(*program, "run_dir=resumed", "max_steps=7", "debug=true", "checks.budget=1") == 0
    assert toy("resume=resumed", "epochs=2") == 0
    assert_same_run("straight", "resumed")
    for name in ("ema", "best"):
        assert_identical(*(torch.load(f"{run}/{name}.safetensors") for run in ("straight", "resumed")))


def scored():
    import torchmetrics  # slow, and only this process needs it

    x, y = torch.randn(24, 4, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 3
    loader = DataLoader(TensorDataset(x, y), batch_size=5)
    metrics = {
        "f1": torchmetrics.F1Score("multiclass", num_classes=3),
        "right": lambda scores, labels: (scores.numpy().argmax(1) == labels.numpy()).mean(),
    }
    config = {"epochs": 2, "accumulate": 2, "ema": 0.5}
    trainer = linear(x, y, val_loader=loader, metrics=metrics, config=config)
    trainer.fit()
    return trainer.evaluate(), trainer.evaluate(weights="ema"), torch.cat(list(trainer.predict()))


def test_validation_and_prediction_give_what_the_cpu_gives():
    torch.testing.assert_close(start(scored, has_float64=False).result, scored())


@on_the_device
def test_a_step_waits_for_the_device_once():
    def with_metric(model, batch):
        scores = model(batch[0])
        return {"loss": F.cross_entropy(scores, batch[1]), "top": scores.max()}

    for arguments in (
        {"config": {"clip_norm": 0.01, "ema": 0.9}},
        {"config": {"precision": "bf16", "accumulate": 2}},
        {"config": {"accumulate": 3}, "step_fn": with_metric},
    ):
        arguments["config"]["max_steps"], waits = 8, Waits()
        linear(model=normalised(), callbacks=[waits], **arguments).fit()
        assert [waits.by_step[step] for step in range(3, 9)] == [["copy to the host"]] * 6, (arguments, waits.by_step)


@on_the_device
def test_the_babysitter_waits_once_more_in_a_step_that_it_samples():
    """And once in a run for the statistics of all BatchNorms."""
    x, waits = torch.randn(80, 4), Waits()
    callbacks = [Babysitter(frequency=2), waits]
    linear(x, x[:, :3].argmax(1), normalised(), callbacks=callbacks, config={"max_steps": 60}).fit()
    counts = {step: len(each) for step, each in waits.by_step.items() if step > 2 and len(each) != 1}
    assert counts == dict.fromkeys(range(10, 61, 10), 2) | {30: 3}, waits.by_step


@on_the_device
def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = nn.utils.rnn.pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    (moved,) = to_device([packed], torch.device(DEVICE))
    assert [part.is_cpu for part in moved] == [False, True, False, False]


def with_a_scalar_on_the_cpu(first, callbacks=()):
    torch.manual_seed(0)
    model, scale = nn.Linear(4, 3), nn.Parameter(torch.tensor(2.0))
    parameters = [scale, *model.parameters()] if first else [*model.parameters(), scale]
    trainer = linear(
        model=model,
        optimizer=torch.optim.SGD(parameters, lr=0.1),
        step_fn=lambda model, batch: F.cross_entropy(model(batch[0]) * scale, batch[1]),
        callbacks=[Babysitter(), *callbacks],
        config={"max_steps": 12, "clip_norm": 0.1},
    )
    trainer.fit()
    assert not trainer.findings
    return [row["grad_norm"] for row in trainer.history], scale.item()


def counted_with_a_scalar(first):
    return with_a_scalar_on_the_cpu(first, [waits := Waits()]), waits.by_step


@pytest.mark.parametrize("first", [True, False])
def test_a_scalar_on_the_cpu_counts_in_the_norm_and_is_clipped(first):
    results, waits = start(counted_with_a_scalar, first, has_float64=False).result
    torch.testing.assert_close(results, with_a_scalar_on_the_cpu(first), rtol=1e-5, atol=0)
    # Autograd's own copy of the scalar's gradient, the step's wait and the Babysitter's.
    assert waits[12] == ["copy to the host"] * 3


class Keeper:
    def __init__(self, device):
        self.state = {"total": torch.zeros(3, device=device)}

    def on_step(self, run, metrics):
        bias = run.model.bias.detach()
        self.state["total"] += bias
        both = torch.stack([bias, bias])
        self.state |= {"both": both, "row": both[1], "complex": torch.complex(bias, bias), "host": bias.cpu()}
        self.state |= {"twin": copy.deepcopy(run.model), "spare": copy.deepcopy(run.model).cpu()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
        self.came_back = {name: str(getattr(value, "weight", value).device) for name, value in state.items()}


def keep(device, **config):
    linear(callbacks=[keeper := Keeper(device)], config=config).fit()
    return getattr(keeper, "came_back", None)


def test_a_callbacks_tensors_come_back_where_they_were():
    assert start(keep_on_the_device, {"run_dir": "run", "max_steps": 2}).code == 0
    came_back = start(keep_on_the_device, {"resume": "run", "max_steps": 4}).result
    assert came_back == dict.fromkeys(["total", "both", "row", "complex", "twin"], DEVICE) | dict.fromkeys(
        ["host", "spare"], "cpu"
    )
    assert set(keep("cpu", resume="run", max_steps=6).values()) == {"cpu"}
    came_back = start(keep_on_the_device, {"resume": "run", "max_steps": 8}).result
    assert came_back["total"] == came_back["twin"] == DEVICE


def keep_on_the_device(config):
    return keep(DEVICE, **config)
