"""Preflight on an unchanged training script: `python -m trainkit.check train.py`."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from trainkit.config import Config, settings
from trainkit.findings import SettingsError, listed, nearest, printable, registry

_BAD_INPUT = 2
_SETTING = re.compile(r"(--)?[A-Za-z_][\w.]*=")
# The trainer's other settings are about the training, which the script does in its own way.
_APPLY = ("run_dir", "checks.strict", "checks.ignore", "checks.budget", "report", "verbose", "seed", "explain")

_HELP = """\
usage: python -m trainkit.check [key=value ...] train.py [the script's own arguments]
       python -m trainkit.check [key=value ...] -m module [its arguments]

Runs an unchanged training script for a few steps, with each update undone. It then rebuilds the step from the
script's own lines, proves that this gives the script's losses, runs preflight on it, and reports the bugs of the loop.

Exit codes: 0 no error was found, 3 one was, or the script crashes, 2 the script could not be checked.

Settings:
{settings}

Files: what the script writes over, removes or renames through Python, torch or safetensors is left as it was. New
files that it makes before the model first runs stay, as downloads do. Weights & Biases and MLflow start no run.
This is no sandbox. It cannot stop a subprocess, an upload or any other use of the network, or compiled code that
opens files by itself, as h5py, sqlite3 and OpenCV do. Check only a script that you would also run."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns only if the script is not started. Otherwise it ends the process."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    own = list(itertools.takewhile(lambda word: _SETTING.match(word) and not os.path.isfile(word), arguments))
    try:
        return _run(own, arguments[len(own) :])
    except SettingsError as error:
        print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return _BAD_INPUT


def _run(own: list[str], command: list[str]) -> int:
    if not (own or command) or command[:1] in (["--help"], ["-h"]):
        lines = (f"  {key:<15} {settings.schema()[key][0].metadata['meaning']}" for key in _APPLY[1:])
        first = f"  {'run_dir':<15} keep findings.jsonl and report.html in this folder"
        print(_HELP.format(settings="\n".join([first, *lines])))
        return 0 if command else _BAD_INPUT
    config = _configure(own)
    if config.explain is not None:
        print(registry.explain(config.explain))
        return 0
    is_module = command[:1] == ["-m"]
    if len(command) <= is_module:
        raise SettingsError("name the script to check, as in: python -m trainkit.check train.py")
    name, *rest = command[is_module:]
    if not is_module:
        _require_file(name)
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise SettingsError("a check runs in one process; start it with python, and not with a launcher")
    # Imported here, so that --help and a mistake do not wait for torch.
    from trainkit.attach.script.launch import Script
    from trainkit.attach.script.session import Session

    return Session(Script(name, rest, is_module), config).run()


def _configure(own: list[str]) -> Config:
    given = settings.from_arguments(own)
    settings.resolve(given)  # for its errors
    if others := [key for key in given if key not in _APPLY]:
        print(f"warning: a check leaves {printable(listed(others))} for the script to decide", file=sys.stderr)
    config = settings.resolve({key: value for key, value in given.items() if key in _APPLY})
    config.seed = config.seed or 0
    return config


def _require_file(name: str) -> None:
    if name.startswith("-"):
        raise SettingsError(f"{name} is no setting of the form key=value; the script's own arguments go after its name")
    if name.endswith(".ipynb"):
        raise SettingsError(f"{name} is a notebook; export it as a script, or call DebugTrainer in it")
    if not os.path.isfile(name):
        neighbours = [str(file) for file in Path(name).parent.glob("*.py")]
        raise SettingsError(f"the script {name} does not exist{f'; {nearest(name, neighbours)}' if neighbours else ''}")


if __name__ == "__main__":
    sys.exit(main())
