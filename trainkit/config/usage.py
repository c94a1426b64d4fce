"""The text of `--help`. It is built without torch, so that it prints at once."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from trainkit.config import Config, flatten, recipe, settings
from trainkit.config.values import infer

_INTRODUCTION = """\
usage: python -m trainkit.run recipe=NAME|FILE.py [config=FILE.yaml] [key=value ...]
       python -m trainkit.run resume=RUN [resume_step=N] [key=value ...]
       python -m trainkit.run replay=RUN [refetch=true] [on_failure=pdb]
       python -m trainkit.run report RUN
       python -m trainkit.run explain=CODE

Exit codes: 0 done, 1 training failed, 2 bad settings or input files, 3 preflight found an error,
128 plus the signal after a stop on a signal. replay exits 1 if the step fails again, and else 0."""


def usage(own: recipe.Recipe | None = None) -> str:
    """Lists the trainer's settings, and those of each built-in recipe and of the user's `own`."""
    defaults = dict(flatten(Config().to_dict()))
    lines = [_INTRODUCTION, "", "Settings:"]
    lines += [_line(key, defaults[key], f.metadata["meaning"]) for key, (f, _) in settings.schema().items()]
    for found in dict.fromkeys([*recipe.built_in().values(), *([own] if own else [])]):
        lines += ["", f"recipe={found.name}  {_purpose(found)}".rstrip(), *_recipe_lines(found)]
    return "\n".join(lines)


def _purpose(found: recipe.Recipe) -> str:
    try:
        return (ast.get_docstring(ast.parse(found.source.read_bytes())) or "").partition("\n")[0]
    except SyntaxError:  # running it will show where
        return ""


def _recipe_lines(found: recipe.Recipe) -> Iterator[str]:
    """A setting's meaning is the comment after it in the YAML file."""
    text = found.defaults_file.read_text("utf-8", "replace") if found.defaults_file else ""
    for key, value in found.defaults().items():
        line = re.search(rf"^\s*{re.escape(key.rpartition('.')[2])}:(?:.*\s#\s*(.*))?", text, re.MULTILINE)
        text = text[line.end() :] if line else text  # two sections may have a key of the same name
        yield _line(key, infer(value), (line and line[1]) or "")


def _line(key: str, default: Any, meaning: str) -> str:
    setting = f"{key}={default if isinstance(default, str) else json.dumps(default)}"
    return f"  {setting:<26} {meaning}".rstrip()
