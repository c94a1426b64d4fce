"""Measures a rank's peak memory under FSDP as ranks are added, each run in fresh processes on the CPU.

    python scripts/sharding.py [RANKS ...]

This file is also the recipe: a Llama of 119 million parameters, built on the meta device, with AdamW. A peak is the
largest resident size of any rank, less its size when the model was about to be built.
"""

import atexit
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trainkit import Config

WORDS, STEPS = 2048, 2
RUNS = {  # the arguments of each, and the exit code that the launcher should give
    "train and save": (["run_dir=run"], 0),
    "resume": (["resume=run", f"max_steps={STEPS + 1}"], 0),
    "preflight": (["run_dir=checked", "debug=only", "checks.budget=30"], 0),
    "fail and explain": (["run_dir=failed", "data.fails=true"], 1),
}


def build(cfg: Config) -> dict[str, Any]:
    import psutil
    import torch
    from torch.utils.data import DataLoader
    from transformers import LlamaConfig, LlamaForCausalLM

    before = psutil.Process().memory_info().rss
    atexit.register(note_peak, before)
    sizes = {"hidden_size": 768, "intermediate_size": 2112, "num_hidden_layers": 16, "num_attention_heads": 12}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))
    tokens = (torch.arange(64)[:, None] * 31 + torch.arange(16)) % WORDS
    if cfg.data.get("fails"):  # in the second step, when the optimizer has its moments
        tokens[2 * int(os.environ["WORLD_SIZE"]), 3] = WORDS
    loader = DataLoader([{"input_ids": row, "labels": row} for row in tokens], 2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-4), "train_loader": loader}


def note_peak(before: int) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(f"peak-{os.environ['RANK']}").write_text(str(peak - before))


def measure(ranks: int, folder: Path, arguments: list[str], code: int) -> int:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    settings = [
        f"recipe={Path(__file__).resolve()}",
        "parallel=fsdp",
        "device=cpu",
        f"max_steps={STEPS}",
        "report=false",
    ]
    # Or glibc would keep freed blocks, and the peak would show its habits and not ours.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    command = [*launcher, "-m", "trainkit.run", *settings, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode != code:
        sys.exit(done.stdout + done.stderr)
    peaks = [int(path.read_text()) for path in folder.glob("peak-*")]
    for path in folder.glob("peak-*"):
        path.unlink()
    return max(peaks)


def main() -> None:
    print("ranks  " + "  ".join(f"{name:>16}" for name in RUNS))
    for ranks in map(int, sys.argv[1:] or (1, 2, 4)):
        with tempfile.TemporaryDirectory() as folder:
            peaks = [measure(ranks, Path(folder), *run) for run in RUNS.values()]
        print(f"{ranks:5}  " + "  ".join(f"{peak / 1e6:13.0f} MB" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
