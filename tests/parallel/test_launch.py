"""The real `accelerate launch`, and what a cluster does to ranks that one machine's CPU would not."""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import RECIPE, assert_identical, findings, linear, lines
from processes import TIMEOUT, on_ranks, start_ranks
from torch import nn
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.data import DataLoader, TensorDataset

from trainkit import SettingsError
from trainkit.failure.skipping import Skipper
from trainkit.parallel import collectives, network
from trainkit.parallel.buffers import SharedBuffers
from trainkit.parallel.ranks import join
from trainkit.storage import shards

pytestmark = pytest.mark.slow

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
CONFIG_FILE = """\
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0
mixed_precision: bf16
debug: true
dynamo_config:
  dynamo_backend: EAGER
  dynamo_use_fullgraph: true
  dynamo_use_dynamic: false
  dynamo_use_regional_compilation: true
"""


def accelerate_launch(options, *program):
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), *program]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def test_a_config_file_takes_effect_on_every_rank():
    Path("launch.yaml").write_text(CONFIG_FILE)
    script = str(Path(__file__).with_name("launched.py"))
    # The script's own arguments are not the launcher's.
    accelerate_launch("--config_file launch.yaml --num_cpu_threads_per_process 2", script, "--gradient_clipping", "1")
    expected = {"dtype": "torch.bfloat16", "block_compiled": True, "all_compiled": False, "shapes_checked": True}
    for rank in range(2):
        assert json.loads(Path(f"rank-{rank}.json").read_text()) == expected | {"threads": "2"}
    assert (len(lines("run", "metrics.jsonl")), findings("run")) == (2, [])


def test_options_that_accelerate_drops_are_named():
    options = "--cpu --num_processes 2 --gradient_accumulation_steps 4 --gradient-clipping=0.5 --mixed_precision bf16"
    output = accelerate_launch(options, "-m", "trainkit.run", RECIPE, "run_dir=run", "max_steps=2", "clip_norm=0.5")
    assert [found["help"][:18] for found in findings("run")] == ["Set accumulate=4 i", "Launch with --mult"]
    assert output.count("launcher-option-ignored") == 2
    assert {"precision: bf16", "device: cpu", "accumulate: 1"} < set(Path("run/config.yaml").read_text().splitlines())


def join_as_under_mpirun():
    rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["LOCAL_RANK"]
    os.environ.update(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_SIZE=size)
    return join("cpu").gather(int(rank))


def test_ranks_meet_under_the_variables_of_mpirun():
    processes = start_ranks(2, join_as_under_mpirun, env={"ACCELERATE_USE_CPU": "True"})
    assert [process.wait().result for process in processes] == [[0, 1]] * 2


def ask_for_devices():
    _setup_privateuseone_for_python_backend("plugin")  # one device, with no kernels
    for device, phrase in {"plugin:1": "only plugin:0", "plugin:0": "several ranks on one", "plugin": "gloo"}.items():
        with pytest.raises(SettingsError, match=phrase):
            linear(config={"device": device})
    return join().device


def test_every_rank_refuses_a_device_that_they_cannot_use():
    assert on_ranks(2, ask_for_devices) == [torch.device("cpu")] * 2


PATIENCE = 1.5  # seconds, of the gradients' group


def slowly(function, when=lambda *_: True):
    """The first time on the first rank, it takes longer than the others would wait in a device collective."""
    pending = [dist.get_rank() == 0]

    def slow(*arguments, **keywords):
        if pending[0] and when(*arguments):
            pending[0] = False
            time.sleep(1.25 * PATIENCE)
        return function(*arguments, **keywords)

    return slow


class Communicates:
    def __init__(self):
        self.on_step = slowly(lambda run, metrics: None, lambda run, _: run.step == 2)
        self.on_epoch_end = slowly(lambda run: None)

    def on_validation(self, run, metrics):
        dist.all_reduce(torch.ones(1))

    def on_end(self, run):
        dist.all_reduce(torch.ones(1))


