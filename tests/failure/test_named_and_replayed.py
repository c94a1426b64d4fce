"""Each kind of failure, from the command line: named, saved, replayed from a copy, and continued."""

import multiprocessing
import shlex
import shutil
import time
from pathlib import Path

import pytest
import torch
from helpers import RECIPE, TOY, assert_same_run, findings, linear, lines, weights
from processes import Process, launch, run
from torch.utils.data import DataLoader

from trainkit import TrainingFailure

pytestmark = pytest.mark.slow

# arguments, code, samples, what the finding says, the arguments that mend it
FAILURES = {
    "nan": ("data.fault=nan", "non-finite-sample", [37], ["batch[0]", "body.0", "points/37.csv"], None),
    "misshapen": (
        "data.fault=misshapen data.workers=2",
        "misshapen-sample",
        [37],
        ["batch[0]", "[5]", "[6]", "points/37.csv"],
        None,
    ),
    "unreadable": (
        "data.fault=unreadable data.workers=2",
        "unreadable-sample",
        [37],
        ["truncated file", "toy.py:", "points/37.csv"],
        None,
    ),
    "label": ("data.fault=label", "label-out-of-range", [37], ["batch[1]", "label 7", "0 to 2"], None),
    "last_batch": (
        "model.bug=last_batch",
        "short-last-batch",
        [],
        ["4 of 8", "torch.zeros("],
        "model.bug=null",
    ),
    "backward": (
        "model.bug=sqrt data.fault=zero",
        "non-finite-gradient",
        [37],
        ["gradient of sqrt", "torch.sqrt(", "float32[8, 1] from 0 to"],
        "model.bug=null",
    ),
    "accumulated": ("data.fault=nan accumulate=3", "non-finite-sample", [37], ["batch[0]"], None),
    "dtype": ("data.fault=double", "exception", [37], ["float64 instead of float32"], None),
    "divergence": (
        "model.bug=diverge model.norm=false epochs=50 validate_every=999",
        "divergence",
        [],
        ["gradient norm had been climbing since step", "no sample is to blame"],
        "",
    ),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", FAILURES)
def test_failure(name, ranks):
    arguments, code, samples, phrases, mend = FAILURES[name]
    processes = launch(ranks, RECIPE, "run_dir=run", *arguments.split())

    assert [process.code for process in processes] == [1] * ranks
    [cause] = findings("run", "error")
    assert (cause["code"], cause["samples"]) == (code, samples)
    shown = processes[cause["rank"]].output
    assert [phrase for phrase in phrases if phrase not in shown] == []
    assert len(shown[shown.index("error[") :].splitlines()) <= 16
    others = [found for found in findings("run") if found != cause]
    assert [found["code"] for found in others] == ["secondary-failure"] * (ranks - 1)
    assert cause["step"] == len(lines("run", "metrics.jsonl")) + 1
    assert [path.name for path in Path("run/failures").iterdir()] == [f"step-{cause['step']}"]

    shutil.copytree(f"run/failures/step-{cause['step']}", "copy")
    shutil.rmtree("run")
    replayed = run("replay=copy")
    assert replayed.code == 1, replayed.output
    assert f"error[{code}]" in replayed.output
    assert cause["message"] in replayed.output
    if mend != "":
        mended = run("replay=copy", *([mend] if mend else ["data.fault=null", "refetch=true"]))
        assert (mended.code, "passes" in mended.output) == (0, True), mended.output
    assert not Path("runs").exists()


def test_replay_uses_the_saved_batch_unless_asked():
    run(RECIPE, "run_dir=run", "data.fault=nan")
    assert run("replay=run", "data.fault=null").code == 1
    assert run("replay=run", "skip_samples=[37]").code == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_continue_command_loses_no_step(ranks):
    launch(ranks, RECIPE, "run_dir=my run", "data.fault=nan")
    command = shlex.split(findings("my run", "error")[0]["evidence"]["continue"])
    assert command[0] == ("python" if ranks == 1 else "torchrun")

    assert [p.code for p in launch(ranks, *command[command.index("trainkit.run") + 1 :])] == [0] * ranks
    launch(ranks, RECIPE, "run_dir=straight", "skip_samples=[37]")
    assert_same_run("my run", "straight")


def test_a_divergence_is_continued_from_before_its_climb():
    diverging = (
        "model.bug=diverge model.norm=false epochs=50 validate_every=999 checkpoint.every=5 checkpoint.keep=null"
    )
    run(RECIPE, "run_dir=run", *diverging.split())
    [cause] = findings("run", "error")
    command = shlex.split(cause["evidence"]["continue"])[3:]
    assert command[-1] == "optim.lr=0.001"

    assert run(*command, f"max_steps={cause['step'] + 5}").code == 0
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


@pytest.mark.parametrize(
    ("arguments", "signal", "phrase"),
    [
        ("data.fault=kill", 9, "while loading a batch"),
        ("data.fault=marked model.bug=segfault", 11, f"Segmentation fault.\n  where      {TOY}:"),
    ],
)
def test_a_kill_leaves_the_step_in_flight_and_replays_from_a_checkpoint(arguments, signal, phrase):
    run(RECIPE, "run_dir=reference", "data.fault=nan")
    step = findings("reference")[0]["step"]
    assert step > 2

    assert run(RECIPE, "run_dir=run", "checkpoint.every=2", *arguments.split()).code == -signal
    assert not Path("run/failures").exists()

    supervised = {"env": {"TRAINKIT_SUPERVISED": "1"}} if signal == 9 else {}
    replayed = run("replay=run", **supervised)
    assert replayed.code == (-9 if supervised else 1), replayed.output
    assert f"killed at step {step}" in replayed.output
    assert phrase in replayed.output
    assert f"Going forward from step {(step - 1) // 2 * 2} to step {step}" in replayed.output
    assert run("replay=run", "data.fault=null", env={"TRAINKIT_SUPERVISED": "1"}).code == 0


def test_a_dead_worker_is_a_failure_that_replays():
    assert run(RECIPE, "run_dir=run", "data.fault=kill", "data.workers=1").code == 1
    assert findings("run", "error")[0]["code"] == "worker-died"
    assert run("replay=run", env={"TRAINKIT_SUPERVISED": "1"}).code == 1
    assert run("replay=run", "data.workers=0", env={"TRAINKIT_SUPERVISED": "1"}).code == -9


def test_out_of_memory_comes_with_a_memory_report():
    assert run(RECIPE, "run_dir=run", "data.fault=marked", "model.bug=memory").code == 1
    [cause] = findings("run", "error")
    assert cause["code"] == "out-of-memory"
    assert "peak" in cause["evidence"]["memory"]


@pytest.mark.parametrize("replaying", [False, True])
@pytest.mark.parametrize(
    ("arguments", "line"),
    [("model.bug=last_batch", "torch.zeros("), ("model.bug=sqrt data.fault=zero", "torch.sqrt(")],
)
def test_pdb_opens_in_the_failing_frame(arguments, line, replaying):
    training = [RECIPE, "run_dir=run", *arguments.split()]
    if replaying:
        run(*training)
    debugged = run(*(["replay=run"] if replaying else training), "on_failure=pdb", stdin="p x.shape[1] * 111\nq\n")
    session = debugged.output[debugged.output.index(f"> {TOY}") :]
    assert (debugged.code, line in session, "666" in session) == (1, True, True)


def lose_a_worker_inside_an_update():
    trainer = linear(train_loader=DataLoader([(torch.ones(4), 0)] * 400, 4, num_workers=1), config={"run_dir": "run"})

    def kill(*_):
        [worker] = multiprocessing.active_children()
        worker.kill()
        time.sleep(0.5)

    trainer.optimizer.register_step_pre_hook(kill)
    with pytest.raises(TrainingFailure) as raised:
        trainer.fit()
    return raised.value.findings[0].code, raised.value.findings[0].step, len(trainer.history)


def test_a_workers_death_does_not_cut_an_update_short():
    assert Process(lose_a_worker_inside_an_update).wait().result == ("worker-died", 2, 1)
