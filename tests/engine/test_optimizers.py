"""Several optimizers, phases, schedule-free optimizers and closures, against loops written by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, assert_identical, findings, weights
from processes import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

from trainkit import SettingsError, Trainer, TrainingFailure

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
LOADER = DataLoader(TensorDataset(X, Y), 8)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def trainer(parts, **settings):
    return Trainer(**{"train_loader": LOADER} | parts, config=QUIET | {"seed": 0} | settings)


def fit(parts, **settings):
    (made := trainer(parts, **settings)).fit()
    return made


def assert_resumes(build, cut=3, end=9, **settings):
    straight, stopped = fit(build(), max_steps=end, **settings), fit(build(), max_steps=cut, **settings)
    resumed = fit(build(), resume=str(stopped.run_dir), max_steps=end)
    assert_identical(weights(resumed.run_dir), weights(straight.run_dir))
    return straight


def muon(rate=0.01, flip=1):
    model = mlp()
    matrices, biases = ([p for p in model.parameters() if p.ndim == ndim][::flip] for ndim in (2, 1))
    optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(biases, rate)]
    schedulers = [StepLR(optimizers[1], 2, 0.5), ExponentialLR(optimizers[0], 0.9)]
    return {"model": model, "optimizer": optimizers, "scheduler": schedulers, "loss_fn": F.cross_entropy}


def test_a_list_steps_on_one_loss():
    parts = muon()
    for x, y in [*LOADER] * 2:
        parts["model"].zero_grad()
        F.cross_entropy(parts["model"](x), y).backward()
        for each in (*parts["optimizer"], *parts["scheduler"]):
            each.step()
    assert_identical(assert_resumes(muon, end=8).model.state_dict(), parts["model"].state_dict())


def test_the_second_optimizer_is_matched_by_name_and_takes_a_new_rate():
    fit(muon(), max_steps=3, run_dir="cut")
    reordered = fit(muon(flip=-1), resume="cut", run_dir="reordered", max_steps=8)
    assert_identical(reordered.model.state_dict(), fit(muon(), max_steps=8).model.state_dict())
    slower = fit(muon(rate=0.001), resume="cut", run_dir="slower", max_steps=4)
    assert [o.param_groups[0]["lr"] for o in slower.optimizer] == pytest.approx([0.02 * 0.9**4, 0.001 / 4])
    with pytest.raises(SettingsError, match="the optimizer was Muon and AdamW, not Muon"):
        fit(muon() | {"optimizer": torch.optim.Muon([nn.Parameter(torch.eye(2))]), "scheduler": None}, resume="cut")


def gan(spoiled_sample=None, norm=nn.BatchNorm1d):
    def critic(model, batch):
        return F.softplus(-model["d"](batch[0] + 2)).mean() + F.softplus(model["d"](model["g"](batch[0]))).mean()

    def generator(model, batch):
        sound = torch.ones(len(batch[0]), 1)
        if spoiled_sample is not None:
            sound = (batch[0] - X[spoiled_sample]).abs().sum(1, keepdim=True).sign()
        return F.softplus(-model["d"](model["g"](batch[0])) / sound * sound).mean()

    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"g": nn.Linear(4, 4), "d": nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.Linear(8, 1))}
    )
    optimizers = {name: torch.optim.SGD(model[name].parameters(), 0.05, momentum=0.5) for name in "dg"}
    return {"model": model, "optimizer": optimizers, "step_fn": {"d": critic, "g": generator}}


def test_phases_resume_and_each_has_its_own_before_update():
    class Notes(list):
        def before_update(self, run):
            self.append((run.phase, run.optimizer, run.optimizers))

    parts, notes = gan(), Notes()
    made = fit(parts | {"callbacks": [notes], "val_loader": LOADER}, max_steps=1)
    assert notes == [(name, optimizer, [optimizer]) for name, optimizer in parts["optimizer"].items()]
    assert {"d/loss", "g/lr", "g/grad_norm", "val/d/loss", "val/g/loss"} < set(made.history[-1])
    assert_resumes(gan)


def test_phases_draw_different_noise():
    drawn = []
    parts = gan() | {
        "step_fn": dict.fromkeys("dg", lambda m, b: drawn.append(torch.rand(())) or m["d"](m["g"](b[0])).mean())
    }
    fit(parts, max_steps=1)
    assert drawn[0] != drawn[1]


def test_a_failure_in_the_second_phase_replays_and_resumes_exactly():
    with pytest.raises(TrainingFailure):
        fit(gan(spoiled_sample=19), epochs=2, run_dir="run")
    (found,) = findings("run")
    assert (found["step"], found["samples"], found["evidence"]["phase"]) == (3, [19], "g")
    assert trainer(gan(spoiled_sample=19)).replay("run").reproduced and trainer(gan()).replay("run").ok
    resumed, straight = fit(gan(), resume="run/failures/step-3"), fit(gan(), epochs=2)
    assert_identical(resumed.model.state_dict(), straight.model.state_dict())
    assert resumed.history == straight.history


def toggling():
    """Each phase freezes the other's network."""

    def only(name, step_fn):
        def toggled(model, batch):
            model.requires_grad_(False)[name].requires_grad_(True)
            return step_fn(model, batch)

        return toggled

    parts = gan(norm=nn.LayerNorm)
    return parts | {"step_fn": {name: only(name, step_fn) for name, step_fn in parts["step_fn"].items()}}


