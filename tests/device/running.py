"""Runs a test, or a command line, in a process of its own that has the pretend accelerator."""

import functools
import runpy
from pathlib import Path

import torch
from device import pretend
from processes import Process, command_line

DEVICE = f"{pretend.NAME}:0"


def start(function, *arguments, **state):
    """Calls a module-level function there, and returns the finished process. `state` is for `pretend.State`."""
    return Process(_call, function.__code__.co_filename, function.__name__, arguments, {}, state).wait()


def run(*arguments, **state):
    """`python -m trainkit.run ...`, finished."""
    return start(command_line, *arguments, **state)


def on_the_device(test):
    """Makes the test's body run there, with no float64, as on MPS."""

    @functools.wraps(test)
    def outside(**parameters):
        if pretend.state.libraries:
            return test(**parameters)
        source = test.__code__.co_filename, test.__name__
        process = Process(_call, *source, (), parameters, {"has_float64": False}).wait()
        assert process.code == 0, process.output
        return None

    return outside


def _call(file, name, arguments, keywords, state):
    pretend.install()
    vars(pretend.state).update(state)
    torch.manual_seed(0)
    return runpy.run_path(file, run_name=Path(file).stem)[name](*arguments, **keywords)
