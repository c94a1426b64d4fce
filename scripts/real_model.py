"""Runs `recipe=text` on the pretrained model, which it downloads, and checks what the docs promise of it.

    python scripts/real_model.py FILE.txt [key=value ...]

It is also the recipe that plants a NaN, for its own last check.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from trainkit import Config
from trainkit.storage.history import History, read_lines

STEPS = 20
DEFAULTS = Path(__file__).parents[1] / "configs" / "text.yaml"


def build(cfg: Config) -> dict[str, Any]:
    """The text recipe, with a layer that overflows on one sample."""
    from trainkit.recipes import text

    arguments = text.build(cfg)
    tokens, seen = arguments["train_loader"].dataset[7]["input_ids"], {}

    def remember(module: Any, inputs: Any) -> None:
        seen["marked"] = (inputs[0] == tokens.to(inputs[0].device)).all(1)

    def overflow(module: Any, inputs: Any, output: Any) -> Any:
        return output * (seen["marked"] * 1000.0).exp()[:, None, None]

    arguments["model"].get_input_embeddings().register_forward_pre_hook(remember)
    arguments["model"].get_submodule("transformer.h.1.mlp").register_forward_hook(overflow)
    return arguments


def run(*arguments: Any) -> tuple[int, float]:
    """The exit code, and the peak memory in megabytes."""
    print("\n$ python -m trainkit.run", *arguments, flush=True)
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "trainkit.run", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    print(f"[{time.perf_counter() - started:.0f} s, peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB]", flush=True)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    settings = [f"data.file={Path(sys.argv[1]).absolute()}", "val_batches=4", *sys.argv[2:]]
    with tempfile.TemporaryDirectory() as folder:
        plain, debug, planted = (Path(folder, name) for name in ("plain", "debug", "planted"))
        code, plain_peak = run("recipe=text", *settings, f"run_dir={plain}", f"max_steps={STEPS}")
        assert code == 0
        code, debug_peak = run("recipe=text", *settings, f"run_dir={debug}", "max_steps=7", "debug=true")
        assert code == 0
        assert run(f"resume={debug}", f"max_steps={STEPS}")[0] == 0
        assert all(found["severity"] == "info" for found in read_lines(debug / "findings.jsonl"))
        assert (plain / "model.safetensors").read_bytes() == (debug / "model.safetensors").read_bytes()

        assert run(f"config={DEFAULTS}", f"recipe={__file__}", *settings, f"run_dir={planted}")[0] == 1
        [cause] = read_lines(planted / "findings.jsonl")
        assert cause["samples"] == [7]
        assert run(f"replay={planted}")[0] == 1

        losses = History(debug / "metrics.jsonl")["val/loss"]
        state = sum(file.stat().st_size for file in plain.glob("checkpoints/*/*")) / 1e6
        assert losses[-1] < losses[0] and math.isfinite(losses[-1])
        print(f"\nValidation loss {losses[0]:.3f} at step 7, {losses[-1]:.3f} at step {STEPS}. The resume is exact.")
        print(f"Preflight adds {debug_peak - plain_peak:.0f} MB to the peak; the training state is {state:.0f} MB.")


if __name__ == "__main__":
    main()
