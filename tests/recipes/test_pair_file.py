"""JSON Lines files of prompts and answers, as people save them."""

import json
from pathlib import Path

import pytest

from trainkit import SettingsError
from trainkit.recipes.pair_file import read_pairs

PAIRS = [("Où est le café?", "Là\u2028bas"), ("def f():", "    return 1\n")]
CLEAN = "".join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) + "\n" for p, a in PAIRS)


def read(content):
    Path("my.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return [(pair.prompt, pair.answer) for pair in read_pairs(Path("my.jsonl"))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\n"),
        CLEAN.rstrip("\n"),
        CLEAN.replace('?"', '? \\n"'),
        CLEAN.replace("{", '{"id": 7, "input": "", "output": null, '),
    ],
    ids=["clean", "bom", "crlf", "cr", "blank lines", "no final newline", "spaces after a prompt", "other fields"],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert read(content) == PAIRS


@pytest.mark.parametrize(
    "names", ["prompt completion", "prompt response", "instruction output", "Question Answer", "input output"]
)
def test_the_usual_names_of_the_fields(names):
    prompt, answer = names.split()
    assert read(CLEAN.replace("prompt", prompt).replace("answer", answer)) == PAIRS


def test_what_an_instruction_is_about_joins_the_prompt():
    assert read('{"instruction": "Add.", "input": "1 + 0.50", "output": 1.50}') == [("Add.\n1 + 0.50", "1.50")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "answer": "b"', "not valid JSON"),
        (b"{'prompt': 'a', 'answer': 'b'}", "double quotes"),
        (b'[{"prompt": "a", "answer": "b"}]', "a JSON array"),
        (b'{"messages": []}', r"no prompt.*\['messages'\]"),
        (b'{"prompt": "a", "answer": null}', "no answer"),
        (b'{"prompt": "a", "answer": " "}', '"answer" is empty'),
        (b'{"prompt": "a", "answer": ["b"]}', '"answer" must be text'),
        (b'{"prompt": "a", "answer": "b", "output": "c"}', 'both "answer" and "output"'),
        (b'{"prompt": "a", "answer": "\\ud83d"}', "half of a character"),
        ('{"prompt": "é", "answer": "b"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "a", "answer": "b"}'.encode("utf-16-le"), "not UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(SettingsError, match=rf"my\.jsonl, line 4: .*{cause}"):
        read(CLEAN.encode("utf-8-sig") + b"\n" + line)
