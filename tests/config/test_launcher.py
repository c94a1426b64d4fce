"""The options of `accelerate launch`, in the environment that Accelerate itself makes of them."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from accelerate.commands import launch as command
from accelerate.utils import launch as environments
from helpers import RECIPE, assert_same_run, findings, linear, toy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Config, SettingsError, Trainer
from trainkit.config import FsdpConfig, launcher, launcher_fsdp, settings
from trainkit.run import main

# What becomes of each variable, beside those in `launcher.OPTIONS`.
READ = ("ACCELERATE_USE_CPU", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_PARALLELISM_CONFIG")
FOR_FSDP = re.findall(r"[A-Z_]{8,}", Path(launcher_fsdp.__file__).read_text())
ALWAYS_SO = ("VERSION", "STATE_DICT_TYPE", "SYNC_MODULE_STATES", "CPU_RAM_EFFICIENT_LOADING")  # see docs/sharding.md
FOR_FSDP = (*FOR_FSDP, *(f"FSDP_{name}" for name in (*FOR_FSDP, *ALWAYS_SO)), "PARALLELISM_CONFIG_DP_*_SIZE")
ACCELERATES_OWN = ("ACCELERATE_DEBUG_MODE", "ACCELERATE_CPU_AFFINITY")
TORCHS_OWN = ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "KMP_AFFINITY", "KMP_BLOCKTIME", "*_VISIBLE_DEVICES")
REFUSED = ("ACCELERATE_USE_MEGATRON_LM", "MEGATRON_LM_*", "ACCELERATE_FP8_*", "PARALLELISM_CONFIG_[TCS]P_*")

# Not the first node, where Accelerate would probe the port.
RANKS = "--num_processes 4 --num_machines 2 --machine_rank 1 --main_process_ip 127.0.0.1 --main_process_port 1"
SHARDED = f"{RANKS} --use_fsdp --fsdp_version 2 --use_parallelism_config --parallelism_config"


def parsed(options):
    Path("launch.yaml").write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\n")
    words = ["--config_file", "launch.yaml", *options.split(), "train.py"]
    return command._validate_launch_command(command.launch_command_parser().parse_args(words))[0]


def passed_on(arguments):
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = ""
        made = environments.prepare_deepspeed_cmd_env(arguments)[1]
    elif arguments.use_fsdp or arguments.use_megatron_lm or arguments.multi_gpu:
        made = environments.prepare_multi_gpu_env(arguments)
    else:
        made = environments.prepare_simple_launcher_cmd_env(arguments)[1]
    return {name: value for name, value in made.items() if os.environ.get(name) != value}


@pytest.fixture
def launched(monkeypatch):
    """Gives this process the environment of a rank that was launched with these options."""
    monkeypatch.setattr(environments, "is_fp8_available", lambda: True)
    with monkeypatch.context() as patches:

        def launch(options):
            patches.undo()
            for name, value in passed_on(parsed(options)).items():
                if not name.startswith("MASTER_"):
                    patches.setenv(name, value)

        yield launch


def ignored(run):
    return [found["message"] for found in findings(run) if found["code"] == "launcher-option-ignored"]


def test_every_variable_that_accelerate_passes_on_is_accounted_for(launched):
    found = set()
    for is_single in (True, False):
        arguments = parsed(f"{RANKS} --mixed_precision fp8 --fp8_backend te --gpu_ids 0,1")
        for action in command.launch_command_parser()._actions:  # with every option given
            value = getattr(arguments, action.dest, "")
            if action.dest not in ("use_deepspeed", "no_python", "mpirun_hostfile") and value in (None, False, 1):
                setattr(arguments, action.dest, True if action.nargs == 0 else 2)
        arguments.machine_rank = 1
        if is_single:
            arguments.use_fsdp = arguments.use_megatron_lm = arguments.multi_gpu = False
        found |= set(passed_on(arguments))
    ours = [option.variable for option in launcher.OPTIONS.values()]
    known = (*ours, *READ, *FOR_FSDP, *ACCELERATES_OWN, *TORCHS_OWN, *REFUSED)
    assert [name for name in found if not any(fnmatch(name, pattern) for pattern in known)] == []
    # The manual says that this one is passed on only to DeepSpeed.
    assert set(ours) - found == {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS"}
    assert found > {*READ, *ACCELERATES_OWN}


@pytest.mark.parametrize("options", ["", f"--multi_gpu {RANKS}"])
def test_the_launchers_defaults_ask_for_nothing(launched, options):
    launched(options)
    assert launcher.is_accelerate() and launcher.choices() == {}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (f"{RANKS} --use_deepspeed", "DeepSpeed"),
        (f"{RANKS} --use_megatron_lm", "Megatron-LM"),
        (f"{SHARDED}_tp_size 2", "tensor parallelism"),
        (f"{SHARDED}_cp_size 2", "context parallelism"),
        (f"{SHARDED}_sp_size 2", "sequence parallelism"),
        ("--mixed_precision fp8", "--mixed_precision fp8"),
        (f"{RANKS} --use_fsdp --fsdp_offload_params true", "--fsdp_offload_params"),
        (f"{SHARDED}_dp_shard_size 2", "dp_shard_size and dp_replicate_size ask for 2"),
        ("--dynamo_backend fx2trt", "dynamo.backend=fx2trt"),
    ],
)
def test_what_cannot_work_is_refused_by_name(launched, capsys, options, name):
    launched(options)
    assert toy("run_dir=run") == 2
    assert f"error: {name}" in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize("options", [f"{RANKS} --use_fsdp", f"{SHARDED}_dp_shard_size 2"])
def test_use_fsdp_wins_over_a_saved_run_and_a_configs_default_but_not_over_a_setting(launched, monkeypatch, options):
    launched(options)
    monkeypatch.setenv("WORLD_SIZE", "2")
    launcher.refuse_unsupported()
    assert settings.resolve({}, saved={"parallel": "ddp"}).parallel == "fsdp"
    assert settings.from_python(Config()).parallel == "fsdp"
    of_command_line = settings.resolve(settings.from_arguments(["parallel=ddp"]))
    assert settings.from_python(of_command_line).parallel == "ddp"
    launched("")
    assert settings.resolve({}, saved={"parallel": "fsdp"}).parallel == "fsdp"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {}),
        ("--fsdp_transformer_layer_cls_to_wrap Block,Head", {"wrap": ["Block", "Head"]}),
        ("--fsdp_auto_wrap_policy SIZE_BASED_WRAP --fsdp_min_num_params 7", {"min_params": 7}),
        ("--fsdp_version 2 --fsdp_reshard_after_forward false", {"reshard": False}),
        ("--fsdp_sharding_strategy HYBRID_SHARD_ZERO2", {"reshard": False, "shards": 2}),
        ("--fsdp_activation_checkpointing true", {"checkpointing": True}),
        (f"{SHARDED}_dp_shard_size 2 --parallelism_config_dp_replicate_size 2", {"shards": 2}),
    ],
)
def test_fsdps_options_become_settings(launched, monkeypatch, options, expected):
    launched(f"{RANKS} --use_fsdp {options}")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert settings.resolve({}).fsdp == FsdpConfig(**expected)


def test_whatever_overrides_mixed_precision_wins_and_says_so(launched):
    def train(name, config):
        model = nn.Linear(4, 1)
        loader = DataLoader(TensorDataset(torch.ones(4, 4), torch.ones(4, 1)), 4)
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loader, nn.MSELoss(), config=config)
        trainer.fit()
        return trainer.config.precision, ignored(name)

    launched("--mixed_precision bf16")
    said = ["The launcher's --mixed_precision asks for precision=bf16, but the run has precision=no."]
    assert train("a", {"run_dir": "a", "report": False}) == ("bf16", [])
    assert train("b", Config(run_dir="b", report=False, precision="bf16")) == ("bf16", [])
    assert train("c", Config(run_dir="c", report=False)) == ("no", said)
    assert train("d", {"run_dir": "d", "resume": "c", "epochs": 2}) == ("no", said)


@pytest.mark.parametrize(
    ("options", "settings", "phrase"),
    [
        ("--dynamo_mode max-autotune", [], "--dynamo_mode has no effect"),
        ("--dynamo_backend eager", ["compile=false"], "asks for compile=True"),
        ("--enable_cpu_affinity", ["device=cpu"], "--enable_cpu_affinity has no effect on cpu"),
        ("--mixed_precision fp8", ["precision=bf16"], "asks for precision=fp8"),
    ],
)
def test_an_option_without_effect_is_named_and_is_never_fatal(launched, options, settings, phrase):
    launched(options)
    assert toy("run_dir=run", "max_steps=1", "checks.strict=true", *settings) == 0
    assert [phrase in message for message in ignored("run")] == [True]


def test_dynamo_options_reach_torch_and_a_resume_without_the_launcher(launched, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda model, **options: calls.append(options) or model)
    launched("--dynamo_backend aot_eager --dynamo_mode reduce-overhead --dynamo_use_fullgraph --dynamo_use_dynamic")
    assert toy("run_dir=run", "max_steps=2") == 0
    launched("")
    assert toy("resume=run", "max_steps=4") == 0
    assert calls == [{"backend": "aot_eager", "mode": "reduce-overhead", "fullgraph": True, "dynamic": True}] * 2
    assert findings("run") == []
    launched("--dynamo_backend eager")
    assert toy("resume=run", "max_steps=6") == 0
    assert "changed from aot_eager to eager" in findings("run")[0]["message"]


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5, self.training)


def torchs_own():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))


@pytest.mark.slow
@pytest.mark.parametrize("block", [Block, torchs_own])
def test_regional_compilation_compiles_the_blocks_and_they_follow_eval(block):
    graphs, backend = [], f"listing_{block.__name__}"
    torch._dynamo.register_backend(lambda graph, _: graphs.append(graph.code) or graph.forward, name=backend)
    loader = DataLoader(TensorDataset(torch.ones(4, 4), torch.zeros(4).long()), 4)
    scores = []
    for name, config in {"plain": {}, "regional": {"compile": True, "dynamo.backend": backend}}.items():
        torch.manual_seed(0)
        trainer = linear(
            model=Stack(block), val_loader=loader, config={"run_dir": name, "dynamo.regional": True} | config
        )
        trainer.fit()
        scores.append(trainer.history[-1]["val/loss"])
    assert_same_run("plain", "regional")
    assert scores[0] == scores[1]
    assert graphs and all(len(re.findall(r"\.linear\(", code)) == 1 for code in graphs)


@pytest.mark.parametrize(
    ("device", "phrase"),
    [("cuda:99", "finds"), ("ipu", "finds no ipu"), ("meta", "finds no meta"), ("xla", "XLA"), ("gpu", "such as cpu")],
)
def test_a_device_that_is_absent_is_refused(capsys, device, phrase):
    assert main([RECIPE, f"device={device}"]) == 2
    assert phrase in capsys.readouterr().err
    with pytest.raises(SettingsError, match=phrase):
        linear(config={"device": device})


def test_the_device_is_not_inherited():
    linear(config={"run_dir": "run", "device": torch.device("cpu")}).fit()
    saved = Path("run/config.yaml")
    assert "device: cpu" in saved.read_text()
    saved.write_text(saved.read_text().replace("device: cpu", "device: cuda:99"))
    resumed = linear(config={"resume": "run", "epochs": 2})
    resumed.fit()
    assert (resumed.config.device, len(resumed.history)) == ("auto", 12)
