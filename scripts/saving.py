"""What a checkpoint costs: how long training waits for one, beside a plain copy of the same state, and its size.

python scripts/saving.py [--layers 20]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import trainkit

WIDTH, SAVES, GAP = 2048, 5, 6.0  # GAP is the seconds between saves, in which a write has time to end


class Clock:
    """Asks for a checkpoint now and then. Times the wait for the next step, and a copy just before it."""

    changes_gradients = False

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.pauses, self.copies = list[float](), list[float]()
        self._model, self._optimizer = model, optimizer
        self._ended, self._due, self._asked = 0.0, 0.0, False
        model.register_forward_pre_hook(self._begin)

    def _begin(self, *_: Any) -> None:
        if self._asked:
            self.pauses.append(time.perf_counter() - self._ended)
            self._asked, self._due = False, time.perf_counter() + GAP

    def on_step(self, run: trainkit.Run, metrics: Any) -> None:
        if run.step > 3 and time.perf_counter() > self._due:
            if len(self.pauses) == SAVES:
                run.stop()
                return
            self.copies.append(self._copy())
            run.save()
            self._asked = True
        self._ended = time.perf_counter()

    def _copy(self) -> float:
        moments = [value for entry in self._optimizer.state.values() for value in entry.values()]
        started = time.perf_counter()
        copies = [tensor.clone() for tensor in (*self._model.state_dict().values(), *moments)]
        seconds = time.perf_counter() - started
        del copies
        return seconds


def measure(layers: int, trained: int, **checkpoint: Any) -> str:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    model[: layers - trained].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[layers - trained :].parameters(), 1e-5)
    clock, batches = Clock(model, optimizer), [torch.randn(2, WIDTH)] * 100_000
    with tempfile.TemporaryDirectory() as folder:
        config = {"run_dir": folder, "verbose": 0, "report": False, "checkpoint": checkpoint | {"keep": 1}}
        trainkit.Trainer(model, optimizer, batches, nn.MSELoss(), callbacks=[clock], config=config).fit()
        size = sum(path.stat().st_size for path in Path(folder, "checkpoints").rglob("*"))
    pause, copy = statistics.median(clock.pauses), statistics.median(clock.copies)
    return f"{size / 1e6:,.0f} MB, a pause of {pause:.2f} s, {pause / copy:.2f} times a copy's {copy:.2f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="of 4 million weights each")
    layers = parser.parse_args().layers
    print("written directly:", measure(layers, layers, background=False), flush=True)
    print("in the background:", measure(layers, layers), flush=True)
    print("one layer trained:", measure(layers, 1), flush=True)
    print("with trainable_only:", measure(layers, 1, trainable_only=True))