def test_a_network_that_is_frozen_between_its_turns_is_averaged():
    runs = [fit(build, ema=0.5).run_dir for build in (toggling(), gan(norm=nn.LayerNorm))]
    assert_identical(*(load_file(run / "ema.safetensors") for run in runs))


def phases_on_ranks():
    assert_resumes(toggling, cut=1, end=4)
    assert_resumes(lambda: gan(norm=nn.LayerNorm), cut=1, end=4)
    assert_resumes(muon, cut=1, end=4)
    with pytest.raises(SettingsError, match="on several ranks"):
        trainer(lbfgs())
    return fit(gan(norm=nn.LayerNorm), max_steps=4).model.state_dict()


@pytest.mark.slow
def test_two_ranks_equal_one_process():
    for own in on_ranks(2, phases_on_ranks):
        torch.testing.assert_close(own, fit(gan(norm=nn.LayerNorm), max_steps=4, accumulate=2).model.state_dict())


def schedule_free():
    from schedulefree import AdamWScheduleFree

    model = mlp()
    return {"model": model, "optimizer": AdamWScheduleFree(model.parameters(), 0.05), "loss_fn": F.cross_entropy}


def test_a_schedule_free_optimizer_is_validated_and_exported_in_eval_mode():
    model, optimizer, _ = schedule_free().values()
    optimizer.train()
    for x, y in [*LOADER] * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.eval()
    made = assert_resumes(lambda: schedule_free() | {"val_loader": LOADER}, cut=5, end=12, best={"metric": "val/loss"})
    assert_identical(weights(made.run_dir), dict(model.state_dict()))
    expected = pytest.approx(F.cross_entropy(model(X), Y).item())
    assert made.history["val/loss"][-1] == made.evaluate()["loss"] == made.evaluate(weights="best")["loss"] == expected
    assert_identical(made.model.state_dict(), model.state_dict())
    assert trainer(schedule_free(), resume=str(made.run_dir)).evaluate(LOADER)["loss"] == expected


def test_a_wrapper_that_keeps_its_mode_in_an_attribute():
    from schedulefree import ScheduleFreeWrapper

    def build():
        model = mlp()
        optimizer = ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.5))
        return {"model": model, "optimizer": optimizer, "loss_fn": F.cross_entropy, "val_loader": LOADER}

    made = assert_resumes(build)
    assert trainer(build(), resume=str(made.run_dir)).evaluate()["loss"] == made.history["val/loss"][-1]


def lbfgs(loss_fn=F.cross_entropy, search="strong_wolfe"):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=4, line_search_fn=search)
    return {"model": model, "optimizer": optimizer, "loss_fn": loss_fn}


class Sharp(torch.optim.Optimizer):
    """Steps with the gradient of a point uphill. It asks for its closure only when it lacks one."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr, momentum=0.9)  # whose state it does not save
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "a closure is needed"
        uphill = {parameter: 0.05 * parameter.grad for parameter in self.param_groups[0]["params"]}
        torch._foreach_add_(list(uphill), list(uphill.values()))
        torch.enable_grad()(closure)()
        torch._foreach_sub_(list(uphill), list(uphill.values()))
        self.base.step()


def sharp():
    model = mlp()
    return {"model": model, "optimizer": Sharp(model.parameters(), 0.1), "loss_fn": F.cross_entropy}


@pytest.mark.parametrize("build", [lbfgs, sharp])
def test_an_optimizer_with_a_closure(build):
    model, optimizer, _ = build().values()
    for x, y in [*LOADER] * 2:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        closure()
        optimizer.step(closure)
    assert_identical(assert_resumes(build, end=8).model.state_dict(), model.state_dict())


def test_a_closure_that_fails_leaves_the_weights_and_replays():
    first = F.cross_entropy(mlp()(X[:8]), Y[:8])

    def touchy(scores, y):
        if (loss := F.cross_entropy(scores, y)) < 0.9 * first:
            raise ArithmeticError("too good")
        return loss

    made = trainer(lbfgs(touchy), run_dir="run")
    before = copy.deepcopy(made.model.state_dict())
    with pytest.raises(TrainingFailure, match="too good"):
        made.fit()
    assert_identical(made.model.state_dict(), before)
    assert trainer(lbfgs(touchy)).replay("run").reproduced and trainer(lbfgs()).replay("run").ok
