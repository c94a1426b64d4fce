"""Measures each cost at a usual size and at ten times it, in a fresh process. See docs/benchmarks.md.

python scripts/scale.py [dataset steps tensors checkpoint replay]
"""

import contextlib
import itertools
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainkit import DebugTrainer, Trainer, TrainingFailure

MB = 1e6


class Points(Dataset[Any]):
    """Any number of samples, in no memory."""

    def __init__(self, size: int, nan_at: int | None = None) -> None:
        self.size, self.nan_at = size, nan_at

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, indices: list[int]) -> Any:
        x = (torch.tensor(indices).double()[:, None] * torch.arange(1, 9).sqrt()).sin().float()
        return x * torch.nan if self.nan_at in indices else x, x[:, :3].argmax(1)


def trainer(kind: Any, data: Points, model: Any = None, batch: int = 32, hook: Any = None, **config: Any) -> Any:
    class Callback:
        def on_step(self, run: Any, metrics: Any) -> None:
            if hook:
                hook(run.step)

    model = model or nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
    loader = DataLoader(data, batch, shuffle=data.nan_at is None, collate_fn=tuple)
    config |= {"verbose": 0, "report": False}
    optimizer = torch.optim.Adam(model.parameters())
    return kind(model, optimizer, loader, F.cross_entropy, callbacks=[Callback()], config=config)


def resident() -> float:
    return psutil.Process().memory_info().rss / MB


@contextlib.contextmanager
def cost() -> Iterator[dict[str, float]]:
    """Seconds, and the most megabytes beyond those in use at the start."""
    found, before, done = {"MB": 0.0}, resident(), threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            found["MB"] = max(found["MB"], resident() - before)

    threading.Thread(target=sample).start()
    started = time.perf_counter()
    try:
        yield found
    finally:
        found["s"] = time.perf_counter() - started
        done.set()


def dataset(size: int) -> str:
    with cost() as first:
        trainer(Trainer, Points(size), batch=1000, max_steps=1).fit()
    trainer(Trainer, Points(size), batch=1000, max_steps=size // 2000, run_dir="half").fit()
    with cost() as resumed:
        trainer(Trainer, Points(size), batch=1000, max_steps=size // 2000 + 1, resume="half").fit()
    with cost() as checked:
        trainer(DebugTrainer, Points(size)).preflight()
    return (
        f"first step {first['s']:.2f} s and {first['MB']:.0f} MB, resume in mid-epoch {resumed['s']:.2f} s, "
        f"preflight {checked['s']:.1f} s"
    )


def steps(count: int) -> str:
    readings = []

    def read(step: int) -> None:
        if step in (5000, count):
            readings.append(resident())

    trainer(DebugTrainer, Points(32_000), hook=read, max_steps=count, run_dir="run").fit()
    with cost() as resumed:
        trainer(DebugTrainer, Points(32_000), max_steps=count + 1, resume="run").fit()
    return f"memory grows {readings[1] - readings[0]:.1f} MB after step 5,000, resume {resumed['s']:.2f} s"


class Residual(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.05 * super().forward(x.tanh())


def tensors(count: int) -> str:
    model, ticks = nn.Sequential(*(Residual(8, 8) for _ in range(count // 2 - 1)), nn.Linear(8, 3)), []
    debug = trainer(
        DebugTrainer, Points(32_000), model, hook=lambda _: ticks.append(time.perf_counter()), max_steps=301
    )
    with cost() as checked:
        debug.preflight()
    debug.fit()
    with cost() as saved:
        model.zero_grad()
        trainer(Trainer, Points(32), model, max_steps=1).fit()
    return (
        f"step {(ticks[-1] - ticks[0]) / 300 * 1e3:.1f} ms, preflight {checked['s']:.1f} s, "
        f"a run of one step with its saves {saved['s']:.2f} s"
    )


def checkpoint(megabytes: int) -> str:
    layers = round(megabytes * MB / 12 / 1000**2)  # weights and Adam's two moments, 4 bytes each
    model = nn.Sequential(nn.Linear(8, 1000), *(nn.Linear(1000, 1000) for _ in range(layers)), nn.Linear(1000, 3))
    with contextlib.ExitStack() as stack:
        saves = []

        def around_the_save(step: int) -> None:
            stack.close()
            saves.append(stack.enter_context(cost()))

        policy = {"every": 2, "background": False}  # scripts/saving.py has the pause, with and without
        trainer(Trainer, Points(96), model, hook=around_the_save, checkpoint=policy, run_dir="run").fit()
    with cost() as loaded:
        trainer(Trainer, Points(96), model, resume="run", max_steps=3).fit()
    plain, saving = saves[:2]
    return f"peak {max(saving['MB'] - plain['MB'], 0):.0f} MB above a plain step's, resume {loaded['s']:.2f} s"


def replay(step: int) -> str:
    def failing(**config: Any) -> Any:
        return trainer(Trainer, Points(32 * step, nan_at=32 * step - 1), **config)

    with cost() as trained, contextlib.suppress(TrainingFailure):
        failing(run_dir="run").fit()
    with cost() as replayed:
        assert failing().replay("run").reproduced
    return f"training to it {trained['s']:.1f} s, replay {replayed['s']:.2f} s"


MEASUREMENTS: dict[Callable[[int], str], tuple[int, int]] = {
    dataset: (1_000_000, 10_000_000),
    steps: (20_000, 200_000),
    tensors: (100, 1000),
    checkpoint: (100, 1000),
    replay: (200, 20_000),
}


def measure(measurement: Callable[[int], str], size: int) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(None):
        trainer(Trainer, Points(64)).fit()  # pays for torch's lazy imports
        with contextlib.redirect_stdout(None):
            return measurement(size)


def main() -> None:
    chosen = [m for m in MEASUREMENTS if m.__name__ in sys.argv[1:]] or MEASUREMENTS
    for measurement, size in itertools.chain(*([(m, size) for size in MEASUREMENTS[m]] for m in chosen)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{measurement.__name__} {size:>10,}: {pool.apply(measure, (measurement, size))}", flush=True)


if __name__ == "__main__":
    main()
