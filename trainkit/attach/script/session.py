"""One check, from the script's start to the exit code: record, rebuild, prove, run preflight, and report."""

import os
import shutil
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, NoReturn

import torch

from trainkit.analysis.places import is_scripts
from trainkit.attach.frameworks import find_trainer
from trainkit.attach.observer import Observer
from trainkit.attach.script import plan, processes
from trainkit.attach.script.examination import Ending, Examination
from trainkit.attach.script.files import FileGuard
from trainkit.attach.script.launch import Script
from trainkit.attach.script.output import Output
from trainkit.attach.script.overlay import Overlay
from trainkit.attach.script.recording import DEVICE_TYPES, Recording
from trainkit.attach.script.rounds import Pass
from trainkit.attach.script.trackers import silence_trackers
from trainkit.attach.script.trainers import FrameworkRun
from trainkit.config import Config
from trainkit.findings import Finding, SettingsError, first_line, load, printable

_NOT_CHECKED, _ERROR_FOUND, _INTERRUPTED = 2, 3, 130


class Session:
    """It ends the process from wherever the script is, so that no `finally` or `atexit` of the script's runs."""

    def __init__(self, script: Script, config: Config) -> None:
        self._script, self._config, self._output = script, config, Output(config)
        self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="trainkit-"))
        self._guard = FileGuard(Overlay(self._scratch))
        self._recording = Recording(config.checks.budget, self._on_model, self._stop)
        self._recording.on_pass = self._on_pass
        self._loop_findings: list[Finding] = []
        self._observer = Observer(report=self._loop_findings.append, brief=True)
        self._framework: FrameworkRun | None = None
        self._hooks, self._pid, self._streams = ExitStack(), os.getpid(), (sys.stdout, sys.stderr)

    def run(self) -> NoReturn:
        load()  # now, before the script's folder can hide a module that a check imports
        tempfile.tempdir, sys.dont_write_bytecode = self._scratch, True
        os.environ["MPLBACKEND"] = "agg"  # a window would wait to be closed
        silence_trackers(self._scratch)
        processes.forbid_ranks(lambda reason: self._end(Ending(refusal=reason)))
        torch.compiler.set_stance("force_eager")
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._guard.install()
        self._hooks.enter_context(self._observer)
        self._hooks.enter_context(self._recording.listening())
        try:
            self._script.run()
        except SystemExit as leaving:
            cause = leaving.__context__ if leaving.code and isinstance(leaving.__context__, Exception) else None
            self._end(Ending(cause if not _is_usage_error(leaving) else None, exit=leaving.code, is_complete=True))
        except KeyboardInterrupt:
            self._exit(_INTERRUPTED)
        except Exception as error:
            self._end(Ending(error))
        self._end(Ending(is_complete=True))

    def _on_model(self) -> None:
        if self._guard.overlay.keeps_new:
            self._guard.begin_training()

    def _on_pass(self, made: Pass, frames: list[FrameType]) -> None:
        if len(self._recording.passes) == 1:
            self._observer.epochs = plan.planned_epochs(made.spots)
            if (trainer := find_trainer(frames)) is not None:
                self._framework = FrameworkRun(trainer, self._recording)
        if self._framework is not None:
            self._framework.on_pass(frames)

    def _stop(self, error: Exception | None) -> NoReturn:
        self._end(Ending(error, is_complete=self._recording.lines.has_left))

    def _end(self, ending: Ending) -> NoReturn:
        if os.getpid() != self._pid:
            os._exit(1)
        code = _NOT_CHECKED
        try:
            self._recording.lines.close()
            _leave_contexts()
            self._recording.depth += 1
            self._recording.updates.undo_by_hand()
            self._observer.finish()
            self._hooks.close()
            sys.stdout, sys.stderr = self._streams  # the script may have sent them to a log
            code = self._report(ending)
        except KeyboardInterrupt:
            code = _INTERRUPTED
        except SettingsError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
        except BaseException as error:
            traceback.print_exc()
            print(f"error: the check itself failed, with {printable(first_line(error))}", file=sys.stderr)
        self._exit(code)

    def _report(self, ending: Ending) -> int:
        if isinstance(ending.error, SettingsError) and not _was_in_script(ending.error):
            raise ending.error
        with self._output.printing():
            examination = Examination(self._recording, self._framework, self._config, self._output.keep_samples)
            report = examination.run(ending, self._observer, self._loop_findings, self._guard.overlay.moved)
            self._guard.close()
            self._output.finish(report, examination.unreached, self._guard.overlay)
        return _ERROR_FOUND if not report.ok else _NOT_CHECKED if examination.refusal else 0

    def _exit(self, code: int) -> NoReturn:
        with suppress(Exception):
            processes.end_workers()
        self._guard.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        for stream in self._streams:
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(code)


def _leave_contexts() -> None:
    """The script was stopped inside its `with` blocks, which will never end."""
    core: Any = torch._C
    core._set_torch_function_state(core._TorchFunctionState.ENABLED)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for kind in DEVICE_TYPES:
        torch.set_autocast_enabled(kind, False)
    while torch.autocast_decrement_nesting() >= 0:
        pass
    torch.autocast_increment_nesting()
    torch.clear_autocast_cache()
    torch.set_grad_enabled(True)


def _is_usage_error(leaving: SystemExit) -> bool:
    """argparse exits while it handles an error of its own."""
    return type(leaving.__context__).__module__.startswith(("argparse", "click", "typer", "jsonargparse"))


def _was_in_script(error: Exception) -> bool:
    return any(is_scripts(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
