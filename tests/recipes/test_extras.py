"""Without its optional library a recipe says how to install it."""

import sys

import pytest

from trainkit import SettingsError
from trainkit.recipes.extras import require
from trainkit.run import main


@pytest.fixture
def without_libraries(monkeypatch):
    for library in ("transformers", "peft", "timm"):
        monkeypatch.setitem(sys.modules, library, None)  # Python's own way to make an import fail


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ("recipe=finetune", 'pip install "transformers>=5"'),
        ("recipe=text data.file=my.txt", 'pip install "transformers>=5"'),
        ("recipe=text data.file=my.txt model.lora=8", 'pip install "peft>=0.18"'),
    ],
)
def test_the_message_has_the_command(without_libraries, arguments, command, capsys):
    assert main(arguments.split()) == 2
    assert command in capsys.readouterr().err


def test_timm_comes_with_torchvision(without_libraries):
    with pytest.raises(SettingsError, match="pip install timm torchvision"):
        require("timm", "the model", extra="timm")


def test_help_needs_none_of_them(without_libraries, capsys):
    assert main(["--help"]) == 0
    assert {"recipe=finetune", "recipe=gan", "model.lora=null"} <= set(capsys.readouterr().out.split())
