"""The lock on a live run, and a checkpoint that replaces another of its step."""

import fcntl
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import linear
from processes import TIMEOUT, Process

from trainkit.storage import store
from trainkit.storage.checkpoints import Checkpoints
from trainkit.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow


def is_locked_for_the_release():
    with Path("run/.lock").open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def seen_from_outside():
    return RunFolder(Path("run")).is_live(), is_locked_for_the_release()


def test_the_lock_outlasts_a_backup():
    seen = []

    class Backup:
        def on_end(self, run):
            shutil.copytree(run.run_dir, "backup")
            seen.append(Process(seen_from_outside).wait().result)

    linear(callbacks=[Backup()], config={"run_dir": "run", "max_steps": 1}).fit()
    assert seen == [(True, True)] and seen_from_outside() == (False, False)
    assert not RunFolder(Path("backup")).is_live()


def test_a_run_that_the_release_has_locked_is_seen():
    Path("run").mkdir()
    with Path("run/.lock").open("wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert Process(seen_from_outside).wait().result == (True, True)


def leave_an_orphan():
    RunFolder(Path("run")).lock(new=True)
    if not os.fork():
        store.write_text(Path("orphan"), str(os.getpid()))
    time.sleep(TIMEOUT)


def test_a_worker_that_outlives_a_killed_run_does_not_hold_it():
    process = Process(leave_an_orphan)
    process.wait_for(Path("orphan").exists)
    try:
        assert RunFolder(Path("run")).is_live()
        os.kill(process.pid, signal.SIGKILL)
        assert not (process.wait() and RunFolder(Path("run")).is_live())
    finally:
        os.kill(int(Path("orphan").read_text()), signal.SIGKILL)


def save(due):
    checkpoints = Checkpoints(Path("run"))
    checkpoints.save({"step": 5, "validation_due": due}, 5, due, "", branch=0, keep=1)
    return checkpoints.path(5, 0)


def save_and_die_after(renames):
    rename, done = os.rename, []

    def rename_and_count(*arguments):
        done.append(rename(*arguments))
        if len(done) == renames:
            os.kill(os.getpid(), signal.SIGKILL)

    os.rename = rename_and_count
    save(due=False)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_checkpoint_from_before_its_validation_is_replaced_safely(renames):
    checkpoints = Checkpoints(Path("run"))
    (save(due=True) / "held").touch()
    assert Process(save_and_die_after, renames).wait().code == -signal.SIGKILL

    newest, damaged = checkpoints.newest_whole()
    assert (newest.step, store.read(newest.path)["validation_due"], damaged) == (5, False, [])
    path = save(due=False)
    assert [checkpoint.path for checkpoint in checkpoints.all()] == [path] and (path / "held").exists()
