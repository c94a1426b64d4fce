"""Measures the peak memory of training, resuming, explaining a failure and replaying it, each in a fresh process.

    python scripts/memory.py FILE.txt [key=value ...]

It runs `recipe=text`, which downloads its model, and exits with 1 if a peak is over 1.25 times training's. A peak is
the process's largest resident size. This file is also the recipe, which plants the failures.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trainkit import Config
from trainkit.storage.history import read_lines

LIMIT = 1.25
STEPS = 3  # the last of them fails; by then the optimizer has its moments
FAULTS = {"nan": "non-finite-loss", "exception": "exception"}  # and the code that each must get
DEFAULTS = Path(__file__).parents[1] / "configs" / "text.yaml"


def build(cfg: Config) -> dict[str, Any]:
    """The text recipe, unshuffled. With FAULT in the environment, it fails on the last step's first sample."""
    from torch.utils.data import DataLoader

    from trainkit.recipes import text

    arguments, fault, seen = text.build(cfg), os.environ.get("FAULT"), {}
    dataset, model = arguments["train_loader"].dataset, arguments["model"]
    tokens = dataset[(STEPS - 1) * cfg.data.batch_size]["input_ids"]

    def remember(module: Any, inputs: Any) -> None:
        seen["marked"] = (inputs[0] == tokens.to(inputs[0].device)).all(1)

    def overflow(module: Any, inputs: Any, output: Any) -> Any:
        return output * (seen["marked"] * 1000.0).exp()[:, None, None]

    def refuse(module: Any, inputs: Any, output: Any) -> None:
        if seen["marked"].any():
            raise ValueError("a planted fault")

    model.get_input_embeddings().register_forward_pre_hook(remember)
    if fault == "nan":
        model.get_submodule("transformer.h.1.mlp").register_forward_hook(overflow)
    elif fault == "exception":  # at the very end, where its traceback holds the whole graph
        model.register_forward_hook(refuse)
    return arguments | {"train_loader": DataLoader(dataset, cfg.data.batch_size)}


def peak(*arguments: str, fault: str = "") -> float:
    """In megabytes."""
    print("\n$ python -m trainkit.run", *arguments, flush=True)
    process = subprocess.Popen([sys.executable, "-m", "trainkit.run", *arguments], env=os.environ | {"FAULT": fault})
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) != bool(fault):
        sys.exit(f"it exited with {code}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"[peak {megabytes:.0f} MB]", flush=True)
    return megabytes


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    settings = [
        f"config={DEFAULTS}",
        f"recipe={Path(__file__).absolute()}",
        f"data.file={Path(sys.argv[1]).absolute()}",
    ]
    settings += ["val_batches=1", f"max_steps={STEPS}", *sys.argv[2:]]
    with tempfile.TemporaryDirectory() as folder:
        peaks = {"training": peak(*settings, f"run_dir={folder}/healthy")}
        peaks["resuming"] = peak(f"resume={folder}/healthy", f"max_steps={STEPS + 2}")
        for fault, code in FAULTS.items():
            peaks[f"explaining ({fault})"] = peak(*settings, f"run_dir={folder}/{fault}", fault=fault)
            [cause] = read_lines(Path(folder, fault, "findings.jsonl"))
            if cause["code"] != code or len(cause["samples"]) != 1:
                sys.exit(f"the planted fault was not explained: {cause}")
            peaks[f"replaying ({fault})"] = peak(f"replay={folder}/{fault}", fault=fault)
    print()
    for name, megabytes in peaks.items():
        print(f"{name:<24}{megabytes:6.0f} MB  {megabytes / peaks['training']:.2f}")
    if over := [name for name, megabytes in peaks.items() if megabytes > LIMIT * peaks["training"]]:
        sys.exit(f"over {LIMIT} times training's peak: {', '.join(over)}")


if __name__ == "__main__":
    main()
