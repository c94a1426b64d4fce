"""The verdict is about the run as it is now, whatever earlier attempts left in its folder."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from report.folders import add_failure, error, falling, make_run, stage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import DebugTrainer, Interrupted, PreflightError, Trainer, TrainingFailure, watch
from trainkit.report.record import Record
from trainkit.report.verdict import judge


def fit(kind=Trainer, spoiled=None, labels=2, callbacks=(), **config):
    """Four steps an epoch, in order, so that sample 9 is in step 3."""
    torch.manual_seed(0)
    inputs = torch.randn(16, 1, 8, 8)
    if spoiled is not None:
        inputs[spoiled] = math.nan
    loader = DataLoader(TensorDataset(inputs, torch.arange(16) % labels), batch_size=4)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    config = {"run_dir": "run", "verbose": 0, "checkpoint": {"every": 2}, **config}
    kind(model, optimizer, loader, nn.CrossEntropyLoss(), callbacks=callbacks, config=config).fit()


def verdict(run="run"):
    """Of a copy whose files all have one date, as after a download."""
    shutil.rmtree("copy", ignore_errors=True)
    shutil.copytree(run, "copy")
    for path in Path("copy").rglob("*"):
        os.utime(path, (0, 0))
    return judge(Record(Path("copy")))


def page():
    return Path("run/report.html").read_text()


class Signal:
    def on_step(self, run, row):
        os.kill(os.getpid(), signal.SIGUSR1)


def test_a_failure_then_a_resume_that_finishes():
    with pytest.raises(TrainingFailure) as raised:
        fit(spoiled=9)
    found = verdict()
    assert (found.tone, found.headline, found.failure.step) == ("error", "Training failed at step 3", 3)
    assert found.findings == raised.value.findings
    assert "<h1>Training failed at step 3</h1>" in page()
    assert page().count('<figure class="guilty"') == 1

    fit(resume="run")
    found = verdict()
    assert (found.tone, found.headline, found.failure) == ("good", "Finished at step 4", None)
    assert found.earlier == raised.value.findings
    assert "<h1>Finished at step 4</h1>" in page() and "Past failures" in page()


def test_old_weights_do_not_make_a_run_finished():
    fit(max_steps=2)
    with pytest.raises(TrainingFailure):
        fit(spoiled=9, resume="run", max_steps=8)
    assert verdict().headline == "Training failed at step 3"

    fit(resume="run", max_steps=2)  # the same log, weights and failure as before
    assert verdict().headline == "Finished at step 2"

    with pytest.raises(Interrupted):
        fit(resume="run", epochs=2, callbacks=[Signal()])
    assert verdict().headline == "Interrupted after step 3"


def test_a_run_in_progress_is_unfinished():
    class Look:
        def on_step(self, run, row):
            seen.append(verdict().headline.split()[0])

    seen = []
    fit(max_steps=1)
    fit(resume="run", max_steps=2, callbacks=[Look()])
    assert seen == ["Unfinished"]


def test_a_skipped_step_is_a_warning():
    fit(spoiled=9, on_failure="skip")
    found = verdict()
    assert (found.tone, found.headline, found.failure) == ("warning", "Finished at step 3", None)


def test_a_failed_preflight_stands_until_training_goes_on():
    fit(max_steps=2)
    with pytest.raises(PreflightError):
        fit(DebugTrainer, labels=3, resume="run", max_steps=4, debug=True)
    found = verdict()
    assert (found.headline, found.detail) == (
        "Preflight found 1 error",
        "Training did not go on from step 2.",
    )
    assert "<h1>Preflight found 1 error</h1>" in page()

    fit(resume="run", max_steps=4, debug=False)
    assert (verdict().headline, len(verdict().earlier)) == ("Finished at step 4", 1)


def test_a_stage_that_could_not_run_has_not_passed():
    found = verdict(make_run(stages=[stage("verify_step"), stage("overfit sweep", "inconclusive")]))
    assert found.detail == "No warnings. 1 of 2 preflight stages gave no verdict."


@pytest.mark.parametrize(
    ("steps", "failed_at", "weights", "headline"),
    [
        (0, None, False, "Nothing has run yet"),
        (0, 1, False, "Training failed at step 1"),
        (5, None, False, "Unfinished at step 5"),
        (5, None, True, "Finished at step 5"),
        (5, 3, True, "Finished at step 5"),
        (5, 6, True, "Training failed at step 6"),
    ],
)
def test_without_status_json_the_steps_decide(steps, failed_at, weights, headline):
    findings = [error(failed_at)] if failed_at else []
    run = make_run(rows=falling(steps), findings=findings)
    for finding in findings:
        add_failure(run, finding)
    if weights:
        (run / "model.safetensors").touch()
    assert verdict().headline == headline


def test_a_callbacks_own_error_is_not_taken_for_preflights():
    class Veto:
        def on_step(self, run, row):
            run.report(error(None, "too-hot", "thermometer"))

    with pytest.raises(TrainingFailure):
        fit(callbacks=[Veto()])
    assert verdict().headline == "Training failed at step 1"


def test_a_watched_loop_gets_a_page_too():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, run_dir="run"):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4, 2)).square().mean().backward()
            optimizer.step()
    assert "<h1>Finished at step 3</h1>" in page()
    assert '<section id="history">' in page() and "left out" not in page()
