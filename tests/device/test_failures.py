"""Failures on the pretend accelerator, and above all those that a GPU finds by an assertion."""

import json
import shutil
from pathlib import Path

import processes
import pytest
import torch
import torch.nn.functional as F
from device.indexing import WAYS, outcome
from device.pretend import state
from device.running import DEVICE, on_the_device, run, start
from helpers import RECIPE, assert_identical, findings, linear, lines, steps_saved, toy, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import SettingsError, TrainingFailure
from trainkit.engine import checked_ranges
from trainkit.preflight.stages import run_preflight

BAD = 13  # the sample


@on_the_device
def test_a_checked_kernel_does_what_the_cpus_does():
    with checked_ranges(torch.device(DEVICE)):
        for way in WAYS:
            assert outcome(way, 2, DEVICE) == outcome(way, 2, "cpu"), way
            on_cpu, there = outcome(way, 3, "cpu"), outcome(way, 3, DEVICE)
            assert not state.asserted and (there == on_cpu or way == "one_hot"), (way, there, on_cpu)
        state.waits.clear()
        F.cross_entropy(torch.ones(1, 3, device=DEVICE), torch.full((1,), -100, device=DEVICE))
        assert state.waits and "copy to the host" not in state.waits  # an ignored label is not even shown to the CPU
    state.waits.clear()
    F.cross_entropy(torch.ones(1, 3, device=DEVICE), torch.zeros(1, dtype=torch.long, device=DEVICE))
    assert not state.waits


class Offset(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("first", torch.tensor(1))


def program(bug, device="cpu", **config):
    """A trainer whose sample BAD fails, in step 4."""
    torch.manual_seed(0)
    x, y, parts = torch.randn(24, 4), torch.arange(24) % 3, {}
    y[BAD] = 7
    match bug:
        case "token":
            x, y = torch.randint(5, (24, 4)), y % 3
            x[BAD, 2] = 5
            parts["model"] = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(16, 3))
        case "gather":
            scale = torch.ones(3, device=device)  # in a closure, where no move of the model would reach it
            parts["step_fn"] = lambda m, b: -(m(b[0].to(device)) * scale).log_softmax(1).gather(1, b[1][:, None]).mean()
        case "one_hot":
            parts["loss_fn"] = lambda scores, labels: F.mse_loss(scores, F.one_hot(labels, 3).float())
        case "nan into bce":
            x[BAD], y = torch.nan, (y == 0).float()
            parts["loss_fn"] = lambda scores, labels: F.binary_cross_entropy(scores[:, 0].sigmoid(), labels)
        case "lazy":
            y[[0, BAD]] = y[[BAD, 0]]
            parts["model"] = nn.LazyLinear(3)
        case "validation":
            parts["val_loader"], y = DataLoader(TensorDataset(x, y), batch_size=4), y % 3
        case "offset":
            y, parts["model"] = y + 1, Offset()
            parts["step_fn"] = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1] - model.first)
        case "data on the device":
            x, y = x.to(device), y.to(device)
    return linear(x, y, config={"epochs": 1} | config, **parts)


def causes(found):
    return [(finding.code, finding.samples, finding.where) for finding in found if finding.severity == "error"]


def preflights(bugs, device):
    found = []
    for bug in bugs:
        session = program(bug, device=device, checks={"budget": 600})._session
        with session.opened(write=False):
            stages = "batch inspection", "verify_step", "data scan"
            found.append(causes(run_preflight(session.step, session.planned_steps(), stages).findings))
    return found, state.asserted


def fail(bug, device):
    trainer = program(bug, device=device, run_dir=device[:3])
    with pytest.raises(TrainingFailure) as failure:
        trainer.fit()
    if state.asserted:
        with pytest.raises(SettingsError, match="replay in a new one"):
            trainer.replay(trainer.run_dir)
    return failure.value.findings, state.asserted


def replay(bug, folder):
    return program(bug, device=DEVICE).replay(folder).findings, state.asserted


BUGS = ["label", "token", "gather", "one_hot", "nan into bce", "validation"]


def test_preflight_names_the_same_causes_as_on_the_cpu_and_spares_the_device():
    bugs = [*BUGS, "lazy", "offset", "data on the device"]
    expected, _ = preflights(bugs, "cpu")
    assert all(expected) and start(preflights, bugs, DEVICE).result == (expected, False)


