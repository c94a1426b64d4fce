import subprocess
import sys
from pathlib import Path

import pytest
from helpers import RECIPE, lines, toy
from hypothesis import given, strategies as st

from trainkit import Config
from trainkit.config import flatten, settings
from trainkit.run import main


def resolved(*arguments):
    recipe = {"optim.lr": 0.1, "data.name": "a", "data.sizes": [1], "data.root": None}
    return dict(flatten(settings.resolve(settings.from_arguments(arguments), recipe=recipe).to_dict()))


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("debug=True", True),
        ("debug=no", False),
        ("debug=only", "only"),
        ("precision=no", "no"),
        ("precision=BF16", "bf16"),
        ("max_steps=1e5", 100_000),
        ("max_steps=1_000", 1000),
        ("seed=010", 10),
        ("clip_norm=None", None),
        ("optim.lr=1e-3", 0.001),
        ("optim.lr=1", 1.0),
        ("data.name=007", "007"),
        ("run_dir=2024", "2024"),
        ("skip_samples=[1, 2]", [1, 2]),
        ("skip_samples=3", [3]),
        ("verbose=false", 0),
        ("--epochs=3", 3),
    ],
)
def test_values_mean_what_people_mean(argument, value):
    found = resolved(argument)[argument.partition("=")[0].lstrip("-")]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([RECIPE, "max_step=5"], "did you mean max_steps?"),
        ([RECIPE, "lr=5"], "did you mean optim.lr?"),
        ([RECIPE, "data.batchsize=5"], "did you mean data.batch_size?"),
        ([RECIPE, "max_steps=1.5"], "expected a whole number"),
        ([RECIPE, "accumulate=0"], "expected 1 or more"),
        ([RECIPE, "optim.lr=fast"], "expected a number"),
        ([RECIPE, "precision=bf17"], "did you mean bf16?"),
        ([RECIPE, "debug"], "did you mean debug=VALUE?"),
        ([RECIPE, "resume_step=3"], "needs resume"),
        ([RECIPE, "skip_samples=[100]"], "has 100 samples"),
        ([RECIPE, "config=missing.yaml"], "cannot read missing.yaml"),
        (["recipe=shape"], "did you mean shapes?"),
        (["recipie=shapes"], "did you mean recipe?"),
        (["recipe=mine.py"], "mine.py does not exist"),
        (["debug=true"], "name a recipe"),
        (["resume=nowhere"], "does not exist"),
        (["replay=."], "holds no failure"),
    ],
)
def test_bad_input_gives_one_line(arguments, phrase, capsys):
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert phrase in line


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max_steps: [1\n", "is not valid YAML"),
        ("optim:\n\tlr: 1\n", "line 2"),
        ("epochs: 1\nepochs: 2\n", "epochs is set twice"),
        ("epochs=1\n", "key: value"),
        ("optim:\n  rate: 1\n", "did you mean optim.lr?"),
        ("epochs: !!python/object/apply:os.getcwd []\n", "is not valid YAML"),
    ],
)
def test_a_broken_settings_file_gives_one_line(text, phrase, capsys):
    Path("mine.yaml").write_text(text)
    assert main([RECIPE, "config=mine.yaml"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert phrase in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_lies_under_the_arguments(encoding):
    text = "# café\r\nprecision: no\r\nmax_steps: 9\r\nchecks:\r\noptim:\r\n  lr: 1e-3\r\nrun_dir: r${max_steps}\r\n"
    Path("mine.yaml").write_bytes(text.encode(encoding))
    assert toy("config=mine.yaml", "max_steps=2") == 0
    assert [(row["step"], round(row["lr"], 6)) for row in lines("r2", "metrics.jsonl")] == [
        (1, 1e-3),
        (2, 1e-3),
    ]


@given(st.text(), st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**15), 10**15) | st.none())
def test_saved_settings_read_back_unchanged(tmp_path, text, number):
    config = settings.from_python({"data": {"text": text, "number": number, "both": [text, number]}})
    (tmp_path / "config.yaml").write_text(settings.to_yaml(config), encoding="utf-8")
    assert settings.resolve(settings.from_saved(tmp_path)) == config


def test_a_new_run_never_overwrites_an_old_one(capsys):
    assert [toy("max_steps=1"), toy("max_steps=1")] == [0, 0]
    first, _ = sorted(Path("runs").iterdir())
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}

    assert toy(f"run_dir={first}") == 2
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("", "no function build(cfg)"),
        ("def build(cfg): return None", "must return a dict"),
        ("def build(cfg): return {'optimiser': 1}", "did you mean optimizer?"),
        ("def build(cfg): return {'model': cfg.model.width}", "no setting 'width'"),
        ("def build(cfg): open('gone.csv')", "gone.csv"),
    ],
)
def test_a_broken_recipe_is_bad_input(source, phrase, capsys):
    Path("broken_recipe.py").write_text(source)
    assert main(["recipe=broken_recipe.py"]) == 2
    assert phrase in capsys.readouterr().err.splitlines()[-1]


def test_help_lists_every_key_and_loads_nothing_heavy():
    code = "import sys, trainkit.run as r; r.main(['--help']); print(*sys.modules)"
    *text, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    keys = {line.split()[0] for line in text if line.strip()}
    assert {key for key, _ in flatten(Config().to_dict())} <= {key.partition("=")[0] for key in keys}
    assert {"recipe=shapes", "recipe=text", "data.batch_size=32", "accumulate=1"} <= keys
    assert not {"torch", "matplotlib", "tensorboard"} & set(modules.split())
