import json
import os
import random
import resource
import signal
import time
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RECIPE, assert_identical, assert_same_run, findings, linear, steps_saved, toy
from hypothesis import given, strategies as st
from processes import Process, command_line, launch, run, start_ranks

from trainkit import TrainingFailure
from trainkit.run import main
from trainkit.storage import codec, store

pytestmark = pytest.mark.slow

LONG = [RECIPE, "run_dir=run", "resume=auto", "max_steps=1e6", "checkpoint.every=10"]


def test_resume_is_exact_after_kills_inside_and_outside_saves():
    program = [RECIPE, "max_steps=150", "checkpoint.every=1", "checkpoint.keep=1", "model.width=128"]
    chance, inside_a_save = random.Random(0), 0
    for kill in range(6):
        reached = max(steps_saved("run"), default=0)
        process = Process(command_line, *program, "run_dir=run", "resume=auto")
        process.wait_for(lambda reached=reached: max(steps_saved("run"), default=0) > reached)
        if kill % 2:
            process.wait_for(lambda: any(Path("run/checkpoints").glob(".*partial")))
        else:
            time.sleep(chance.uniform(0, 0.03))
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait().code == -signal.SIGKILL
        inside_a_save += any(Path("run/checkpoints").glob(".*partial"))

    assert run("resume=run", "checkpoint.every=100").code == 0
    assert run(*program, "run_dir=straight", "checkpoint.every=100").code == 0
    assert_same_run("run", "straight")
    assert findings("run", "warning") == []
    assert inside_a_save


@pytest.mark.parametrize("killed", [0, 2])
def test_resume_is_exact_after_one_of_three_ranks_is_killed(killed):
    processes = start_ranks(3, command_line, *LONG)
    processes[0].wait_for(lambda: steps_saved("run"))
    os.kill(processes[killed].pid, signal.SIGKILL)
    assert all(process.wait().code != 0 for process in processes)

    end = f"max_steps={steps_saved('run')[-1] + 12}"
    resumed, straight = launch(3, *LONG, end), launch(3, RECIPE, "run_dir=straight", end)
    assert [process.code for process in resumed + straight] == [0] * 6
    assert_same_run("run", "straight")


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 1), (signal.SIGINT, 1), (signal.SIGUSR1, 2)]
)
def test_a_signal_finishes_the_step_and_saves(number, ranks):
    program = [*LONG, "data.workers=1"]
    processes = start_ranks(ranks, command_line, *program) if ranks > 1 else [Process(command_line, *program)]
    processes[0].wait_for(lambda: steps_saved("run"))
    os.kill(processes[-1].pid, number)

    assert [process.wait().code for process in processes] == [128 + number] * ranks
    stopped = steps_saved("run")[-1]
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == stopped
    launch(ranks, *LONG, f"max_steps={stopped + 3}")
    launch(ranks, RECIPE, "run_dir=straight", f"max_steps={stopped + 3}")
    assert_same_run("run", "straight")


def test_a_live_run_is_not_entered_twice():
    process = Process(command_line, *LONG)
    process.wait_for(lambda: steps_saved("run"))
    second = run(*LONG)
    os.kill(process.pid, signal.SIGKILL)
    assert (second.code, "in use" in second.output) == (2, True)


@pytest.mark.parametrize("name", ["tensors-0.safetensors", "state.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(name, damage):
    toy("run_dir=run", "max_steps=6", "checkpoint.every=3")
    path = Path("run/checkpoints/step-00000006", name)
    content = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:-9] + (bytes([content[-9] ^ 1]) + content[-8:] if damage == "flip" else b""))

    assert main(["resume=run", "max_steps=9"]) == 0

    assert [(found["code"], found["step"]) for found in findings("run")] == [("damaged-checkpoint", 3)]
    toy("run_dir=straight", "max_steps=9")
    assert_same_run("run", "straight")


def test_it_never_starts_afresh_over_damaged_checkpoints(capsys):
    toy("run_dir=run", "max_steps=3")
    Path("run/checkpoints/step-00000003/state.json").write_text("{}")
    assert toy("run_dir=run", "resume=auto") == 2
    assert "no whole checkpoint" in capsys.readouterr().err


def with_little_room(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    command_line(*arguments)


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole():
    toy("run_dir=run", "max_steps=3", "model.width=256", "checkpoint.keep=1")
    process = Process(with_little_room, "resume=run", "max_steps=6").wait()

    assert (process.code, "Traceback" in process.output) == (1, False)
    assert "error[cannot-save] step 6: The disk is full" in process.output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000003"]
    assert main(["resume=run"]) == 0


def test_non_finite_weights_never_reach_a_checkpoint():
    class Poison:
        def on_step(self, run, metrics):
            if run.step == 4:
                run.model.bias.data[0] = torch.nan

    config = {"run_dir": "run", "checkpoint": {"every": 2, "keep": 1}}
    with pytest.raises(TrainingFailure, match="bias turned non-finite"):
        linear(callbacks=[Poison()], config=config).fit()
    assert steps_saved("run") == [2]


Point = namedtuple("Point", "x y")
_atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
_trees = st.recursive(
    _atoms,
    lambda parts: st.lists(parts) | st.tuples(parts, parts) | st.dictionaries(st.text() | st.integers(), parts),
    max_leaves=8,
)


@given(_trees)
def test_plain_values_survive_the_format(tree):
    assert codec.decode(json.loads(json.dumps(codec.Encoder()(tree))), None) == tree


def test_tensors_survive_the_format_and_code_does_not(tmp_path):
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    tensors = OrderedDict(
        view=grid[0, 1], last=grid.to(memory_format=torch.channels_last), half=grid.bfloat16(), flag=grid > 3
    ) | {"complex": grid * 1j, "sparse": grid.to_sparse(), "empty": grid[:0], "numpy": np.float32(0.1)}
    store.write(tmp_path / "saved", {"tensors": tensors, "function": os.system}, {})
    loaded = store.read(tmp_path / "saved")
    assert_identical(loaded["tensors"], dict(tensors))
    assert loaded["tensors"]["last"].stride() == tensors["last"].stride()
    assert isinstance(loaded["function"], codec.Unsaved)
