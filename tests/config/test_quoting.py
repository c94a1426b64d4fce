"""A setting without a declared type is a number if it looks like one, and text if it is in quotes."""

from pathlib import Path

import pytest

from trainkit.config import settings


def from_both(text):
    """The settings from the command line, and from a file."""
    Path("mine.yaml").write_text(f"data:\n  id: {text}\n")
    return [settings.from_arguments([f"data.id={text}"]), settings.from_file(Path("mine.yaml"))]


@pytest.mark.parametrize("recipe", [{}, {"data.id": None}])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("007", 7),
        ("1.10", 1.1),
        ("'007'", "007"),
        ('"1.10"', "1.10"),
        ("'1e3'", "1e3"),
        ("'true'", "true"),
        ("'null'", "null"),
        ("''", ""),
        ("'[1]'", "[1]"),
        ("\"'007'\"", "'007'"),
        ("['007', 8]", ["007", 8]),
        ("it's", "it's"),
    ],
)
def test_quotes_keep_the_text_also_on_resume(text, value, recipe):
    for given in from_both(text):
        config = settings.resolve(given, recipe=recipe)
        Path("config.yaml").write_text(settings.to_yaml(config))
        resumed = settings.resolve({}, saved=settings.from_saved(Path()), recipe=recipe)
        assert repr(config.data.id) == repr(resumed.data.id) == repr(value)


def test_a_setting_that_is_declared_as_text_needs_no_quotes_and_takes_them():
    for given in (*from_both("007"), *from_both("'007'")):
        assert settings.resolve(given, recipe={"data.id": "001"}).data.id == "007"


def test_quoted_text_stays_text_where_it_is_filled_in(monkeypatch):
    monkeypatch.setenv("VERSION", "1.10")
    others = settings.from_arguments(["run_dir=runs/${data.id}", "data.same=${data.id}", "data.v='${oc.env:VERSION}'"])
    for given in from_both("'007'"):
        config = settings.resolve(given | others)
        assert (config.run_dir, config.data.same, config.data.v) == ("runs/007", "007", "1.10")
