"""scripts/gpu.py, as far as it can be tested with no GPU."""

import runpy
import sys
import time
from pathlib import Path

import pytest
import torch

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "scripts/gpu.py")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_says_that_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    assert SCRIPT["main"]() == 2 and "There is no GPU" in capsys.readouterr().err


def test_every_case_is_run_in_every_precision(tmp_path):
    jobs = SCRIPT["case_jobs"](tmp_path, list(SCRIPT["CASES"]))
    for precision in ("fp32", "tf32", "bf16"):
        names = [name for own, job in jobs if own == precision for name in job.arguments[3:]]
        assert sorted(names) == sorted(SCRIPT["CASES"]) and len(names) > 100


def test_what_was_stopped_does_not_pass(tmp_path):
    job = SCRIPT["Job"](tmp_path / "log", ["-c", "import time; time.sleep(100)"])
    job.run(time.monotonic() + 0.2)
    assert job.code is None and job.ending.startswith("OUT OF TIME")
    broken, correct = "relu_on_logits    0  preflight   1.1  a-code\n", "relu_on_logits    0  clean   1.1  \n"
    assert SCRIPT["score"](["relu_on_logits"], [broken, correct])[1]
    for outputs in ([broken], [correct], [broken, correct.replace("clean", "ALARM")]):
        assert not SCRIPT["score"](["relu_on_logits"], outputs)[1]