@pytest.mark.parametrize(("bug", "late"), [*((bug, True) for bug in BUGS), ("label", False)])
def test_a_run_that_loses_its_device_names_the_same_cause_as_on_the_cpu(bug, late):
    expected = causes(fail(bug, "cpu")[0])
    found, asserted = start(fail, bug, DEVICE, reports_late=late).result
    assert asserted and causes(found) == expected and found[0].samples == [BAD]
    assert "made-up weights" in found[0].evidence["device"] and "no checkpoint yet" in found[0].evidence["weights"]
    found, asserted = start(replay, bug, "pre").result
    assert not asserted and causes(found) == expected and "before" not in found[0].evidence


@pytest.mark.parametrize("bug", ["offset", "data on the device"])
def test_what_the_cpu_cannot_tell_is_left_to_replay(bug):
    (found,), _ = start(fail, bug, DEVICE, reports_late=True).result
    assert (found.code, found.samples, found.evidence["batch"]) == ("device-lost", [], [12, 13, 14, 15])
    shutil.copytree("pre/failures/step-4", "copy")
    (found,), asserted = start(replay, bug, "copy").result
    assert (found.code, found.samples, asserted) == ("label-out-of-range", [BAD], False)


def drifting(**config):
    """Its output leaves the range of a probability only once it has been trained."""
    model = nn.Linear(1, 1)
    nn.init.constant_(model.bias, 0.2)

    def loss_fn(scores, labels):
        return F.binary_cross_entropy(scores[:, 0].sqrt() - 0.1, labels)

    return linear(torch.zeros(24, 1), torch.ones(24), model, loss_fn=loss_fn, config={"epochs": 9} | config)


def fail_drifting():
    with pytest.raises(TrainingFailure) as failure:
        drifting(run_dir="run", checkpoint={"every": 4}).fit()
    return failure.value.findings[0]


def replay_drifting():
    return drifting().replay("run"), state.asserted


def test_a_failure_that_needs_the_real_weights_is_replayed_from_a_checkpoint():
    found = start(fail_drifting).result
    assert found.code == "device-lost" and f"checkpoint of step {steps_saved('run')[-1]}" in found.evidence["weights"]
    replayed, asserted = start(replay_drifting).result
    assert (replayed.reproduced, replayed.step, asserted) == (True, found.step, False)
    assert "between 0 and 1" in replayed.findings[0].message


def test_the_commands_of_a_lost_run_replay_it_and_go_on():
    settings = [RECIPE, "data.fault=label", "checkpoint.every=2", "epochs=1"]
    assert run(*settings, "run_dir=run", reports_late=True).code == 1
    (found,) = findings("run", "error")
    assert (found["code"], found["samples"]) == ("label-out-of-range", [37])
    assert lines("run", "metrics.jsonl")[-1]["step"] == found["step"] - 1 and steps_saved("run")
    for replayed in (run("replay=run"), processes.run("replay=run")):
        assert replayed.code == 1 and "Sample 37 has label 7" in replayed.output and "fails again." in replayed.output
    assert run("replay=run", "data.fault=null", "refetch=true").code == 0
    assert found["evidence"]["continue"].endswith("resume=run skip_samples='[37]'")
    assert run("resume=run", "skip_samples=[37]").code == 0
    assert run(*settings, "run_dir=straight", "skip_samples=[37]").code == 0
    assert_identical(weights("run"), weights("straight"))


@on_the_device
def test_a_bad_step_is_skipped():
    assert toy("data.fault=nan", "on_failure=skip", "epochs=1", "run_dir=run") == 0
    assert [(found["code"], found["samples"]) for found in findings("run", "warning")] == [("skipped-step", [37])]


@pytest.mark.parametrize(
    ("settings", "code"),
    [(["data.fault=nan"], "non-finite-sample"), (["data.fault=zero", "model.bug=sqrt"], "non-finite-gradient")],
)
def test_a_nan_is_explained_and_replays_there_and_on_the_cpu(settings, code):
    assert run(RECIPE, *settings, "run_dir=run", has_float64=False).code == 1
    assert [(found["code"], found["samples"]) for found in findings("run", "error")] == [(code, [37])]
    assert json.loads(next(Path("run/failures").glob("*/failure.json")).read_text())["versions"]["device"] == DEVICE
    for replayed in (run("replay=run"), processes.run("replay=run")):
        assert replayed.code == 1 and f"error[{code}]" in replayed.output, replayed.output
