"""best.safetensors, early stopping and the average of the weights."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_run, linear, steps_saved, weights
from processes import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from trainkit import Interrupted, TrainingFailure

VAL = [(torch.randn(6, 4, generator=torch.Generator().manual_seed(2)), torch.arange(6) % 3)]
SCORES = [5, 3, float("nan"), 1, 1, 4, 2, 0, 0, 0]  # after each step; the lowest in time is the fourth


class Scripted:
    def __init__(self):
        self.seen = {}

    def on_validation(self, run, metrics):
        metrics["val/cost"], self.seen[run.step] = SCORES[run.step - 1], copy.deepcopy(run.model.state_dict())


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
    model[0].requires_grad_(False)
    return model


def fit(callbacks=(), model=None, **settings):
    trainer = linear(model=model or network(), val_loader=VAL, callbacks=callbacks, config=settings)
    trainer.fit()
    return trainer


def best(run):
    return load_file(Path(run, "best.safetensors"))


EARLY = {"validate_every": 1, "best": {"metric": "val/cost", "patience": 3}}


def test_a_tie_and_a_nan_are_no_gain():
    trainer = fit([scripted := Scripted()], max_steps=10, **EARLY)
    assert len(trainer.history) == 7
    assert_identical(best(trainer.run_dir), dict(scripted.seen[4]))


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("step", [2, 5])
def test_a_resume_from_any_step_into_any_folder_has_that_steps_best(step, trainable_only):
    checkpoint = {"every": 1, "keep": None, "trainable_only": trainable_only}
    fit([scripted := Scripted()], max_steps=10, run_dir="run", checkpoint=checkpoint, **EARLY)
    for run in ("elsewhere", "run"):
        fit([Scripted()], resume="run", resume_step=step, run_dir=run, max_steps=step + 1)
        assert_identical(best(run), dict(scripted.seen[min(step, 4)]))
    assert_identical(best("run/earlier/branch-0"), dict(scripted.seen[4]))
    assert len(fit([Scripted()], resume="elsewhere", max_steps=10).history) == 7


def test_the_best_of_a_closing_validation_is_not_lost_on_a_resume():
    fit([scripted := Scripted()], max_steps=4, run_dir="run", best={"metric": "val/cost"})
    fit([scripted], max_steps=6, resume="run")
    assert_identical(best("run"), dict(scripted.seen[6]))
    assert_identical(load_file("run/earlier/best-step-4.safetensors"), dict(scripted.seen[4]))


def test_a_stopped_run_that_is_requeued_stays_stopped():
    for _ in range(2):
        assert len(fit([Scripted()], max_steps=10, run_dir="run", resume="auto", **EARLY).history) == 7


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("val/f1", 1),
        ("val/top5_accuracy", 1),
        ("val/mAP", 1),
        ("val/acc1", 1),
        ("val/MeanRecall", 1),
        ("val/dice_loss", 2),
        ("val/top1_error", 2),
        ("val/odd", 2),
    ],
)
def test_the_mode_goes_by_the_name(name, step, caplog):
    class Falls(Scripted):
        def on_validation(self, run, metrics):
            super().on_validation(run, metrics)
            metrics[name] = -run.step

    trainer = fit([falls := Falls()], max_steps=2, validate_every=1, best={"metric": name})
    assert_identical(best(trainer.run_dir), dict(falls.seen[step]))
    assert ("Set best.mode" in caplog.text) == (name == "val/odd")


def test_a_metric_that_never_comes_is_named():
    with pytest.raises(TrainingFailure, match=r"best\.metric follows val/cots, .* did you mean val/cost"):
        fit([Scripted()], best={"metric": "val/cots"})


def test_weights_restored_in_on_end_are_exported():
    class Restores:
        def on_end(self, run):
            assert (run.run_dir / "model.safetensors").exists()
            run.model.load_state_dict(best(run.run_dir))

    trainer = fit([Scripted(), Restores()], max_steps=10, **EARLY)
    assert_identical(weights(trainer.run_dir), best(trainer.run_dir))


class TorchsAverage:
    def on_start(self, run):
        self.model = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)

    def on_step(self, run, metrics):
        self.model.update_parameters(run.model)


def test_the_average_is_torchs_is_validated_and_does_not_change_the_run():
    trainer = fit([torchs := TorchsAverage()], epochs=3, ema=0.8, run_dir="run", best={"metric": "val/ema/loss"})
    counter = {"1.num_batches_tracked": torch.tensor(18)}
    torch.testing.assert_close(load_file("run/ema.safetensors"), dict(torchs.model.module.state_dict()) | counter)
    ((x, y),), losses = VAL, trainer.history["val/ema/loss"]
    assert losses[-1] == pytest.approx(nn.functional.cross_entropy(torchs.model.eval()(x), y).item())
    assert trainer.evaluate(weights="best")["loss"] == min(losses)
    assert_same_run("run", fit(epochs=3).run_dir)


def test_the_average_of_half_precision_weights_keeps_small_steps():
    class Nudges:
        def before_update(self, run):
            run.model.weight.data.fill_(1 if run.step < 2 else 2)

    model, x = nn.Linear(4, 3).bfloat16(), torch.zeros(24, 4, dtype=torch.bfloat16)
    linear(x, model=model, callbacks=[Nudges()], config={"ema": 0.999, "max_steps": 100, "run_dir": "run"}).fit()
    assert load_file("run/ema.safetensors")["weight"][0, 0].item() == pytest.approx(2 - 0.999**99, abs=0.01)


def cut_and_resumed():
    settings = {"ema": 0.8, "best": {"metric": "val/ema/loss"}, "validate_every": 2}
    fit(max_steps=9, run_dir="straight", **settings)
    fit(max_steps=3, run_dir="cut", **settings)
    fit(max_steps=9, resume="cut")


def assert_same_files():
    for name in ("ema", "best", "model"):
        assert_identical(*(load_file(f"{run}/{name}.safetensors") for run in ("cut", "straight")))


def test_both_resume_exactly():
    cut_and_resumed()
    assert_same_files()


@pytest.mark.slow
def test_on_two_ranks_too():
    on_ranks(2, cut_and_resumed)
    assert_same_files()


def test_a_signal_while_the_average_is_validated_saves_the_models_own_weights():
    def signal_in_second_pass(module, inputs):
        passes.append(module.training)
        if passes.count(False) == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    model, passes, settings = network(), [], {"epochs": 2, "ema": 0.8, "best": {"metric": "val/loss"}}
    model.register_forward_pre_hook(signal_in_second_pass)
    with pytest.raises(Interrupted):
        linear(model=model, val_loader=VAL * 2, config=settings | {"run_dir": "cut"}).fit()
    assert steps_saved("cut") == [6]
    fit(resume="cut")
    fit(run_dir="straight", **settings)
    assert_same_files()


def test_validating_the_average_leaves_buffers_that_change_in_eval_mode():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            self.scale.lerp_(x.detach().abs().max(), 0.1)
            return x / self.scale.clone()

    averaged, plain = (fit(model=network().append(Observer()), epochs=2, ema=ema) for ema in (0.5, None))
    assert_same_run(averaged.run_dir, plain.run_dir)
    averaged.evaluate()
    assert_identical(averaged.model.state_dict(), plain.model.state_dict())
