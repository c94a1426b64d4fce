"""on_epoch_end, on_failure, run.save(), and methods that only look like hooks."""

import os
import signal

import pytest
import torch
from helpers import findings, linear, steps_saved
from processes import on_ranks

from trainkit import Interrupted, TrainingFailure

VAL = [(torch.ones(3, 4), torch.arange(3))] * 2


class Log(list):
    def on_validation(self, run, metrics):
        self.append(("validation", run.epoch, run.step))

    def on_epoch_end(self, run):
        self.append(("end", run.epoch, run.step))


BOTH = [(hook, epoch, 6 * epoch) for epoch in (1, 2) for hook in ("validation", "end")]


def test_an_epoch_ends_after_its_validation_and_only_when_it_is_whole():
    linear(callbacks=[log := Log()], val_loader=VAL, config={"max_steps": 14}).fit()
    assert log == [*BOTH, ("validation", 3, 14)]


@pytest.mark.parametrize("cut", ["limit", "signal in validation"])
def test_each_epoch_ends_once_across_a_resume(cut):
    first = linear(callbacks=[log := Log()], val_loader=VAL, config={"run_dir": "run", "epochs": 1})
    if cut == "limit":
        first.fit()
    else:
        first.model.register_forward_pre_hook(lambda m, _: None if m.training else os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(Interrupted):
            first.fit()
    linear(callbacks=[log], val_loader=VAL, config={"resume": "run", "epochs": 2}).fit()
    assert log == BOTH


def save_and_stop():
    class Asks:
        def on_step(self, run, metrics):
            if run.step == 2 and run.is_main:
                run.save()

        def on_epoch_end(self, run):
            if run.epoch == 2 and run.is_main:
                run.stop()

    (trainer := linear(callbacks=[Asks()], config={"epochs": 5})).fit()
    return steps_saved(trainer.run_dir)


def test_a_callback_may_save_and_stop():
    assert save_and_stop() == [2, 12]


@pytest.mark.slow
def test_one_rank_may_ask_for_all():
    assert on_ranks(2, save_and_stop) == [[2, 6]] * 2


def test_on_failure_gets_the_findings_and_cannot_hide_them(caplog):
    class Breaks:
        def on_failure(self, run, findings):
            raise ConnectionError("no mail server")

    class Tells(list):
        def on_failure(self, run, findings):
            self.extend((found.samples, (run.run_dir / "failures/step-3").exists()) for found in findings)

    x = torch.ones(24, 4)
    x[9] = torch.nan
    with pytest.raises(TrainingFailure, match="non-finite-sample"):
        linear(x, callbacks=[Breaks(), tells := Tells()]).fit()
    assert tells == [([9], True)] and "no mail server" in caplog.text


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("on_validaton", "did you mean on_validation?"),
        ("on_train_epoch_end", "did you mean on_epoch_end?"),
        ("before_updates", "did you mean before_update?"),
        ("on_epoch_end", "the hook takes (run)."),
    ],
)
def test_a_misspelt_hook_is_a_warning(name, hint):
    callback = type("Mine", (), {"on_step": lambda self, run, metrics: None, name: lambda self, trainer, logs: None})()
    linear(callbacks=[callback], config={"run_dir": "run", "checks": {"strict": True}}).fit()
    assert [found["message"] for found in findings("run", "warning")] == [f"Mine.{name} is never called; {hint}"]


def test_a_callbacks_own_methods_are_left_to_it():
    class Own:
        ends, on_failure = 0, "skip"

        def on_step(self, run, metrics):
            self.on_steps(run)
            if run.step % run.steps_per_epoch == 0:
                self.on_epoch_end(run)

        def on_steps(self, run):
            pass

        def on_epoch_end(self, run):
            self.ends += 1

        def on_forward(self, module, inputs, output):
            pass

    linear(callbacks=[own := Own()], config={"run_dir": "run", "epochs": 2}).fit()
    assert own.ends == 2 and findings("run") == []
