"""The text recipe, on a tiny GPT-2 with a byte tokenizer. scripts/real_model.py runs the pretrained one."""

import random
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_run, findings, lines

from trainkit.recipes.text import read_blocks
from trainkit.run import main

pytestmark = pytest.mark.slow

WORDS = [
    "the",
    "a",
    "loss",
    "rate",
    "step",
    "model",
    "falls",
    "rises",
    "stays",
    "slowly",
    "quickly",
    "café",
    "naïve",
]
_chance = random.Random(0)
TEXT = "".join(" ".join(_chance.choices(WORDS, k=9)) + ".\n" for _ in range(120))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder, tokenizer


def text(tiny, *arguments):
    settings = "recipe=text data.file=my.txt data.length=32 optim.lr=3e-3 report=false verbose=0"
    return main([*settings.split(), f"model.name={tiny[0]}", *arguments])


def test_it_learns_with_a_clean_preflight_and_resumes_exactly(tiny):
    Path("my.txt").write_text(TEXT, encoding="utf-8")
    assert text(tiny, "run_dir=straight", "max_steps=30") == 0
    assert text(tiny, "run_dir=resumed", "max_steps=11", "debug=true") == 0
    assert main(["resume=resumed", "max_steps=30"]) == 0

    assert_same_run("straight", "resumed")
    assert [found for found in findings("resumed") if found["severity"] != "info"] == []
    rows = lines("straight", "metrics.jsonl")
    assert rows[-1]["val/loss"] < rows[0]["loss"] - 2


def test_a_stored_run_that_read_json_lines_as_text_goes_on_so(tiny):
    Path("my.jsonl").write_text(TEXT, encoding="utf-8")
    assert text(tiny, "data.file=my.jsonl", "data.pairs=false", "run_dir=run", "max_steps=1") == 0
    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("  pairs: false\n", ""))
    assert "pairs:" not in stored.read_text() and main(["resume=run", "max_steps=2"]) == 0


def test_a_file_from_windows_gives_the_same_tokens(tiny):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_identical(*(read_blocks(Path(name), tiny[1], 32) for name in ("clean.txt", "windows.txt")))


@pytest.mark.parametrize(
    ("content", "argument", "phrase"),
    [
        (TEXT.encode("latin-1"), "seed=0", "not UTF-8"),
        (TEXT.encode("utf-16"), "seed=0", "not UTF-8"),
        (b"", "seed=0", "has 0 tokens"),
        (b"", "data.file=null", "needs data.file"),
        (b"", "data.file=other.txt", "other.txt"),
        (TEXT.encode(), "data.length=64", "32 positions"),
    ],
    ids=range(6),
)
def test_bad_input_names_the_cause(tiny, content, argument, phrase, capsys):
    Path("my.txt").write_bytes(content)
    assert text(tiny, argument) == 2
    assert phrase in capsys.readouterr().err.splitlines()[-1]
