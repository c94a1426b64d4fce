"""Runs on a file system that lacks fsync and chmod, as a mounted object store may."""

import errno
import os
import stat
from pathlib import Path

import pytest
from helpers import assert_same_run, findings, linear, steps_saved, toy
from torch import nn

from trainkit import TrainingFailure


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize(("of_fsync", "of_chmod"), [(errno.EINVAL, errno.EPERM), (errno.ENOSYS, errno.ENOTSUP)])
def test_a_run_saves_and_resumes_without_fsync_and_chmod(monkeypatch, of_fsync, of_chmod):
    assert toy("run_dir=disk", "max_steps=6") == 0
    monkeypatch.setattr(os, "fsync", failing(of_fsync))
    monkeypatch.setattr(os, "chmod", failing(of_chmod))
    assert (toy("run_dir=store", "max_steps=3"), toy("resume=store", "max_steps=6")) == (0, 0)
    assert_same_run("disk", "store")


class Pretrained(nn.Linear):
    def save_pretrained(self, folder):
        Path(folder).mkdir()


def test_an_export_keeps_the_users_files_without_chmod(monkeypatch):
    linear(model=Pretrained(4, 3), config={"run_dir": "run", "export": "pretrained"}).fit()
    Path("run/export/tokenizer").mkdir()
    Path("run/export/tokenizer/vocab.txt").write_text("words")
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    linear(model=Pretrained(4, 3), config={"resume": "run", "epochs": 2}).fit()
    assert Path("run/export/tokenizer/vocab.txt").read_text() == "words"


def test_a_folder_may_refuse_to_be_synced(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EACCES)()

    monkeypatch.setattr(os, "fsync", fsync)
    assert (toy("run_dir=run", "max_steps=2"), steps_saved("run")) == (0, [2])


@pytest.mark.parametrize(
    ("call", "number"), [("fsync", errno.EIO), ("fsync", errno.ENOSPC), ("fsync", errno.EACCES), ("chmod", errno.EIO)]
)
def test_a_real_failure_is_still_one(monkeypatch, call, number):
    class Breaks:
        def on_step(self, run, metrics):
            if run.step == 3:
                monkeypatch.setattr(os, call, failing(number))

    trainer = linear(callbacks=[Breaks()], config={"run_dir": "run", "checkpoint.every": 2})
    with pytest.raises(TrainingFailure):
        trainer.fit()
    assert (findings("run")[-1]["code"], steps_saved("run")) == ("cannot-save", [2])
