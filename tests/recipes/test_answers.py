"""The text recipe on prompts and answers, and with LoRA, on a tiny GPT-2. scripts/pretrained.py runs real ones."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_run, findings, lines, weights
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from trainkit import SettingsError
from trainkit.recipes.answers import IGNORED, encode, exact_match, pad, read_splits
from trainkit.recipes.pair_file import Pair
from trainkit.run import main

pytestmark = pytest.mark.slow

END = "<end>"


def make_tokenizer(merges=(), template=None):
    """By bytes, and with no pad token."""
    from transformers import PreTrainedTokenizerFast

    tokens = [END, "<start>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if template:
        inner.post_processor = processors.TemplateProcessing(template, special_tokens=[(END, 0), ("<start>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END)


@pytest.fixture
def tiny():
    from transformers import GPT2Config, GPT2LMHeadModel

    (tokenizer := make_tokenizer()).save_pretrained("tiny")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=258, n_positions=32, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    write((f"is {n} odd", "yes" if n % 2 else "no") for n in range(200))
    return tokenizer


def write(pairs):
    Path("my.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in pairs))
    return Path("my.jsonl")


def text(*arguments):
    settings = "recipe=text model.name=tiny data.file=my.jsonl data.length=32 optim.lr=3e-3 report=false verbose=0"
    return main([*settings.split(), *arguments])


def scored(sample, tokenizer):
    """The tokens that are only read, and those that are scored."""
    ids, asked = sample["input_ids"], sample["labels"] == IGNORED
    assert_identical(sample["labels"][~asked], ids[~asked])
    return [tokenizer.convert_ids_to_tokens(part.tolist()) for part in (ids[asked], ids[~asked])]


def test_lora_learns_with_small_checkpoints_and_resumes_exactly_from_another_folder(tiny):
    assert text("model.lora=2", "run_dir=straight", "max_steps=20") == 0
    assert text("model.lora=2", "run_dir=resumed", "max_steps=7", "debug=true") == 0
    os.chdir("tiny")
    assert main(["resume=../resumed", "max_steps=20"]) == 0
    os.chdir("..")

    assert_same_run("straight", "resumed")
    alarms = {found["code"] for found in findings("resumed") if found["severity"] != "info"}
    assert alarms <= {"frozen-at-init"}  # which is true of this base
    assert lines("straight", "metrics.jsonl")[-1]["val/loss"] < lines("straight", "metrics.jsonl")[0]["loss"] - 0.3
    saved = [load_file(file) for file in Path("straight/checkpoints/step-00000020").glob("*.safetensors")]
    base = load_file("tiny/model.safetensors")
    assert 0 < sum(t.nbytes for file in saved for t in file.values()) < sum(t.nbytes for t in base.values()) / 4


@pytest.mark.parametrize("lora", ["2", "null"])
def test_the_export_loads_with_its_tokenizer_to_the_same_outputs(tiny, lora):
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert text(f"model.lora={lora}", "run_dir=run", "max_steps=5", "export=pretrained") == 0
    inputs = AutoTokenizer.from_pretrained("run/export")("is 3 odd\n", return_tensors="pt")
    trained = AutoModelForCausalLM.from_pretrained(Path("tiny").absolute())
    before = trained(**inputs).logits
    if lora != "null":
        trained = peft.get_peft_model(trained, peft.LoraConfig.from_pretrained("run/export"))
    trained.load_state_dict(weights("run"))
    os.chdir("run")
    loaded = (AutoModelForCausalLM if lora == "null" else peft.AutoPeftModelForCausalLM).from_pretrained("export")

    assert Path("export/model.safetensors").exists() == (lora == "null")
    assert_identical(loaded(**inputs).logits, trained.eval()(**inputs).logits)
    assert not torch.allclose(loaded(**inputs).logits, before)


def test_validation_does_not_depend_on_the_padding(tiny):
    for size in (1, 7):
        assert text(f"run_dir={size}", f"data.batch_size={size}", "max_steps=1", "optim.lr=1e-30") == 0
    alone, padded = (lines(run, "metrics.jsonl")[-1] for run in "17")
    assert padded["val/loss"] == pytest.approx(alone["val/loss"], rel=1e-5)
    assert padded["val/exact_match"] == alone["val/exact_match"] == 0


@pytest.mark.parametrize(
    ("options", "prompt", "answer"),
    [
        ({}, ["q", "Ċ"], ["a", "b", END]),
        ({"merges": [("Ċ", "a")]}, ["q", "Ċ"], ["a", "b", END]),
        ({"template": f"<start> $A {END}"}, ["<start>", "q", "Ċ"], ["a", "b", END]),
    ],
    ids=["plain", "a token spans the two", "adds its own tokens"],
)
def test_only_the_answer_and_one_end_token_are_scored(options, prompt, answer):
    tokenizer = make_tokenizer(**options)
    assert scored(encode(Pair(1, "q", "ab"), tokenizer), tokenizer) == [prompt, answer]


def test_padding_with_the_end_token_leaves_the_real_one_scored():
    batch = pad([encode(Pair(1, "q", answer), make_tokenizer()) for answer in ("a", "abc")], token=0)
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]
    assert batch["labels"][0, 3:].tolist() == [0, IGNORED, IGNORED]


def test_one_wrong_token_spoils_an_answer():
    target = torch.tensor([[IGNORED, 5, 0], [IGNORED, 5, 0]])
    assert exact_match(torch.tensor([[9, 5, 0], [9, 5, 5]]), target) == 0.5


def test_a_repeated_prompt_is_never_on_both_sides():
    tokenizer = make_tokenizer()
    splits = read_splits(write((f"q{n % 40}", f"a{n}") for n in range(120)), tokenizer, 32)
    train, val = ({"".join(scored(sample, tokenizer)[0]) for sample in split} for split in splits)
    assert (len(train), len(val), len(train | val)) == (38, 2, 40)


def test_a_sample_that_is_too_long_is_left_out_and_named(caplog):
    path = write([("q" * 40, "a"), ("q", "a" * 50), *((f"q{n}", "a") for n in range(3))])
    assert sum(map(len, read_splits(path, make_tokenizer(), 32))) == 3
    assert "2 of 5 samples" in caplog.text and "data.length=53 holds them all" in caplog.text
    with pytest.raises(SettingsError, match=r"5 of 5 samples .*data\.length=53"):
        read_splits(path, make_tokenizer(), 4)


@pytest.mark.parametrize(("count", "phrase"), [(0, "is empty"), (3, "too few different prompts")])
def test_too_few_prompts(count, phrase):
    with pytest.raises(SettingsError, match=phrase):
        read_splits(write([("q", "a")] * count), make_tokenizer(), 32)


@pytest.mark.parametrize("rank", ["0", "true", "1.5"])
def test_a_bad_rank_is_refused_by_name(tiny, rank, capsys):
    assert text(f"model.lora={rank}") == 2
    assert "model.lora" in capsys.readouterr().err.splitlines()[-1]