def train_with_a_slow_first_rank():
    join()
    for name in ("tensors-0", "best", "ema", "model"):
        shards.save = slowly(shards.save, lambda _, path, *__, name=name: path.name.lstrip(".").startswith(name))
    Skipper.report = slowly(Skipper.report)
    x, y = torch.randn(24, 4), torch.arange(24) % 3
    loss = slowly(nn.CrossEntropyLoss(), lambda *_: not torch.is_grad_enabled())
    val_loader = DataLoader(TensorDataset(x.clone(), y), 4)
    x[16] = torch.nan  # in the first rank's third batch
    config = {"run_dir": "run", "epochs": 2, "checkpoint.every": 1, "on_failure": "skip", "ema": 0.9}
    trainer = linear(
        x,
        y,
        model=nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
        loss_fn=loss,
        val_loader=val_loader,
        callbacks=[Communicates()],
        config=config | {"best.metric": "val/loss"},
    )
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=PATIENCE))
    trainer.fit()
    dist.all_reduce(torch.ones(1))
    return trainer.model.state_dict()


def test_one_ranks_long_work_does_not_trip_the_gradients_time_out():
    assert_identical(*on_ranks(2, train_with_a_slow_first_rank))
    assert len(lines("run", "metrics.jsonl")) == 4


def share_odd_buffers():
    ranks, model, sent = join(), nn.Module(), []
    grid = torch.arange(12.0).view(3, 4) + ranks.rank
    buffers = {"transposed": grid.clone().T, "sliced": grid.double()[:, ::2], "short": grid.short().T, "mask": grid > 5}
    for name, buffer in (buffers | {"conjugate": (grid * 1j).conj(), "sparse": grid.to_sparse()}).items():
        model.register_buffer(name, buffer)
    shared = SharedBuffers(model, ranks)
    shared.compare()
    with collectives.listening(lambda collective: sent.extend(collective.sent)):
        shared.broadcast()
    of_nccl = (torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
    assert sent and all(not tensor.is_sparse and tensor.is_contiguous() and tensor.dtype in of_nccl for tensor in sent)
    return {name: buffer.tolist() for name, buffer in model.named_buffers() if not buffer.is_sparse}


def test_buffers_travel_in_a_form_that_nccl_takes():
    first, second = on_ranks(2, share_odd_buffers)
    assert first == second and first["transposed"][1] == [1, 5, 9]


def test_the_side_group_takes_the_interface_with_the_route_unless_nccl_was_given_others():
    for names in ("", "lo", f"={LOOPBACK}", "ib,lo", "^docker,veth", "^=l"):
        assert network.interface_towards("127.0.0.1", names) == LOOPBACK
    for names in ("=l", "no-such-interface"):
        assert network.interface_towards("127.0.0.1", names) is None
    assert network.interface_towards("127.0.0.1", "^lo") in {None, *psutil.net_if_addrs()} - {LOOPBACK}


def interface_of_the_side_group():
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
    if dist.get_rank() == 1:  # as if it were on another node
        network._remote_address = lambda host: host
    with network.reachable_interface(timedelta(seconds=TIMEOUT)):
        chosen = os.environ["GLOO_SOCKET_IFNAME"]
    return chosen, "GLOO_SOCKET_IFNAME" in os.environ, join().gather(0)


def test_the_last_rank_looks_up_the_first_nodes_address_for_all():
    assert on_ranks(2, interface_of_the_side_group) == [(LOOPBACK, False, [0, 0])] * 2


def test_use_fsdp_shards_an_unchanged_recipe():
    options = (
        "--use_fsdp --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port 0 --fsdp_forward_prefetch true"
    )
    blocks = "--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --fsdp_transformer_layer_cls_to_wrap Sequential"
    output = accelerate_launch(
        f"{options} {blocks} -m", "trainkit.run", RECIPE, "run_dir=run", "max_steps=2", "verbose=2"
    )
    assert "in 2 shards, and has 1 block" in output and "--fsdp_forward_prefetch has no effect" in output
    assert len(list(Path("run/checkpoints/step-00000002").glob("shard-*"))) == 2
