"""Preflight sees each phase as a loss of its own."""

import pytest
import torch
from checks import adversaries
from checks.adversaries import bce, critic_loss, fakes, gan, generator_loss
from checks.programs import alarms, blobs, loader, mlp, preflight, stage, trainer
from helpers import assert_identical
from torch import nn

import trainkit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def only(code, built, **config):
    (finding,) = alarms(preflight(built, **config))
    assert finding.code == code
    return finding


@pytest.mark.slow
@pytest.mark.parametrize("build", adversaries.CORRECT)
def test_a_correct_program_gets_no_alarm_and_no_trace(build):
    runs = []
    for kind in (trainkit.DebugTrainer, trainkit.Trainer):
        torch.manual_seed(0)
        runs.append(trainer(build(), kind, max_steps=9))
        runs[-1].fit()
    assert [f for f in runs[0].findings if f.severity != "info" or f.code == "babysitter-stood-down"] == []
    assert {s.name for s in runs[0]._report.stages if s.status != "passed"} == {"overfit sweep"}
    assert_identical(*(run.model.state_dict() for run in runs))


def test_the_sweep_is_skipped_and_says_why():
    report = preflight(gan())
    assert stage(report, "overfit sweep").status == "skipped" and "one loss" in stage(report, "overfit sweep").summary
    assert "first loss skipped" in stage(report, "verify_step").summary
    assert len(stage(report, "check_flow").details["parameters"]) == 8
    assert trainkit.overfit(trainer(gan())).status == "skipped"


@pytest.mark.parametrize("detaches", [True, False])
def test_the_generators_output_is_detached(detaches):
    def d(model, batch):
        return bce(model["d"](batch[0]), 1) + bce(model["d"](fakes(model, batch)), 0)

    built = gan(critic_loss if detaches else d, lambda model, batch: bce(model["d"](fakes(model, batch).detach()), 1))
    finding = only("graph-cut", built)
    assert (finding.severity, finding.where[0]) == ("error", "g") and finding.message.startswith("Phase g: detach()")


@pytest.mark.parametrize("build", [gan, adversaries.actor_critic, adversaries.autoencoder])
def test_swapped_optimizers(build):
    built = build()
    built["optimizer"] = dict(zip(built["optimizer"], reversed(built["optimizer"].values()), strict=True))
    assert set(only("optimizers-swapped", built).where) == set(built["optimizer"])


def test_a_sigmoid_in_the_critic_is_one_finding_for_both_phases():
    finding = only("activation-twice", gan(parts={"d": nn.Sequential(mlp(8, 32, 1), nn.Sigmoid())}))
    assert finding.evidence["phase"] == "d and g"


@pytest.mark.parametrize(
    ("code", "loss"),
    [
        ("exception", lambda model, batch: model["d"](fakes(model, batch)[:, :5]).mean()),
        ("non-finite-loss", lambda model, batch: (-generator_loss(model, batch)).log()),
        ("non-finite-gradient", lambda model, batch: (0 * generator_loss(model, batch)).sqrt()),
    ],
)
def test_a_failure_in_the_second_phase(code, loss):
    finding = only(code, gan(g=loss))
    assert finding.message.startswith("Phase g: ") and any(__file__.endswith(w.split(":")[0]) for w in finding.where)


def test_a_failure_in_the_first_phase_is_not_blamed_on_the_second():
    built = adversaries.dcgan()
    built["model"]["g"][0] = nn.Unflatten(1, (5, 1, 1))
    assert only("exception", built).evidence["phase"] == "d"


def test_the_second_phase_fails_on_the_short_batch():
    def g(model, batch):
        return (model["d"](fakes(model, batch)) - torch.ones(16, 1)).square().mean()

    assert alarms(preflight(gan(g=g, data=blobs(count=133))))[0].evidence["phase"] == "g"


def test_a_bad_sample_is_one_finding():
    built = adversaries.autoencoder()
    built["train_loader"].dataset.tensors[0][5, 0] = torch.nan
    assert only("non-finite-sample", built).samples == [5]


def test_a_phase_cannot_be_validated():
    finding = only("exception", adversaries.wgan_gp() | {"val_loader": loader(blobs(count=32)[:1])})
    assert finding.evidence["phase"] == "d"


def test_parameters_that_no_phase_trains():
    def g(model, batch):
        return bce(model["d"](model["g"](model["mapping"](torch.randn(16, 4)))), 1)

    finding = only("not-in-optimizer", gan(g=g, parts={"mapping": nn.Linear(4, 4)}))
    assert finding.where == ["mapping"] and "no phase's optimizer" in finding.message


def test_an_unused_layer_of_one_phase():
    built = gan(parts={"spare": nn.Linear(4, 4)}, holds={"d": ["d"], "g": ["g", "spare"]})
    assert only("unused-parameters", built).evidence["phase"] == "g"


def test_an_adversary_that_joins_later():
    built = gan(d=lambda model, batch: torch.zeros((), requires_grad=True))
    report = preflight(built)
    assert alarms(report) == [] and stage(report, "check_flow").status == "inconclusive"


def test_a_batchnorm_that_is_really_shared_in_a_generator():
    norm = nn.BatchNorm1d(8)
    built = gan(parts={"g": nn.Sequential(nn.Linear(4, 8), norm, nn.ReLU(), nn.Linear(8, 8), norm)})
    assert only("batchnorm-shared", built).evidence["phase"] == "g"


def test_fp16_overflow_in_one_phase():
    assert alarms(preflight(gan(g=lambda model, batch: 50 * generator_loss(model, batch)), precision="fp16")) == []
