"""The records, the saved state, and the promise not to change the run."""

import json
import math
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import (
    After,
    alarms,
    blobs,
    build,
    loader,
    mlp,
    only_alarm,
    same_weights,
    scalars,
    train,
)
from torch import nn

from trainkit import Babysitter, DebugTrainer, SettingsError, TrainingFailure
from trainkit.babysitter.records import Measurement
from trainkit.run import main
from trainkit.storage.codec import Encoder


def close(tensor, tolerance=1e-3):
    return pytest.approx(tensor.item(), tolerance)


def test_records_are_the_true_values():
    class Witness:
        def before_update(self, run):
            self.weight, self.grad = run.model[0].weight.detach().clone(), run.model[0].weight.grad.clone()

    witness, model = Witness(), mlp()
    model[0].weight.data[:, 0] = 0
    model[0].weight.register_hook(lambda grad: grad * (torch.arange(8) > 0))
    recorded = scalars(train(20, witness, model=model).run_dir)
    weight, grad = witness.weight, witness.grad
    assert recorded["grad_to_weight/0.weight"][20] == close((grad / weight)[:, 1:].abs().mean())
    assert recorded["grad_norm/0.weight"][20] == close(grad.norm())
    assert recorded["update_to_weight/0.weight"][20] == close(0.1 * grad.norm() / weight.norm())
    assert recorded["memory/process_MiB"][20] > 50


@pytest.mark.parametrize(
    ("frequency", "samples", "steps"),
    [
        (3, 320, [7, 14, 20, 27, 34, 40]),
        (1, 320, [20, 40]),
        (10, 48, list(range(1, 41))),
        (10, None, [10, 20, 30, 40]),
    ],
)
def test_records_come_frequency_times_an_epoch(frequency, samples, steps):
    data = loader(*blobs(samples)) if samples else (batch for _ in range(9) for batch in loader())
    trainer = train(40, watched=Babysitter(frequency), train_loader=data)
    assert list(scalars(trainer.run_dir)["grad_norm/0.bias"]) == steps


@pytest.mark.parametrize("frequency", [0, -1, 0.5, "10", True])
def test_a_bad_frequency(frequency):
    with pytest.raises(SettingsError, match="frequency"):
        Babysitter(frequency)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.lazy, self.unused = (
            nn.Embedding(50, 8, sparse=True),
            nn.LazyLinear(4),
            nn.Linear(2, 2),
        )
        self.conv = nn.Conv2d(2, 2, 2, padding="valid").to(memory_format=torch.channels_last)
        self.zero, self.scalar = (
            nn.Parameter(torch.zeros(4)),
            nn.Parameter(torch.tensor(1.0, dtype=torch.float64)),
        )
        self.complex, self.empty = (
            nn.Parameter(torch.ones(4, dtype=torch.cfloat)),
            nn.Parameter(torch.zeros(0)),
        )
        self.frozen = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        x = F.dropout(x, 0.1) + self.table((x[:, 0].abs() * 10).long().clamp(max=49))
        x = self.lazy(torch.cat([x, self.conv(x.view(-1, 2, 2, 2)).flatten(1)], 1))
        return self.frozen(x) * self.scalar * self.complex.abs() + 0 * self.zero


def many_tensors():
    return mlp(*(nn.LayerNorm(32) for _ in range(500)))


@pytest.mark.parametrize(
    ("make", "steps", "config"),
    [(Awkward, 45, {}), (mlp, 25, {"precision": "fp16", "accumulate": 2}), (many_tensors, 3, {})],
)
def test_it_does_not_change_the_run(make, steps, config):
    watched, plain = (train(steps, model=make(), watched=on, config=config) for on in (True, False))
    assert same_weights(watched.model, plain.model) and alarms(watched) == []
    recorded = scalars(watched.run_dir)
    assert all(math.isfinite(value) for values in recorded.values() for value in values.values())
    if make is Awkward:
        assert min(recorded["update_to_weight/table.weight"].values()) > 0 and "grad_norm/lazy.weight" in recorded
        assert not {"grad_norm/unused.weight", "grad_to_weight/zero", "grad_norm/frozen.bias"} & set(recorded)


