"""Programs with phases, several optimizers, schedules by epochs and several validation loaders."""

import pytest
import torch
from babysitter.programs import After
from checks import adversaries
from checks.programs import blobs, loader, program, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainkit import Babysitter, Trainer, TrainingFailure


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def watched(built, *callbacks, **config):
    run = trainer(built | {"callbacks": [*callbacks, Babysitter()]}, Trainer, **config)
    run.fit()
    return run


@pytest.mark.slow
@pytest.mark.parametrize("build", [adversaries.gan, adversaries.wgan_gp])
def test_adversarial_losses_are_no_alarm(build):
    assert watched(build(), max_steps=150).findings == []


def test_every_phases_parameters_are_recorded():
    run = watched(adversaries.infogan(), max_steps=4)
    tags = EventAccumulator(str(run.run_dir / "tensorboard")).Reload().Tags()["scalars"]
    kinds = ("grad_norm", "update_to_weight")
    assert {f"{kind}/{name}" for kind in kinds for name, _ in run.model.named_parameters()} <= set(tags)


def test_trouble_in_the_second_phase_is_named_once_across_a_resume():
    stop = After(20, lambda run: run.optimizers[1].param_groups[0].update(lr=0))
    (finding,) = watched(adversaries.gan(), stop, max_steps=80, run_dir="run").findings
    assert (finding.code, finding.step, finding.evidence["phase"]) == ("learning-rate-vanished", 21, "g")
    assert watched(adversaries.gan(), stop, max_steps=100, resume="run").findings == []


def test_a_phase_that_overflows_in_fp16():
    run = watched(
        adversaries.gan(g=lambda m, b: 1e3 * adversaries.generator_loss(m, b)), max_steps=30, precision="fp16"
    )
    assert 0 < len(run.history["g/loss"]) < len(run.history["d/loss"]) and run.findings == []


def test_the_progress_line_shows_only_the_losses(caplog):
    watched(adversaries.gan(), max_steps=1, verbose=1)
    (line,) = [message for message in caplog.messages if "d/loss" in message]
    assert "g/loss" in line and "lr" not in line and "grad_norm" not in line


def test_a_phase_that_diverges_is_explained():
    built = adversaries.gan(g=lambda model, batch: adversaries.fakes(model, batch).square().mean())
    built["optimizer"]["g"] = torch.optim.SGD(built["model"]["g"].parameters(), 0.01)
    built["step_fn"]["d"] = lambda model, batch: adversaries.bce(model["d"](batch[0]), 1)
    with pytest.raises(TrainingFailure, match="gradient norm of phase g had been climbing") as caught:
        watched(built, After(20, lambda run: run.optimizers[1].param_groups[0].update(lr=20)))
    assert "learning rate of phase g jumped" in caught.value.findings[-1].evidence["different"]


@pytest.mark.parametrize(("later", "codes"), [(1, []), (1e-8, ["updates-too-small"])])
def test_a_first_epoch_at_a_rate_of_nearly_zero(later, codes):
    built = program(data=blobs(count=1200), batch_size=8)
    built["scheduler"] = torch.optim.lr_scheduler.LambdaLR(built["optimizer"], lambda epoch: later if epoch else 1e-8)
    assert [f.code for f in watched(built, max_steps=200, schedule_every="epoch").findings] == codes


@pytest.mark.parametrize(("order", "codes"), [(1, []), (-1, ["validation-mismatch"])])
def test_validation_alerts_follow_the_first_loader(order, codes):
    x, y = blobs(count=160)
    loaders = [("near", loader((x[128:], y[128:]))), ("far", loader((x[128:], y[128:].roll(1))))]
    run = watched(program(data=(x[:128], y[:128]), val_loader=dict(loaders[::order])), max_steps=120, ema=0.9)
    assert [f.code for f in run.findings] == codes
