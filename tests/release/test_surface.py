"""A program written against the release keeps working. surface.json may gain entries, and never loses one."""

import json
import os
import signal
from pathlib import Path

import pytest
from helpers import RECIPE, toy
from processes import Process, command_line
from release import surface

from trainkit import Config
from trainkit.config import flatten
from trainkit.findings.registry import load

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def assert_still_accepts(released, today):
    """Every call that worked: the same parameters in the same places, and only optional ones after them."""
    for name, parameters in released.items():
        assert name in today
        now = today[name]
        # One that was required may have become optional.
        pairs = zip(parameters, now, strict=False)
        kept = [old and new and [*new[:2], "required" if old[2] == "required" else new[2]] for old, new in pairs]
        assert kept == parameters, name
        assert all(new is None or new[2] != "required" for new in now[len(parameters) :]), name


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures(name):
    assert_still_accepts(RELEASED["signatures"][name], surface.signatures()[name])


def test_results():
    today = surface.results()
    for name, members in RELEASED["results"].items():
        assert_still_accepts(members, today[name])


def test_settings_and_their_defaults():
    today = dict(flatten(Config().to_dict()))
    assert {key: today[key] for key in RELEASED["settings"]} == RELEASED["settings"]


def test_finding_codes():
    assert set(RELEASED["codes"]) <= set(load())


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (0, []),
        (1, ["data.fault=nan", "data.faulty=5"]),
        (2, ["max_step=1"]),
        (3, ["data.fault=nan", "data.faulty=5", "debug=only"]),
    ],
)
def test_exit_codes(code, arguments):
    assert toy("report=false", *arguments) == code


def test_the_exit_code_after_a_signal():
    process = Process(command_line, RECIPE, "run_dir=run", "max_steps=1e6", "checkpoint.every=5")
    process.wait_for(lambda: any(Path("run/checkpoints").glob("step-*")))
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait().code == 128 + signal.SIGTERM
