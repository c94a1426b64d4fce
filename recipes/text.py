"""Fine-tunes a Hugging Face causal language model on your text file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, StackDataset

from trainkit import Config, SettingsError

MOST_BYTES = 1_000_000_000  # the tokens are held in memory


def build(cfg: Config) -> dict[str, Any]:
    if cfg.data.file is None:
        raise SettingsError("recipe=text needs data.file, a UTF-8 text file")
    cfg.data.file = str(Path(str(cfg.data.file)).absolute())  # so that the run resumes from any folder
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise SettingsError("recipe=text needs transformers: install trainkit with its [text] extra") from None

    blocks = read_blocks(Path(cfg.data.file), AutoTokenizer.from_pretrained(cfg.model.name), cfg.data.length)
    held_out = min(max(len(blocks) // 20, 1), 256)
    model = AutoModelForCausalLM.from_pretrained(cfg.model.name, dtype=torch.float32)
    model.config.use_cache = False
    if cfg.data.length > (positions := getattr(model.config, "max_position_embeddings", cfg.data.length)):
        raise SettingsError(f"data.length={cfg.data.length}, but {cfg.model.name} has {positions} positions")
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr)

    def loader(tokens: Any, shuffle: bool) -> DataLoader[Any]:
        return DataLoader(StackDataset(input_ids=tokens, labels=tokens), cfg.data.batch_size, shuffle)

    # With no loss_fn the trainer calls model(**batch). The model shifts the labels and returns its loss.
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=cfg.optim.warmup),
        "train_loader": loader(blocks[:-held_out], shuffle=True),
        "val_loader": loader(blocks[-held_out:], shuffle=False),
    }


def read_blocks(path: Path, tokenizer: Any, length: int) -> torch.Tensor:
    """The file's tokens, cut into rows of `length`."""
    if length < 2:
        raise SettingsError(f"data.length={length}: expected 2 or more")
    if path.stat().st_size > MOST_BYTES:
        raise SettingsError(f"{path} is over 1 GB; copy this recipe and stream it instead")
    parts = [torch.empty(0, dtype=torch.long)]
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := "".join(file.readlines(1 << 20)):
                if "\0" in text:  # as UTF-16 has
                    raise UnicodeError
                ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
                parts.append(torch.tensor(ids, dtype=torch.long))
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text, or has NUL bytes; save it as UTF-8") from None
    tokens = torch.cat(parts)
    if len(tokens) < 2 * length:
        raise SettingsError(f"{path} has {len(tokens)} tokens, and data.length={length} needs {2 * length}")
    return tokens[: len(tokens) // length * length].view(-1, length)
