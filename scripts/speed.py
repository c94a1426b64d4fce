"""Time per step as a multiple of a bare PyTorch loop, beside other trainers. See docs/benchmarks.md.

    python scripts/speed.py [--models mlp cnn] [--rounds 9] [--only Trainer ...] [--parts] [--ranks 2 [--fsdp]]

On several ranks, the bare loop is plain DDP, or with `--fsdp` a loop on torch's `fully_shard`. With a GPU,
`--models resnet18 gpt2` measures those in bf16.
"""

import argparse
import contextlib
import io
import itertools
import logging
import os
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainkit
from trainkit.config import FsdpConfig
from trainkit.parallel.fsdp import blocks

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RANKS = int(os.environ.get("WORLD_SIZE", 1))
BATCH, EPOCH, TURNS = 32, 1000, 20
SAMPLES = BATCH * EPOCH * RANKS


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        logits = self.model(x).logits
        return logits.transpose(1, 2) if logits.ndim == 3 else logits


def make(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and one batch's worth of inputs and labels or more."""
    torch.manual_seed(0)
    labels = torch.randint(10, (1024,))
    if name.startswith("mlp"):
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(1024, 32), labels
    if name == "cnn":
        stages = [(nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((1, 16), (16, 32))]
        model = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
        return model, torch.randn(1024, 1, 28, 28), labels
    if name == "encoder":
        layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in range(4)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 128, 10)), torch.randn(1024, 8, 128), labels
    import transformers as hf

    if name == "resnet18":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
        resnet = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=10))
        return Logits(resnet), torch.randn(1024, 3, 224, 224), labels
    tokens = torch.randint(50257, (1024, 257))
    return Logits(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))), tokens[:, :-1], tokens[:, 1:]


class Repeated(TensorDataset):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return super().__getitem__(index % 1024)


@dataclass
class Job:
    """Each contender calls `tick` after each update, so that start-up and shut-down are not counted."""

    name: str
    steps: int
    folder: str
    sharded: bool
    rival: "Job | None" = None  # the bare loop, which takes turns with it, since a machine's speed drifts
    done: int = 0
    turns: list[float] = field(default_factory=list)
    began: float = 0.0

    def __post_init__(self) -> None:
        model, *data = make(self.name)
        self.model = model.to(DEVICE)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        plain = self.name == "mlp-tensors"  # trainkit fetches a plain TensorDataset faster than its loader does
        dataset = TensorDataset(*(t[torch.arange(SAMPLES) % 1024] for t in data)) if plain else Repeated(*data)
        self.loader = DataLoader(dataset, BATCH, shuffle=True)
        self.bf16 = DEVICE.type == "cuda"
        self.turn = self.steps // TURNS
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.loader))

    def spread(self) -> None:
        """Makes `update` and `batches` those of a plain loop on several ranks. The trainers have their own ways."""
        if self.sharded:
            for block in blocks.choose(self.model, FsdpConfig()).values():
                fully_shard(block)
            fully_shard(self.model)
            self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        elif RANKS > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        if RANKS > 1:
            dataset = self.loader.dataset
            loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))
            self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def loss(self, batch: Any, model: Any = None) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16) if self.bf16 else contextlib.nullcontext():
            return F.cross_entropy((model or self.model)(batch[0].to(DEVICE)), batch[1].to(DEVICE))

    def update(self, batch: Any) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, steps: int) -> None:
        for batch in itertools.islice(self.batches, steps):
            self.update(batch)
            self.tick()

    def tick(self, *_: Any) -> None:
        self.done += 1
        if self.done % self.turn == 0:
            self.turns.append(now() - self.began)
            if self.rival is not None:
                with torch.autograd.set_detect_anomaly(False), torch.enable_grad():
                    self.rival.began = now()
                    self.rival.train(self.turn)
            self.began = now()

    def seconds_per_step(self) -> float:
        return statistics.mean(self.turns[1:]) / self.turn  # the first turn warms up


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def bare(job: Job) -> None:
    job.spread()
    job.train(job.steps)


