"""Real processes for tests. They fork from a server that has imported torch, so they start at once."""

import atexit
import gc
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT = 180

_OURS = ["trainkit.debug_trainer", "trainkit.run", "trainkit.failure.guard", "trainkit.parallel.fsdp.strategy"]
_LIBRARIES = [
    "torch._dynamo",
    "pytest",
    "tensorboard.summary.writer.record_writer",
    "tensorboard.compat.proto.event_pb2",
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(_OURS + _LIBRARIES)


class Process:
    """Calls a module-level `function`. Its return value is the `result`; SystemExit gives the exit code."""

    def __init__(self, function, *arguments, env=None, stdin=""):
        self._files = Path(tempfile.mkdtemp(prefix=".process-", dir=Path.cwd()))
        (self._files / "in").write_text(stdin)
        source = (function.__code__.co_filename, function.__name__)
        self._process = _context.Process(target=_child, args=(source, arguments, env or {}, self._files))
        self._process.start()
        self.pid = self._process.pid
        atexit.register(self._process.kill)

    def wait(self):
        self._process.join(TIMEOUT)
        if self._process.is_alive():
            self._process.kill()
            raise TimeoutError(self.output)
        return self

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self._process.is_alive() or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    @property
    def code(self):
        return self._process.exitcode

    @property
    def output(self):
        """Both streams."""
        return (self._files / "out").read_text() if (self._files / "out").exists() else ""

    @property
    def result(self):
        assert self.code == 0, self.output
        return pickle.loads((self._files / "result").read_bytes())


def start_ranks(count, function, *arguments, env=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    return [
        Process(function, *arguments, env=shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {}))
        for rank in range(count)
    ]


def on_ranks(count, function, *arguments):
    """Each rank's return value."""
    return [process.wait().result for process in start_ranks(count, function, *arguments)]


def command_line(*arguments):
    from trainkit.run import main

    sys.exit(main([str(argument) for argument in arguments]))


def run(*arguments, **options):
    """`python -m trainkit.run ...`, finished."""
    return Process(command_line, *arguments, **options).wait()


def launch(count, *arguments):
    """The same on several ranks."""
    if count == 1:
        return [run(*arguments)]
    return [process.wait() for process in start_ranks(count, command_line, *arguments)]


def _child(source, arguments, env, files):
    gc.freeze()  # a collection would go through all that the server has imported, and so copy its pages
    os.environ.update({name: str(value) for name, value in env.items()})
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers, as in an ordinary process
    with (files / "out").open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    sys.stdin = (files / "in").open()
    try:
        result = runpy.run_path(source[0], run_name=Path(source[0]).stem)[source[1]](*arguments)
        (files / "result").write_bytes(pickle.dumps(result))
    finally:
        atexit._run_exitfuncs()
