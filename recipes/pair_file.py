"""Reads a JSON Lines file of prompts and answers, as people have them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from trainkit import SettingsError

SUFFIXES = (".jsonl", ".ndjson", ".json")

_PROMPTS = ("prompt", "instruction", "question")
_ANSWERS = ("answer", "completion", "response", "output")
_DETAILS = ("input", "context")  # what an instruction is about, as in Alpaca and Dolly
_SHAPE = 'each line needs one whole object, such as {"prompt": "...", "answer": "..."}'


class Pair(NamedTuple):
    line: int
    prompt: str
    answer: str


def read_pairs(path: Path) -> list[Pair]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    pairs = []
    for number, line in enumerate(text.split("\n"), 1):  # splitlines would also break at U+2028, inside a string
        if line.strip():
            try:
                pairs.append(Pair(number, *_prompt_and_answer(_fields(line))))
            except ValueError as error:
                raise SettingsError(f"{path}, line {number}: {error}") from None
    if not pairs:
        raise SettingsError(f"{path} is empty; {_SHAPE}")
    return pairs


def _fields(line: str) -> dict[str, Any]:
    if "\0" in line:  # as UTF-16 has
        raise ValueError("not UTF-8 text, or has NUL bytes; save the file as UTF-8")
    if line.lstrip().startswith("["):
        raise ValueError(f"a JSON array, but {_SHAPE}")
    try:
        # A number is kept as it is spelt, so that an answer of 1.50 is not taught as 1.5.
        record = json.loads(line, parse_int=str, parse_float=str, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}: column {error.colno}); {_SHAPE}") from None
    if not isinstance(record, dict):
        raise ValueError(f"a lone value, but {_SHAPE}")
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def _prompt_and_answer(fields: dict[str, Any]) -> tuple[str, str]:
    details = [name for name in _DETAILS if fields.get(name)]
    if "input" in details and not any(name in fields for name in _PROMPTS):
        prompt = details.pop(0)
    else:
        prompt = _one_of(_PROMPTS, fields, "prompt")
    answer = _one_of(_ANSWERS, fields, "answer")
    for name in (prompt, answer, *details):
        if not isinstance(fields[name], str):
            raise ValueError(f'"{name}" must be text, not {json.dumps(fields[name]):.40}')
        if name not in details and not fields[name].strip():
            raise ValueError(f'"{name}" is empty')
        try:
            fields[name].encode()
        except UnicodeEncodeError as error:
            raise ValueError(f'"{name}" has half of a character, {error.object[error.start]!a}') from None
    return "\n".join(fields[name].rstrip() for name in (prompt, *details)).rstrip(), fields[answer]


def _one_of(names: tuple[str, ...], fields: dict[str, Any], role: str) -> str:
    found = [name for name in names if name in fields]
    if not found:
        raise ValueError(f"no {role}: the fields with a value are {list(fields)}; call one {' or '.join(names)}")
    if len(found) > 1:
        raise ValueError(f'both "{found[0]}" and "{found[1]}" could be the {role}; rename one')
    return found[0]
