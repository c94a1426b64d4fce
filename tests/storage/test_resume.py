import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical, assert_same_run, findings, linear, lines, steps_saved, toy, weights
from hypothesis import example, given, settings, strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, Dataset

from trainkit.run import main

_names = itertools.count()


@settings(max_examples=25)
@given(
    order=st.sampled_from(["shuffle", "weighted", "buckets", "stream", "stateful"]),
    size=st.sampled_from([24, 30, 45]),
    accumulate=st.integers(1, 3),
    precision=st.sampled_from(["no", "bf16", "fp16"]),
    stop=st.integers(1, 11),
    workers=st.sampled_from([(0, 0), (0, 0), (0, 2), (1, 0), (2, 1)]),
    seed=st.integers(0, 2**63),
)
@example(order="shuffle", size=24, accumulate=1, precision="no", stop=3, workers=(0, 2), seed=0)
@example(order="stateful", size=24, accumulate=1, precision="no", stop=3, workers=(0, 0), seed=0)
@example(order="stream", size=45, accumulate=2, precision="fp16", stop=4, workers=(2, 2), seed=0)
def test_resume_is_exact(order, size, accumulate, precision, stop, workers, seed):
    before, after = {"stream": workers[:1] * 2, "stateful": (0, 0)}.get(order, workers)
    straight, resumed = f"straight{next(_names)}", f"resumed{next(_names)}"
    program = f"data.order={order} data.size={size} accumulate={accumulate} precision={precision} seed={seed}"
    program = [
        *program.split(),
        "model.norm=false" if order == "stream" and before > 1 else "model.norm=true",
    ]

    assert toy(*program, f"run_dir={straight}", f"data.workers={before}", "max_steps=12") == 0
    assert toy(*program, f"run_dir={resumed}", f"data.workers={before}", f"max_steps={stop}") == 0
    assert main([f"resume={resumed}", f"data.workers={after}", "max_steps=12"]) == 0

    assert_same_run(straight, resumed)
    assert "inexact-resume" not in [found["code"] for found in findings(resumed)]


class Noted(Dataset):
    def __init__(self):
        self.fetched = []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.fetched.append(index)
        return torch.randn(4), index % 3


def test_resume_fetches_no_skipped_sample():
    first, second = Noted(), Noted()
    linear(train_loader=DataLoader(first, 4, shuffle=True), config={"max_steps": 4, "run_dir": "run"}).fit()
    linear(train_loader=DataLoader(second, 4, shuffle=True), config={"resume": "run", "epochs": 1}).fit()
    assert sorted(first.fetched + second.fetched) == list(range(24))


def test_a_second_fit_goes_on_from_the_first():
    twice, once = linear(config={"max_steps": 4}), linear(config={"max_steps": 9})
    twice.fit()
    twice.config.max_steps = 9
    twice.fit()
    once.fit()
    assert_same_run(twice.run_dir, once.run_dir)


def test_a_dataset_with_its_own_generator_is_named():
    def trainer(**config):
        dataset = Noted()
        dataset.noise = np.random.default_rng(0)
        return linear(train_loader=DataLoader(dataset, 4), config=config)

    trainer(max_steps=2, run_dir="run").fit()
    trainer(max_steps=4, resume="run").fit()
    [found] = findings("run")
    assert (found["code"], "dataset.noise" in found["message"]) == ("inexact-resume", True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("data.size=90", "dataset length changed from 100 to 90"),
        ("data.batch_size=4", "batch size changed from 8"),
    ],
)
def test_an_inexact_resume_says_why(change, reason):
    toy("run_dir=run", "max_steps=5")
    assert main(["resume=run", "max_steps=7", change]) == 0
    assert reason in findings("run", "warning")[0]["message"]


def test_going_back_keeps_later_checkpoints_and_shows_each_step_once():
    toy("run_dir=run", "max_steps=20", "checkpoint.every=4", "checkpoint.keep=5", "log_every=1")
    later = {path: path.read_bytes() for path in Path("run/checkpoints").glob("*/*")}
    first_weights = weights("run")

    assert main(["resume=run", "resume_step=10", "max_steps=18", "optim.lr=0.5", "checkpoint.keep=1"]) == 0

    assert {path: path.read_bytes() for path in later} == later
    assert_identical(weights("run/earlier/branch-0"), first_weights)
    rows = lines("run", "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 19))
    assert [round(row["lr"], 2) for row in rows[7:9]] == [0.01, 0.5]
    board = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(e.step, e.value) for e in board] == [(row["step"], pytest.approx(row["loss"])) for row in rows]

    assert main(["resume=run", "max_steps=19"]) == 0
    assert round(lines("run", "metrics.jsonl")[-1]["lr"], 2) == 0.5


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("model.width=5", "model.width"),
        ("optim.kind=sgd", "optim.kind"),
        ("max_steps=2", "max_steps=2"),
        ("resume_step=1", "resume_step=1"),
    ],
)
def test_an_override_that_cannot_hold_is_refused_by_name(override, phrase, capsys):
    toy("run_dir=run", "max_steps=5")
    before = Path("run/config.yaml").read_text()
    assert main(["resume=run", override]) == 2
    assert phrase in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == before


def test_preflight_is_repeated_only_when_asked():
    def preflights(*arguments):
        Path("run/preflight.json").unlink(missing_ok=True)
        assert toy(*arguments) == 0
        return Path("run/preflight.json").exists()

    assert preflights("run_dir=run", "resume=auto", "max_steps=2", "debug=true")
    assert not preflights("resume=run", "max_steps=3")
    assert not preflights("run_dir=run", "resume=auto", "max_steps=4", "debug=true")
    assert preflights("resume=run", "max_steps=5", "debug=true")
    toy("run_dir=straight", "max_steps=5")
    assert_same_run("run", "straight")


def test_old_checkpoints_are_pruned():
    toy("run_dir=run", "max_steps=11", "checkpoint.every=2", "checkpoint.keep=2")
    assert steps_saved("run") == [10, 11]


def test_a_resume_with_other_kernels_says_so():
    toy("run_dir=run", "max_steps=5")
    assert main(["resume=run", "max_steps=7", "deterministic=true"]) == 0
    assert "deterministic setting changed" in findings("run", "info")[0]["message"]
