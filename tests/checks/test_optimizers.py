"""Optimizers beyond one plain Adam or SGD get no false alarm, and preflight leaves no trace on them."""

import pytest
import schedulefree
import torch
from checks.programs import blobs, loader, mlp, program, trainer
from helpers import assert_identical

import trainkit
from trainkit.preflight.stages import run_preflight


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimisation, as it is usually written: it clears the gradients itself."""

    def __init__(self, parameters):
        self.base = torch.optim.SGD(parameters, 0.1)
        super().__init__(self.base.param_groups, {})
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM requires a closure"
        held = {p: p.clone() for p in self.param_groups[0]["params"]}
        norm = torch.stack([p.grad.norm() for p in held]).norm()
        for p in held:
            p.add_(0.05 * p.grad / (norm + 1e-12))
        closure()
        for p, before in held.items():
            p.copy_(before)
        self.base.step()
        self.zero_grad()


def muon(model, lr=0.02):
    hidden = model[2].weight
    return [torch.optim.Muon([hidden], lr), torch.optim.AdamW([p for p in model.parameters() if p is not hidden], 3e-3)]


OPTIMIZERS = {
    "muon": muon,
    "schedule-free": lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 1e-2, warmup_steps=100_000),
    "silent at first": lambda model: schedulefree.RAdamScheduleFree(model.parameters()),
    "lbfgs": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"),
    "sam": lambda model: SAM(model.parameters()),
}


def build(make):
    torch.manual_seed(0)
    model, (x, y) = mlp(8, 16, 16, 4), blobs(count=160)
    return program(model, (x[:128], y[:128]), optimizer=make(model), val_loader=loader((x[128:], y[128:])))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_alarm_and_no_trace(name):
    runs = [trainer(build(OPTIMIZERS[name]), kind, max_steps=40) for kind in (trainkit.DebugTrainer, trainkit.Trainer)]
    for run in runs:
        run.fit()
    assert [f for f in runs[0].findings if f.severity != "info" or f.code == "babysitter-stood-down"] == []
    assert "could not run" not in str(runs[0]._report) and "6 of 6 tensors get gradients" in str(runs[0]._report)
    assert_identical(*(run.model.state_dict() for run in runs))


def test_a_layer_that_neither_optimizer_holds():
    built = build(lambda model: [torch.optim.Muon([model[2].weight]), torch.optim.AdamW(model[4].parameters(), 1e-2)])
    (finding,) = run_preflight(trainer(built)._session.step, only=["verify_step"]).findings
    assert (finding.code, finding.where) == ("not-in-optimizer", ["0", "2.bias"])