def anomaly(job: Job) -> None:
    with torch.autograd.set_detect_anomaly(True):
        bare(job)


def accelerate(job: Job) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=RANKS > 1 and DEVICE.type == "cpu")
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer, job.loader)
    for _, batch in zip(range(job.steps), loader, strict=False):
        optimizer.zero_grad()
        accelerator.backward(job.loss(batch, model))
        optimizer.step()
        job.tick()


def lightning(job: Job, logs: bool) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any) -> Tensor:
            loss = job.loss(batch)
            if logs:
                self.log("loss", loss, prog_bar=True)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            job.tick()

        def configure_optimizers(self) -> Any:
            return job.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"enable_checkpointing": False, "enable_model_summary": False, "default_root_dir": job.folder}
    spread = {"devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}
    trainer = lightning.Trainer(max_steps=job.steps, logger=logs, enable_progress_bar=logs, **spread, **quiet)
    trainer.fit(Module(), job.loader)


def transformers(job: Job) -> None:
    import transformers as hf

    class Trainer(hf.Trainer):
        def get_train_dataloader(self) -> Any:
            return job.loader

        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
            return job.loss(inputs, model)

    class Tick(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.tick()

    arguments = hf.TrainingArguments(
        job.folder, max_steps=job.steps, save_strategy="no", report_to=[], disable_tqdm=True, max_grad_norm=0
    )
    Trainer(job.model, arguments, optimizers=(job.optimizer, None), callbacks=[Tick()]).train()


def ignite(job: Job) -> None:
    from ignite.engine import Engine, Events
    from ignite.handlers import TerminateOnNan

    engine = Engine(lambda _, batch: job.update(batch).item())
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: job.tick())
    engine.run(job.loader, epoch_length=job.steps)


def ours(job: Job, kind: Any, by_callback: bool = RANKS == 1) -> None:
    class Tick:
        def on_step(self, *_: Any) -> None:
            job.tick()

    class TickInOptimizer:
        """On several ranks, an `on_step` costs a collective."""

        def on_start(self, _: Any) -> None:
            job.optimizer.register_step_post_hook(job.tick)

    # The labels are random, so preflight has much to say. Its time and the report's are outside the ticks.
    config = {"max_steps": job.steps, "run_dir": job.folder, "report": False, "checks": {"budget": 2}}
    config["precision"] = "bf16" if job.bf16 else "no"
    config["parallel"] = "fsdp" if job.sharded else "ddp"
    callbacks = [Tick() if by_callback else TickInOptimizer()]
    kind(job.model, job.optimizer, job.loader, F.cross_entropy, callbacks=callbacks, config=config).fit()


CONTENDERS: dict[str, Callable[[Job], None]] = {
    "bare loop again (noise)": bare,
    "Trainer": partial(ours, kind=trainkit.Trainer),
    "DebugTrainer": partial(ours, kind=trainkit.DebugTrainer),
    "plain Accelerate loop": accelerate,
    "Lightning": partial(lightning, logs=False),
    "Lightning, bar and log": partial(lightning, logs=True),
    "Transformers Trainer": transformers,
    "Ignite, TerminateOnNan": ignite,
    "detect_anomaly": anomaly,
}
ON_RANKS: dict[str, Callable[[Job], None]] = {
    "plain DDP again (noise)": bare,
    **{name: CONTENDERS[name] for name in ("Trainer", "DebugTrainer")},
    "Trainer with a callback": partial(ours, kind=trainkit.Trainer, by_callback=True),
    **{name: CONTENDERS[name] for name in ("plain Accelerate loop", "Lightning")},
}
# No callback here: the bare loop would take its turns inside the hook, where trainkit watches every operation.
SHARDED: dict[str, Callable[[Job], None]] = {
    "plain FSDP again (noise)": bare,
    **{name: CONTENDERS[name] for name in ("Trainer", "DebugTrainer")},
}


PARTS = {
    "seeding": ["engine.step.reseed", "data.fetching.reseed"],
    "the gradient's norm": ["parallel.strategy.total_norm"],
    "the in-flight record": ["failure.inflight.InFlight.write"],
    "logs and bar": ["storage.metrics.MetricsLog.on_step", "callbacks.progress.ProgressDisplay.on_step"],
}
PARTS["all four"] = list(itertools.chain(*PARTS.values()))


def without(job: Job, functions: list[str]) -> None:
    """A profiler distorts calls this short, so a part's cost is what leaving it out saves."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.enter_context(mock.patch(f"trainkit.{function}", lambda *_: 1.0))
        ours(job, trainkit.Trainer)


class Terminal(io.StringIO):
    """So that progress bars are drawn."""

    def isatty(self) -> bool:
        return True


def contenders(options: argparse.Namespace) -> dict[str, Callable[[Job], None]]:
    return CONTENDERS if options.ranks == 1 else SHARDED if options.fsdp else ON_RANKS


def measure(contender: Callable[[Job], None], model: str, sharded: bool) -> tuple[float, float]:
    """The seconds per step of the contender, and of the bare loop."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        steps = (EPOCH if model.startswith("mlp") else 200) // min(RANKS, 2)
        if RANKS > 1:  # the ranks share the first one's folder
            dist.broadcast_object_list(shared := [folder])
            folder = shared[0]
        rival = Job(model, steps, folder, sharded)
        rival.spread()
        job = Job(model, steps, folder, sharded, rival)
        with contextlib.redirect_stdout(Terminal()), contextlib.redirect_stderr(Terminal()):
            contender(job)
        if RANKS > 1:
            dist.barrier()
        return job.seconds_per_step(), rival.seconds_per_step()


def compare(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    known = contenders(options)
    chosen = {name: known[name] for name in options.only or known}
    if options.parts:
        chosen |= {f"Trainer without {name}": partial(without, functions=part) for name, part in PARTS.items()}
    usual = ["mlp", "mlp-tensors", "cnn"] if RANKS == 1 else ["mlp", "encoder" if options.fsdp else "cnn"]
    for model in options.models or usual:
        rounds = [[measure(each, model, options.fsdp) for each in chosen.values()] for _ in range(options.rounds)]
        baseline = statistics.median(bare for _, bare in itertools.chain(*rounds))
        loop = "bare" if RANKS == 1 else f"plain {'FSDP' if options.fsdp else 'DDP'} on {RANKS} ranks"
        lines = [f"\n{model} on {DEVICE}, {loop} {baseline * 1e3:.2f} ms a step: median (quartiles)"]
        for name, pairs in zip(chosen, zip(*rounds, strict=True), strict=True):
            low, median, high = statistics.quantiles([own / bare for own, bare in pairs], method="inclusive")
            lines.append(f"  {name:<38}{median:.3f}  ({low:.3f} to {high:.3f})")
        if RANKS == 1 or dist.get_rank() == 0:
            print(*lines, sep="\n", flush=True)


def compare_as_rank(rank: int, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if DEVICE.type == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(minutes=5))
    compare(options)
    dist.destroy_process_group()


def launch(options: argparse.Namespace) -> None:
    """The ranks run on this machine, and meet on its loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(WORLD_SIZE=str(options.ranks), LOCAL_WORLD_SIZE=str(options.ranks), OMP_NUM_THREADS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(compare_as_rank, (options,), options.ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["mlp", "mlp-tensors", "cnn", "encoder", "resnet18", "gpt2"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS | ON_RANKS | SHARDED))
    parser.add_argument("--parts", action="store_true", help="also time the Trainer without each of its parts")
    parser.add_argument("--ranks", type=int, default=1, help="start this many processes, and compare with plain DDP")
    parser.add_argument("--fsdp", action="store_true", help="shard the model, and compare with plain fully_shard")
    options = parser.parse_args()
    if options.fsdp and options.ranks == 1:
        parser.error("--fsdp needs --ranks 2 or more")
    if strays := set(options.only or ()) - set(contenders(options)):
        parser.error(f"{', '.join(sorted(strays))} is not among these contenders: {', '.join(contenders(options))}")
    (compare if options.ranks == 1 else launch)(options)


if __name__ == "__main__":
    main()
