"""A wrong argument or setting is refused when the trainer is made, by name."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from helpers import linear
from torch import nn
from torch.utils.data import DataLoader

from trainkit import Config, SettingsError
from trainkit.config import Section

MODEL = nn.Linear(4, 3)
A, B = torch.optim.SGD([MODEL.weight], 0.1), torch.optim.SGD([MODEL.bias], 0.1)
LBFGS = torch.optim.LBFGS([MODEL.bias])
STEPS = torch.optim.lr_scheduler.StepLR(A, 1)
LOADER = DataLoader([(torch.ones(4), 0)])
VAL = {"val_loader": LOADER}


def step(model, batch):
    return model(batch[0]).sum()


class Stepper:
    def step(self, loss):
        pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"optimizer": []}, "optimizer is an empty list"),
        ({"optimizer": [A, "adam"]}, "optimizer must be a torch optimizer, not str"),
        ({"optimizer": [A, A]}, "two entries of optimizer hold the same parameter"),
        ({"optimizer": [A, LBFGS]}, "LBFGS .* in a list"),
        ({"optimizer": LBFGS, "config": {"precision": "fp16"}}, "LBFGS .* precision=fp16"),
        ({"optimizer": {"d": A, "g": B}}, r"optimizer has \['d', 'g'\] and step_fn has none"),
        ({"step_fn": {"d": step}}, "optimizer has none"),
        ({"optimizer": {"d": A, "g": B}, "step_fn": {"d": step, "gen": step}}, r"step_fn has \['d', 'gen'\]"),
        ({"optimizer": {"d": A}, "step_fn": {"d": None}}, r"step_fn\['d'\] must be a function"),
        ({"optimizer": {"d": A}, "step_fn": {"d": step}, "loss_fn": F.cross_entropy}, "not both"),
        ({"optimizer": {0: A}, "step_fn": {0: step}}, "optimizer cannot have the name 0"),
        ({"scheduler": [STEPS, "cosine"]}, "scheduler must be an object"),
        ({"scheduler": [STEPS, STEPS]}, "scheduler lists one scheduler twice"),
        ({"scheduler": Stepper()}, "the scheduler Stepper needs 'loss'"),
        ({"val_loader": [LOADER, LOADER]}, "val_loader is a list of loaders"),
        ({"val_loader": {"x": torch.ones(3)}}, "val_loader must be a loader, or a dict of them"),
        ({"val_loader": {"a/b": LOADER}}, "val_loader cannot have the name 'a/b'"),
        ({"metrics": [F.mse_loss]}, "metrics must be a dict"),
        ({"metrics": {"f1": "f1"}}, r"metrics\['f1'\] must be"),
        ({"metrics": {"mse": nn.MSELoss}}, r"metrics\['mse'\] must be"),
        ({"metrics": {"odd": lambda pair: 0}}, r"metrics\['odd'\] must be"),
        ({"metrics": {"loss": F.mse_loss}}, "metrics cannot have the name 'loss'"),
        ({"config": {"best": {"metric": "val/loss"}}}, "best.metric follows val/loss, so it needs a val_loader"),
        (VAL | {"config": {"best": {"metric": "val/acuracy"}}}, "did you mean val/accuracy"),
        (VAL | {"step_fn": step, "config": {"best": {"metric": "loss"}}}, "did you mean val/loss"),
        (VAL | {"step_fn": step, "config": {"best": {"metric": "val/ema/loss"}}}, "best.metric follows val/ema/loss"),
        ({"val_loader": {"a": LOADER}, "config": {"best": {"metric": "val/loss"}}}, "did you mean val/a/loss"),
        (VAL | {"config": {"best": {"patience": 2}}}, "best.patience needs best.metric"),
        (VAL | {"config": {"best": {"metric": "val/loss", "mode": "highest"}}}, "best.mode.* min, max"),
        (VAL | {"config": {"best": "val/loss"}}, "unknown setting 'best'; did you mean best"),
        (VAL | {"config": {"schedule_metric": "val/loss"}}, "schedule_metric needs a scheduler"),
        ({"config": {"ema": 1}}, "ema.* less than 1"),
        ({"config": {"ema": True}}, "ema.* expected a number"),
        ({"config": {"schedule_every": "epochs"}}, "schedule_every.* did you mean epoch"),
        ({"config": {"weighting": "tokens"}}, "weighting.* count, batch"),
        ({"config": {"export": "onnx"}}, "export.* pretrained"),
        ({"config": {"export": "pretrained"}}, "save_pretrained, which Linear lacks"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(SettingsError, match=words):
        linear(model=MODEL, **arguments)


def test_a_config_is_an_ordinary_dataclass():
    config = Config(optim=Section({"lr": 0.1, "inner": {"betas": [0.9]}}))
    assert dataclasses.asdict(config) == config.to_dict()


def test_a_cell_that_is_run_again_is_told_how_to_go_on():
    linear(config={"run_dir": "run"}).fit()
    with pytest.raises(SettingsError, match=r"config=\{\.\.\., 'resume': 'run'\}.* start afresh"):
        linear(config={"run_dir": "run"}).fit()
    linear(config={"run_dir": "run", "resume": "run"}).fit()
