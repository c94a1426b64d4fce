"""Kills a run at random moments, many inside a save, and checks each resume against a run left alone.

Every other pair of runs writes its checkpoints in the background.

python scripts/kills.py [--kills 50] [--seed 0]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from trainkit.storage import store
from trainkit.storage.checkpoints import Checkpoints
from trainkit.storage.history import History


def start(run: Path, steps: int, keep: str, background: bool = False) -> subprocess.Popen[bytes]:
    settings = f"recipe=shapes resume=auto verbose=0 report=false checkpoint.every=1 checkpoint.keep={keep}"
    command = [
        sys.executable,
        "-m",
        "trainkit.run",
        *settings.split(),
        f"run_dir={run}",
        f"max_steps={steps}",
        f"checkpoint.background={background}",
    ]
    return subprocess.Popen(command)


def wait_for(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit("the run ended before its kill")


def newest_step(run: Path) -> int:
    return max((checkpoint.step for checkpoint in Checkpoints(run).all()), default=0)


def is_saving(run: Path) -> bool:
    return any(run.glob(f"checkpoints/.*{store.PARTIAL}"))


def compare(run: Path, reference: Path) -> int:
    """The newest checkpoint and the log up to it must be the reference's, bit for bit."""
    newest, damaged = Checkpoints(run).newest_whole()
    assert newest is not None and not damaged
    ours, theirs = (store.read(folder / "checkpoints" / newest.path.name) for folder in (run, reference))
    torch.testing.assert_close(*([s["model"], s["optimizer"]["state"]] for s in (ours, theirs)), rtol=0, atol=0)
    losses = [History(folder / "metrics.jsonl")["loss"][: newest.step] for folder in (run, reference)]
    assert losses[0] == losses[1]
    return newest.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, steps, inside = random.Random(options.seed), 20 * options.kills, 0
    with tempfile.TemporaryDirectory() as folder:
        run, reference = Path(folder, "killed"), Path(folder, "reference")
        assert start(reference, steps, keep="null").wait() == 0
        for kill in range(1, options.kills + 1):
            reached, process = newest_step(run), start(run, steps, keep="1", background=kill % 4 < 2)
            wait_for(lambda reached=reached: newest_step(run) > reached, process)
            time.sleep(chance.uniform(0, 0.15))
            if kill % 2:
                wait_for(lambda: is_saving(run), process)
                time.sleep(chance.uniform(0, 0.004))
            process.kill()
            process.wait()
            inside += (saving := is_saving(run))
            print(
                f"kill {kill}{', inside a save' * saving}: exact up to step {compare(run, reference)}",
                flush=True,
            )
        assert start(run, steps, keep="1").wait() == 0
        print(f"{options.kills} kills, {inside} inside a save: exact up to the end, step {compare(run, reference)}")


if __name__ == "__main__":
    main()
