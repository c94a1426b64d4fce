"""Paths in the home folder, and the recipe of a project that has been copied or moved."""

import shutil
from pathlib import Path

import pytest
from helpers import linear, lines

from trainkit.run import main

RECIPE = """
import torch

def build(cfg):
    model = torch.nn.Linear(2, 1)
    batches = [torch.ones(2, 2), torch.ones(2, 2) * {scale}]
    return dict(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        train_loader=batches,
        step_fn=lambda model, x: model(x).mean() * {weight} if x[0, 0] > 1 else model(x).mean(),
    )
"""
QUIET = ("verbose=0", "report=false")


def write_recipe(path, broken=False):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(RECIPE.format(scale=2, weight="torch.nan" if broken else 1))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def test_a_run_in_the_home_folder_from_python(home):
    linear(config={"run_dir": "~/run", "max_steps": 1}).fit()
    linear(config={"resume": Path("~/run"), "max_steps": 2}).fit()
    linear(config={"run_dir": "~/run", "resume": "auto", "max_steps": 3}).fit()
    assert (len(lines(home / "run", "metrics.jsonl")), Path("~").exists()) == (3, False)


@pytest.mark.slow
def test_paths_in_the_home_folder_from_a_file(home):
    write_recipe(home / "mine.py", broken=True)
    (home / "train.yaml").write_text("recipe: ~/mine.py\nrun_dir: '~/run'\n")
    (home / "replay.yaml").write_text("replay: ~/run\n")
    assert [main([f"config=~/{name}.yaml", *QUIET]) for name in ("train", "replay")] == [1, 1]
    assert main(["report", "~/run"]) == 0 and (home / "run/report.html").exists()


def test_a_run_in_a_folder_that_is_named_tilde_goes_on_there(home):
    linear(config={"run_dir": "./~/run", "max_steps": 1}).fit()
    linear(config={"run_dir": "~/run", "resume": "auto", "max_steps": 2}).fit()
    assert (len(lines("./~/run", "metrics.jsonl")), list(home.iterdir())) == (2, [])


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
@pytest.mark.parametrize(("recipe", "absolute"), [("mine.py", False), ("src/mine.py", False), ("src/mine.py", True)])
def test_a_copied_project_uses_its_own_recipe(transfer, recipe, absolute, tmp_path, monkeypatch):
    write_recipe(f"project/{recipe}", broken=True)
    monkeypatch.chdir("project")
    assert main([f"recipe={recipe}", f"run_dir={Path('runs/x').absolute() if absolute else 'runs/x'}", *QUIET]) == 1
    monkeypatch.chdir(tmp_path)
    transfer("project", "elsewhere/copy")
    assert main(["replay=elsewhere/copy/runs/x"]) == 1
    write_recipe(f"elsewhere/copy/{recipe}")
    monkeypatch.chdir("elsewhere/copy")
    assert [main(["replay=runs/x"]), main(["resume=runs/x/failures/step-2"])] == [0, 0]
    assert str(Path(recipe).absolute()) in Path("runs/x/config.yaml").read_text()


@pytest.mark.parametrize(("recipe", "namesake"), [("src/mine.py", "mine.py"), ("../lib/mine.py", "mine.py")])
def test_a_run_that_has_not_moved_keeps_its_recipe_beside_a_namesake(recipe, namesake, monkeypatch):
    write_recipe(f"project/{namesake}")
    write_recipe(f"project/{recipe}", broken=True)
    monkeypatch.chdir("project")
    assert main([f"recipe={recipe}", "run_dir=runs/x", *QUIET]) == 1
    write_recipe("runs/x/mine.py")
    assert main(["replay=runs/x"]) == 1


def test_a_run_that_is_copied_alone_keeps_its_recipe():
    write_recipe("project/mine.py", broken=True)
    assert main(["recipe=project/mine.py", "run_dir=project/runs/x", *QUIET]) == 1
    shutil.copytree("project/runs/x", "backup/x")
    assert main(["replay=backup/x"]) == 1
