"""What pip installs, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import TIMEOUT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SHIPPED = {"trainkit": "trainkit", "recipes": "trainkit/recipes", "configs": "trainkit/configs"}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_wheel_has_every_file_and_runs_the_main_job(tmp_path):
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, Path("source", folder), ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    expected = {Path(place, file) for folder, place in SHIPPED.items() for file in files(Path("source", folder))}

    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./source")
    assert expected - files(Path("site")) == set()

    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", "import trainkit.recipes as r; print(r.__path__[0])", **installed).startswith(str(tmp_path))
    output = python("-m", "trainkit.run", "recipe=shapes", "debug=true", "max_steps=2", "run_dir=run", **installed)
    assert "overfit sweep" in output
    assert Path("run/report.html").exists()
