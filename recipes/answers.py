"""Turns prompts and answers into batches in which only the answers are scored."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainkit import SettingsError
from trainkit.findings import listed, logger
from trainkit.recipes.pair_file import Pair, read_pairs

Sample = dict[str, Tensor]

IGNORED = -100  # the label that the model's loss passes over


def read_splits(path: Path, tokenizer: Any, length: int) -> tuple[list[Sample], list[Sample]]:
    """The training and validation samples."""
    if tokenizer.eos_token_id is None:
        raise SettingsError(f"the tokenizer of {tokenizer.name_or_path} has no eos_token to end an answer with")
    pairs = read_pairs(path)
    held = held_out(pairs)
    samples = _that_fit({pair: encode(pair, tokenizer) for pair in pairs}, length, path)
    train = [sample for pair, sample in samples.items() if pair.prompt not in held]
    val = [sample for pair, sample in samples.items() if pair.prompt in held]
    if not train or not val:
        raise SettingsError(f"{path} has too few different prompts to train on some and validate on others")
    return train, val


def held_out(pairs: list[Pair]) -> set[str]:
    """A twentieth of the prompts. They follow from the text alone, so a repeated prompt is never on both sides."""
    prompts = sorted({pair.prompt for pair in pairs}, key=lambda prompt: (zlib.crc32(prompt.encode()), prompt))
    return set(prompts[: min(max(len(prompts) // 20, 1), 256)])


def encode(pair: Pair, tokenizer: Any) -> Sample:
    """The prompt, a newline, the answer and the end token."""

    def tokens(text: str, special: bool = True) -> list[int]:
        ids = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        return ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids  # some tokenizers add it to every text

    # The prompt must have the tokens that it has alone, as when the model is asked. The answer is cut from the whole,
    # since alone some tokenizers put a space before it, unless a token of the whole spans the two.
    prompt, whole = tokens(f"{pair.prompt}\n"), tokens(f"{pair.prompt}\n{pair.answer}")
    answer = whole[len(prompt) :] if whole[: len(prompt)] == prompt else tokens(pair.answer, special=False)
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([IGNORED] * len(prompt) + answer)}


def pad(samples: list[Sample], token: int) -> Sample:
    """To the longest of the batch. Padding is masked by its place, so a real `token` is still read and scored."""
    ids, labels = ([sample[name] for sample in samples] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=token),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def score(model: Any, batch: Sample) -> dict[str, Tensor]:
    """The model's own loss. The metric gets the likeliest tokens, since a whole validation's logits are too large."""
    output = model(**batch)
    return {"loss": output.loss, "prediction": output.logits[:, :-1].argmax(-1), "target": batch["labels"][:, 1:]}


def exact_match(prediction: Tensor, target: Tensor) -> Tensor:
    """The share of answers that greedy decoding would give token for token, with their end."""
    return ((prediction == target) | (target == IGNORED)).all(1).float().mean()


def _that_fit(samples: dict[Pair, Sample], length: int, path: Path) -> dict[Pair, Sample]:
    """A sample is never cut: that could leave no answer, an answer with no end, or one to a question not asked."""
    too_long = {pair: size for pair, sample in samples.items() if (size := len(sample["input_ids"])) > length}
    if too_long:
        problem = (
            f"{path}: {len(too_long)} of {len(samples)} samples are longer than data.length={length} "
            f"(line {listed([str(pair.line) for pair in too_long])})"
        )
        cure = f"data.length={max(too_long.values())} holds them all"
        if 2 * len(too_long) > len(samples):
            raise SettingsError(f"{problem}; {cure}")
        logger.warning("%s and are left out; %s.", problem, cure)
    return {pair: sample for pair, sample in samples.items() if pair not in too_long}
