"""Runs `finetune` or LoRA on pretrained weights, which it downloads, and prints the figures of docs/recipes.md.

    python scripts/pretrained.py digits FOLDER [key=value ...]
    python scripts/pretrained.py dates FOLDER [key=value ...]

It writes the data and the run into FOLDER, and measures the exported model with its own library alone.
`digits` needs scikit-learn, and `dates` needs PEFT.
"""

import calendar
import datetime
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from PIL import Image

from trainkit.recipes.answers import held_out
from trainkit.recipes.pair_file import Pair, read_pairs
from trainkit.storage.history import History

DIGITS = ["recipe=finetune", "data.size=56", "epochs=2"]
DATES = ["recipe=text", "model.lora=8", "optim.lr=5e-4", "data.batch_size=8", "max_steps=150"]


def write_digits(root: Path) -> None:
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels. Every fifth is for validation."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("train" if index % 5 else "val") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / f"{index}.png")


def write_dates(path: Path) -> None:
    """2,000 different dates in made-up sentences, each to be rewritten as 1987-03-04."""
    chance = random.Random(0)
    sentences = ["The letter is dated {}.", "She was born on {}.", "On {} the shop opened.", "Paid in full, {}"]
    forms = ["{day} {month} {year}", "{month} {day}, {year}", "{day} {month:.3} {year}"]
    with path.open("w", encoding="utf-8") as file:
        for days in chance.sample(range(80 * 365), 2000):
            date = datetime.date(1950, 1, 1) + datetime.timedelta(days)
            spelt = chance.choice(forms).format(day=date.day, month=calendar.month_name[date.month], year=date.year)
            print(json.dumps({"prompt": chance.choice(sentences).format(spelt), "answer": str(date)}), file=file)


def train(run: Path, *settings: str) -> History:
    command = [sys.executable, "-m", "trainkit.run", f"run_dir={run}", "export=pretrained", *settings]
    if code := subprocess.run(command, check=False).returncode:
        sys.exit(code)
    newest = max(run.glob("checkpoints/step-*"))
    for name, folder in (("A checkpoint", newest), ("The export", run / "export")):
        print(f"{name} has {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:.1f} MB.")
    return History(run / "metrics.jsonl")


def digits(folder: Path, settings: list[str]) -> None:
    if not (root := folder / "digits").exists():
        write_digits(root)
    history = train(folder / "run", *DIGITS, f"data.root={root}", *settings)
    for name in ("val/accuracy", "val/ema/accuracy"):
        print(name, *(f"{value:.3f}" for value in history[name]))
    classify = transformers.pipeline("image-classification", str(folder / "run" / "export"), device="cpu")
    files = sorted(root.glob("val/*/*.png"))
    answers = classify([str(file) for file in files], batch_size=32)
    right = sum(answer[0]["label"] == file.parent.name for answer, file in zip(answers, files, strict=True))
    print(f"The export, in a pipeline, gets {right} of {len(files)} right: {right / len(files):.3f}")


def dates(folder: Path, settings: list[str]) -> None:
    write_dates(path := folder / "dates.jsonl")
    history = train(folder / "run", *DATES, f"data.file={path}", *settings)
    print(f"val/loss {history['val/loss'][-1]:.4f}, val/exact_match {history['val/exact_match'][-1]:.2f}")
    base = yaml.safe_load((folder / "run" / "config.yaml").read_text(encoding="utf-8"))["model"]["name"]
    held = held_out(pairs := read_pairs(path))
    for name in (base, str(folder / "run" / "export")):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        loss, exact = measure(model, tokenizer, [pair for pair in pairs if pair.prompt in held])
        print(f"{name}: answer loss {loss:.4f}, and {exact} of {len(held)} generated answers are exact")


@torch.no_grad()
def measure(model: Any, tokenizer: Any, pairs: list[Pair]) -> tuple[float, int]:
    """The mean loss of the answers' tokens, and how many answers greedy decoding gets right. Nothing is padded."""
    total, count, exact = 0.0, 0, 0
    for pair in pairs:
        prompt = tokenizer(f"{pair.prompt}\n", return_tensors="pt")
        answer = tokenizer(pair.answer + tokenizer.eos_token, add_special_tokens=False, return_tensors="pt").input_ids
        start, size = prompt.input_ids.shape[1], answer.shape[1]
        logits = model(torch.cat([prompt.input_ids, answer], 1)).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, answer[0], reduction="sum").item()
        count += size
        written = model.generate(**prompt, max_new_tokens=size, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        exact += tokenizer.decode(written[0, start:]) == pair.answer + tokenizer.eos_token
    return total / count, exact


def main() -> None:
    tasks = {"digits": digits, "dates": dates}
    if len(sys.argv) < 3 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    (folder := Path(sys.argv[2]).absolute()).mkdir(parents=True, exist_ok=True)
    tasks[sys.argv[1]](folder, sys.argv[3:])


if __name__ == "__main__":
    main()
