"""The source stays small enough to read."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

from processes import TIMEOUT

ROOT = Path(__file__).parents[1]
SIZE = runpy.run_path(ROOT / "scripts/size.py")


def test_importing_the_trainer_loads_no_checks_reports_or_plotting():
    command = [sys.executable, "-c", "import sys, trainkit.trainer; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True).stdout.split()
    ours = ("checks", "preflight", "babysitter", "failure", "report", "tools")
    heavy = (*(f"trainkit.{package}" for package in ours), "matplotlib", "jinja2", "PIL")
    assert "trainkit.loop" in loaded and [name for name in loaded if name.startswith(heavy)] == []


def test_a_healthy_step_passes_through_little_code():
    # The first step's progress line and a flush by the clock add a file or two on a slow machine.
    rare = {"tensorboard.py", "console.py"}
    files = {path for path in SIZE["on_a_healthy_step"]() if path.name not in rare}
    assert ROOT / "trainkit/engine/step.py" in files and SIZE["lines"](files) <= 900


def test_the_babysitter_uses_only_the_public_run():
    source = "".join(path.read_text() for path in ROOT.glob("trainkit/babysitter/*.py"))
    assert "run.step" in source and re.findall(r"\brun\._\w+", source) == []