def test_a_compiled_model_is_compiled_once():
    graphs = []

    def run(watched):
        torch.compiler.reset()
        model = torch.compile(mlp(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        kill = After(30, lambda run: run.model[2].bias.fill_(-50))
        return train(70, kill, model=model, watched=watched)

    watched, plain = run(True), run(False)
    only_alarm(watched, "units-died")
    assert same_weights(watched.model, plain.model) and len(graphs) == 2


def test_a_large_tensor_is_sampled_within_bounds():
    torch.manual_seed(0)
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.weight.grad = torch.randn(1024, 1024) * (torch.arange(1024) % 16 == 1)
    expected = 0.1 * model.weight.grad.norm() / model.weight.detach().norm()
    measurement = Measurement(model, optimizer)
    optimizer.step()
    assert measurement.weights(measurement.read(), [], 1.0)[0].update_to_weight == close(expected, 0.05)
    assert measurement._before.numel() < 70_000


@pytest.mark.gpu
def test_one_synchronisation_on_a_gpu():
    model = mlp().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(blobs()[0].cuda()).sum().backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            Measurement(model, optimizer).read()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_a_bug_in_it_is_said_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(Measurement, "read", lambda *_: 1 / 0)
    trainer = train(40)
    assert [(f.code, f.severity) for f in trainer.findings] == [("babysitter-stood-down", "info")]
    assert same_weights(trainer.model, train(40, watched=False).model)


KILL = After(65, lambda run: run.model[2].bias.fill_(-50))


def written(run_dir):
    records = map(json.loads, (Path(run_dir) / "findings.jsonl").read_text().splitlines())
    return [(r["code"], r["severity"], r["step"], r["message"]) for r in records if r["stage"] == "babysitter"]


@pytest.mark.parametrize("stop", [33, 70, 110])
def test_a_resumed_run_alerts_as_the_straight_one(stop):
    train(150, KILL, config={"run_dir": "straight"})
    train(stop, KILL, config={"run_dir": "resumed"})
    train(150, KILL, config={"resume": "resumed"})
    assert written("resumed") == written("straight") != []


def test_a_babysitter_that_joins_late_knows_how_the_run_began():
    rise = {"change": lambda loss, step: loss + 0.8 * (step > 110)}
    train(100, watched=False, config={"run_dir": "run"}, **rise)
    assert alarms(train(200, config={"resume": "run"}, **rise)) == []


def test_an_alert_after_the_last_checkpoint_is_not_repeated():
    x, y = blobs(64, seed=1)
    wrong = loader(x, (y + 1) % 4)
    noticed = only_alarm(train(140, val_loader=wrong), "validation-mismatch").evidence["noticed_at"]
    only_alarm(train(noticed - 1, val_loader=wrong, config={"run_dir": "run"}), "validation-mismatch")
    assert alarms(train(140, val_loader=wrong, config={"resume": "run"})) == []


def test_its_state_is_plain_and_stops_growing():
    babysitter, sizes = Babysitter(1), []

    def measure(run):
        text = json.dumps(Encoder()(babysitter.state_dict()))
        assert "unsaved" not in text and "record" not in text.replace('"record": ', "")
        sizes.append(len(text))

    train(1500, After([500, 1500], measure), watched=babysitter)
    assert sizes[1] < 1.3 * sizes[0] < 40_000


def test_one_babysitter_for_two_runs():
    babysitter = Babysitter()
    for _ in range(2):
        only_alarm(train(110, KILL, watched=babysitter), "units-died")


RECIPE = """
from babysitter.programs import *
from trainkit import Babysitter

def build(cfg):
    model = mlp()
    kill = After(65, lambda run: run.model[2].bias.fill_(-50))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    parts = dict(model=model, optimizer=optimizer, train_loader=loader(), loss_fn=F.cross_entropy)
    return parts | {"callbacks": [kill, Babysitter()]}
"""


def test_the_named_checkpoint_is_kept_and_the_command_goes_back_to_it(capsys):
    Path("mine.py").write_text(RECIPE)
    settings = ["max_steps=200", "checkpoint.every=25", "report=false"]
    assert main(["recipe=mine.py", "run_dir=my run", *settings]) == 0
    finding = json.loads(Path("my run/findings.jsonl").read_text().splitlines()[0])
    assert finding["evidence"]["checkpoint"] == "my run/checkpoints/step-00000050"
    command = shlex.split(finding["help"].partition("trainkit.run ")[2])
    assert main([*command, "max_steps=51"]) == 0
    assert json.loads(Path("my run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 51


def test_strict_makes_an_alert_end_the_run_and_ignore_silences_it():
    with pytest.raises(TrainingFailure, match="units-died"):
        train(150, KILL, config={"checks": {"strict": True}})
    assert alarms(train(150, KILL, config={"checks": {"ignore": ["units-died"]}})) == []


def test_a_symptom_of_what_preflight_found_is_no_new_warning():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = build(200, model=model, optimizer=optimizer, scheduler=scheduler, kind=DebugTrainer)
    trainer.fit()
    assert alarms(trainer) and all(finding.stage != "babysitter" for finding in alarms(trainer))
    assert [f.severity for f in trainer.findings if f.stage == "babysitter"][:1] == ["info"]
