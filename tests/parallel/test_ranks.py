"""Real ranks on the CPU, which meet on 127.0.0.1."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import RECIPE, assert_identical, assert_same_run, findings, linear, lines, toy, weights
from processes import TIMEOUT, launch, on_ranks, run
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import trainkit
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow

LAUNCH_FILES = Path(trainkit.__file__).parents[1] / "configs" / "launch"


def succeed(ranks, *arguments):
    processes = launch(ranks, *arguments)
    assert [process.code for process in processes] == [0] * ranks, [process.output for process in processes]
    return processes


@pytest.mark.parametrize("program", ["data.workers=1", "accumulate=2 precision=fp16", "data.order=stream"])
def test_resume_on_three_ranks_is_exact(program):
    succeed(3, RECIPE, "run_dir=straight", "max_steps=12", *program.split())
    succeed(3, RECIPE, "run_dir=resumed", "max_steps=4", *program.split())
    succeed(3, "resume=resumed", "max_steps=12")
    assert_same_run("straight", "resumed")


def test_debug_changes_nothing_on_three_ranks_and_speaks_once():
    succeed(3, RECIPE, "run_dir=plain")
    first, *others = succeed(3, RECIPE, "run_dir=debug", "debug=true")
    assert_same_run("plain", "debug")
    assert (first.output.count("overfit sweep"), [process.output for process in others]) == (1, ["", ""])
    assert "arning" not in first.output


def test_all_ranks_get_preflights_verdict():
    assert [process.code for process in launch(2, RECIPE, "debug=true", "data.fault=label")] == [3, 3]


@pytest.mark.parametrize(("ranks", "order"), [(2, "distributed"), (3, "shuffle"), (3, "buckets"), (2, "stream")])
def test_ranks_match_one_process_that_accumulates(ranks, order):
    program = [RECIPE, "model.norm=false", "optim.kind=sgd", "optim.lr=0.1", f"data.order={order}"]
    succeed(ranks, *program, "run_dir=ranks")
    succeed(ranks, *program, "run_dir=moved", "max_steps=3")
    if order == "distributed":  # which needs a process group
        succeed(ranks, "resume=moved", "epochs=2")
    else:
        assert toy("resume=moved", "epochs=2", f"accumulate={ranks}") == 0
        assert "rank count changed" in findings("moved")[0]["message"]
        assert toy(*program, "run_dir=alone", f"accumulate={ranks}") == 0
        torch.testing.assert_close(weights("alone"), weights("ranks"))
        assert lines("alone", "metrics.jsonl")[-1] == pytest.approx(lines("ranks", "metrics.jsonl")[-1], rel=1e-4)
    torch.testing.assert_close(weights("moved"), weights("ranks"))


class OwnShard(IterableDataset):
    def __iter__(self):
        rank = torch.distributed.get_rank()
        return ((torch.full((4,), float(index)), 0) for index in (range(19), range(19, 21), range(21, 23))[rank])


def samples_seen(kind):
    seen = {True: [], False: []}

    def step_fn(model, batch):
        seen[model.training] += batch[0][:, 0].long().tolist()
        return {"loss": model(batch[0]).mean() * 1e-3, "index": batch[0][:, 0].mean()}

    def loader(size):
        rows = TensorDataset(torch.arange(float(size))[:, None].repeat(1, 4), torch.zeros(size))
        if kind == "sharded stream":
            return DataLoader(OwnShard(), 2)
        return DataLoader(rows, 2, sampler=DistributedSampler(rows) if kind == "distributed" else None)

    join()
    trainer = linear(train_loader=loader(23), val_loader=loader(23), step_fn=step_fn)
    trainer.fit()
    return seen[True], seen[False], trainer.history[-1]["val/index"]


@pytest.mark.parametrize("kind", ["plain", "distributed", "sharded stream"])
def test_each_sample_counts_once_when_sizes_do_not_divide(kind):
    training, validation, means = zip(*on_ranks(3, samples_seen, kind), strict=True)
    for shares in (training, validation):
        assert sorted(index for share in shares for index in share) == list(range(23))
    assert means == pytest.approx([11] * 3)


def train_through_inner_layers():
    torch.manual_seed(int(os.environ["RANK"]))
    model = nn.ModuleDict({"words": nn.Embedding(3, 4, sparse=True), "head": nn.LazyLinear(3)})

    def step_fn(model, batch):
        return F.cross_entropy(model.head(batch[0] + model.words(batch[1])), batch[1])

    linear(torch.ones(20, 4), model=model, step_fn=step_fn).fit()
    return model.state_dict()


def test_ranks_stay_identical_with_sparse_lazy_and_differently_seeded_layers():
    assert_identical(*on_ranks(2, train_through_inner_layers))


@pytest.mark.parametrize(
    ("env", "phrase"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed is not supported"),
        ({"SLURM_STEP_NUM_TASKS": 2}, "know nothing of each other"),
    ],
)
def test_a_launch_that_would_train_wrongly_is_refused(env, phrase):
    process = run(RECIPE, env=env)
    assert (process.code, phrase in process.output) == (2, True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(launcher, *arguments):
    command = [sys.executable, "-m", *launcher.split(), "-m", "trainkit.run", RECIPE, *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return "".join(outputs)


def test_accelerate_and_two_torchrun_nodes_give_the_same_run():
    accelerate = f"accelerate.commands.launch --config_file {LAUNCH_FILES / 'cpu.yaml'}"
    output = finish(start(f"{accelerate} --main_process_port {free_port()}", "run_dir=accelerate"))
    assert output.count("Finished") == 1

    nodes = f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    finish(*(start(f"{nodes} --node-rank {node}", "run_dir=nodes") for node in range(2)))

    assert len(lines("nodes", "metrics.jsonl")) == 14
    assert_same_run("accelerate", "nodes")
