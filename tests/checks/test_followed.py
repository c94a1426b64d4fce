"""Settings of the best weights, plateaus, the average and accumulated phases that would not do their job."""

import pytest
import torch
import torch.nn.functional as F
from helpers import linear
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit import DebugTrainer
from trainkit.preflight.stages import run_preflight

VAL = [(torch.ones(3, 4), torch.arange(3))]


def found(stage, **parts):
    session = linear(kind=DebugTrainer, **parts)._session
    return [(f.code, f.severity) for f in run_preflight(session.step, session.planned_steps(), [stage]).findings]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"best": {"metric": "val/accuracy", "mode": "min"}}, [("wrong-direction", "warning")]),
        ({"schedule_metric": "val/accuracy"}, [("wrong-direction", "warning")]),
        ({"best": {"metric": "val/accuracy", "mode": "max"}}, []),
        ({"best": {"metric": "val/neg_loss", "mode": "max"}}, []),
        ({"ema": 0.9999, "epochs": 20, "best": {"metric": "val/ema/loss"}}, [("average-too-slow", "warning")]),
        ({"ema": 0.9999, "epochs": 20}, [("average-too-slow", "info")]),
        ({"ema": 0.99, "epochs": 20, "best": {"metric": "val/ema/loss"}}, []),
    ],
)
def test_settings(config, expected):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    parts = {"optimizer": optimizer, "scheduler": ReduceLROnPlateau(optimizer), "metrics": {"neg_loss": F.nll_loss}}
    assert found("schedule", model=model, val_loader=VAL, config=config, **parts) == expected


@pytest.mark.parametrize(("accumulate", "keeps", "warns"), [(2, True, True), (1, True, False), (2, False, False)])
def test_a_tensor_that_one_phase_keeps_for_the_next(accumulate, keeps, warns):
    def generator(model, batch):
        model.fake = model["g"](batch[0])
        return F.softplus(-model["d"](model.fake)).mean()

    def critic(model, batch):
        fake = model.fake if keeps else model["g"](batch[0])
        return F.softplus(-model["d"](batch[0])).mean() + F.softplus(model["d"](fake.detach())).mean()

    normalised = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = nn.ModuleDict({"g": nn.Linear(4, 4), "d": nn.Sequential(normalised, nn.Tanh(), nn.Linear(4, 1))})
    optimizers = {name: torch.optim.Adam(model[name].parameters()) for name in "gd"}
    parts = {"optimizer": optimizers, "step_fn": {"g": generator, "d": critic}, "config": {"accumulate": accumulate}}
    assert (("phase-reads-last-batch", "warning") in found("verify_step", model=model, **parts)) == warns
