"""The overfit sweep's verdict, on models that it takes for quick and for slow."""

import pytest
import torch
import torch.nn.functional as F
from checks import scoring
from checks.programs import Net, alarms, blobs, curve, mlp, pretrained, program, text, trainer
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR

from trainkit.analysis.observation import Observation
from trainkit.checks.optimization import memorising
from trainkit.preflight import Goal
from trainkit.preflight.stages import run_preflight


def swept(built):
    session = trainer(built)._session
    report = run_preflight(session.step, session.planned_steps(), ["overfit sweep"])
    assert "could not run" not in str(report)
    return report.stages[0], alarms(report)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def slow(monkeypatch):
    """Every model then counts as slow, whatever the machine."""
    monkeypatch.setattr(memorising, "_QUICK_STEP", 0)


def language_model(lr, embed=lambda h: h, body=lambda h: h):
    def forward(m, ids):
        return m.head(body(m.body(embed(m.tokens(ids)) + m.places)))

    def step(model, batch):
        return F.cross_entropy(model(batch[0][:, :-1]).transpose(1, 2), batch[0][:, 1:])

    layers = nn.Sequential(mlp(32, 64, 64, 32), nn.Dropout(0.1))
    places = nn.Parameter(torch.randn(24, 32))
    model = Net(forward, tokens=nn.Embedding(12, 32), places=places, body=layers, head=nn.Linear(32, 12))
    return program(model, (text(25),), lr=lr, step_fn=step)


def test_a_slow_rate_is_no_failure_to_fit(slow):
    stage, found = swept(language_model(5e-5))
    (run,) = stage.details["runs"]
    assert stage.status == "passed" and not found
    assert (run["samples"], run["verdict"]) == (2, "learns") and len(run["losses"]) < 30


def test_positions_can_memorise_a_text_that_the_model_never_reads(slow):
    _, (finding,) = swept(language_model(1e-3, embed=lambda h: h * 0))
    assert finding.code == "cannot-overfit" and "does not follow its input" in finding.message


def test_a_head_that_starts_at_zero_ignores_its_input_only_at_first(slow):
    built = language_model(1e-3)
    nn.init.zeros_(built["model"].head.weight)
    assert swept(built)[0].status == "passed"


def test_a_head_that_learns_alone_does_not_pass(slow):
    stage, _ = swept(language_model(1e-3, body=torch.Tensor.detach))
    assert stage.status == "inconclusive" and "8 of 10 tensors take no part" in stage.summary


def test_zeroed_gradients_decide_at_once(slow):
    built = language_model(1e-3)
    for parameter in built["model"].parameters():
        parameter.register_hook(torch.zeros_like)
    stage, (finding,) = swept(built)
    assert finding.code == "cannot-overfit" and len(stage.details["runs"][0]["losses"]) == 2


def test_a_slow_model_at_far_too_high_a_rate(slow):
    _, (finding,) = swept(language_model(1.0))
    assert finding.code == "learning-rate-too-high" and "one update at 1 " in finding.message


@pytest.mark.parametrize("lr", [1e-2, 1.0])
def test_a_custom_loss_that_falls_only_by_learning_a_constant(lr):
    x, y = curve()
    built = program(mlp(8, 32, 32, 32, 1), (x, y + 5), lambda z, y: (z - y).pow(2).add(1e-6).sqrt().mean(), lr=lr)
    assert [finding.code for finding in swept(built)[1]] == ["learning-rate-too-high"] * (lr == 1)


@pytest.mark.parametrize("lr", [1e-6, 3.0])
def test_a_pretrained_model_need_only_keep_what_it_knows(lr):
    data = blobs()
    built = program(pretrained(mlp(8, 32, 32, 32, 4), data), data, lr=lr)
    assert [finding.code for finding in swept(built)[1]] == ["learning-rate-too-high"] * (lr == 3)


def test_the_optimizer_to_blame_is_named():
    model = mlp(8, 32, 32, 32, 4)
    optimizers = [SGD(model[-1].parameters(), 0.05), Adam(model[:-1].parameters(), 3.0)]
    _, (finding,) = swept(program(model, optimizer=optimizers))
    assert finding.code == "learning-rate-too-high" and "optimizer 2, Adam" in finding.message


@pytest.mark.parametrize("base", [1e-2, 1.0])
def test_a_function_may_give_the_rate_only_if_the_base_is_one(base):
    built = program(lr=base)
    scheduler = LambdaLR(built["optimizer"], lambda step: 1e-2 * min((step + 1) / 10, 1))
    _, found = swept(built | {"scheduler": scheduler})
    assert [finding.code for finding in found] == ["learning-rate-too-low"] * (base < 1)


def test_the_floor_of_a_loss_with_several_terms():
    teacher = torch.randn(4, 4).softmax(1)

    def loss(z, y):
        distance = F.kl_div(z.log_softmax(1), teacher[y], reduction="batchmean")
        return F.cross_entropy(z, y, label_smoothing=0.2) / 2 + 3 * distance

    step = trainer(program(loss_fn=loss))._session.step
    goal = Goal.of([Observation(step, step.program.train.peek(1)[0]).run()])
    smoothed = torch.tensor([0.85, 0.05, 0.05, 0.05])
    assert goal.known and goal.floor == pytest.approx(torch.special.entr(smoothed).sum().item() / 2, abs=1e-4)


def test_a_new_model_that_passes_its_input_on_is_not_taken_for_a_trained_one(slow):
    assert scoring.run("denoiser_fresh_validation_noise", False, 0, "run", train=False).alarms == []
