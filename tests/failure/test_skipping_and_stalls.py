import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import RECIPE, assert_same_run, findings, linear, lines, toy, weights
from processes import launch, start_ranks
from torch.utils.data import DataLoader, TensorDataset

from trainkit import TrainingFailure

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("fault", ["data.fault=nan", "data.fault=unreadable", "data.fault=zero model.bug=sqrt"])
def test_a_skipped_step_is_recorded_and_resume_stays_exact(fault, ranks):
    skipping = [RECIPE, "on_failure=skip", "checkpoint.every=1", "checkpoint.keep=null", *fault.split()]
    assert [process.code for process in launch(ranks, *skipping, "run_dir=straight")] == [0] * ranks

    skips = findings("straight")
    assert [(found["code"], found["samples"]) for found in skips] == [("skipped-step", [37])] * 2
    assert len(lines("straight", "metrics.jsonl")) == 2 * -(-13 // ranks) - 2
    assert all(tensor.isfinite().all() for tensor in weights("straight").values())

    launch(ranks, "resume=straight", f"resume_step={skips[0]['step']}", "run_dir=resumed")
    assert_same_run("straight", "resumed")


def test_skipping_stops_after_too_many():
    x = torch.randn(80, 4)
    x[8:] = torch.nan
    trainer = linear(x, config={"on_failure": "skip", "max_skips": 5, "run_dir": "run"})

    with pytest.raises(TrainingFailure) as raised:
        trainer.fit()

    assert raised.value.findings[0].evidence["stopped"].startswith("too many skips")
    skipped = [finding.samples for finding in trainer.findings if finding.code == "skipped-step"]
    assert skipped == [list(range(start, start + 4)) for start in range(8, 28, 4)]
    assert len(list(Path("run/failures").iterdir())) == 4


def test_a_bug_is_not_skipped():
    assert toy("run_dir=run", "on_failure=skip", "data.fault=label") == 1


def test_a_bad_validation_batch_is_left_out_of_the_mean():
    x = torch.ones(8, 4)
    x[1] = torch.nan
    val = DataLoader(TensorDataset(x, torch.zeros(8, dtype=torch.long)), 4)
    trainer = linear(val_loader=val, config={"on_failure": "skip"})
    trainer.fit()
    expected = torch.nn.functional.cross_entropy(trainer.model(x[4:]), torch.zeros(4, dtype=torch.long))
    assert trainer.history[-1]["val/loss"] == pytest.approx(expected.item())


def test_skipped_samples_are_never_fetched_and_resume_stays_exact():
    assert toy("run_dir=straight", "data.fault=unreadable", "skip_samples=[37,3]") == 0
    assert toy("run_dir=resumed", "data.fault=unreadable", "skip_samples=37,3", "max_steps=7") == 0
    assert toy("resume=resumed", "epochs=2") == 0
    assert_same_run("straight", "resumed")


def test_a_stalled_worker_gets_its_stack_written():
    [process] = launch(1, RECIPE, "run_dir=run", "epochs=1", "data.fault=stall", "data.workers=1", "stall_after=1")
    assert process.code == 0
    assert "loading a batch" in findings("run", "warning")[-1]["message"]
    assert "in spoil" in Path("run/stalls/rank-0.txt").read_text().partition("Loader worker")[2]


def test_the_lagging_rank_is_named():
    launch(2, RECIPE, "run_dir=reference", "data.fault=nan")
    [guilty] = findings("reference", "error")

    launch(2, RECIPE, "run_dir=run", "epochs=1", "data.fault=marked", "model.bug=stall", "stall_after=1.5")

    [stall] = [found for found in findings("run") if found["step"] == guilty["step"]]
    assert stall["evidence"]["lagging ranks"] == [guilty["rank"]]
    assert "toy.py:" in stall["where"][-1]
    assert "waiting" in Path(f"run/stalls/rank-{1 - guilty['rank']}.txt").read_text()


def fail_on_rank_one_and_linger():
    def step_fn(model, batch):
        return model(batch[0]).sum() * (1 / (dist.get_rank() - 1))

    try:
        linear(step_fn=step_fn, config={"run_dir": "run"}).fit()
    except TrainingFailure:
        while len(findings("run")) < 2:
            time.sleep(0.05)


def test_a_rank_ends_although_the_failed_one_lives_on():
    first, second = (process.wait() for process in start_ranks(2, fail_on_rank_one_and_linger))
    assert (first.code, second.code) == (1, 0)
    assert [(found["code"], found["rank"]) for found in findings("run")] == [
        ("exception", 1),
        ("secondary-failure", 0),
    ]


def test_a_batch_that_skip_samples_shortened_is_not_called_the_last():
    def step_fn(model, batch):
        return model(batch[0]).view(4, 3).square().mean()

    with pytest.raises(TrainingFailure) as raised:
        linear(step_fn=step_fn, config={"skip_samples": [5]}).fit()

    (finding,) = raised.value.findings
    assert "less skip_samples, has 3 of 4" in finding.message and "drop_last" not in finding.help


def skip_every_step():
    with pytest.raises(TrainingFailure) as raised:
        linear(torch.full((24, 4), torch.nan), config={"on_failure": "skip", "run_dir": "run"}).fit()
    return raised.value.findings[0].message


def test_all_ranks_fail_when_every_step_is_skipped_and_one_says_so():
    ranks = [process.wait() for process in start_ranks(2, skip_every_step)]
    assert [rank.result for rank in ranks] == ["Every step was skipped, so the model has not been trained."] * 2
    assert [rank.output.count("Every step was skipped") for rank in ranks] == [1, 0]
    assert len(findings("run", "error")) == 1
