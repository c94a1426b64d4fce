import os
import sys

from processes import Process

from trainkit.findings.console import logger, verbosity


def log_to_a_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, sys.stdout.fileno())
    with verbosity(1):
        logger.info("nobody reads this")
        logger.error("an error is still shown")
    return "went on"


def test_a_closed_pipe_neither_ends_a_run_nor_prints_a_traceback():
    process = Process(log_to_a_closed_pipe).wait()
    assert process.result == "went on"
    assert process.output == "an error is still shown\n"
