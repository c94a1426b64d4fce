"""These skip without CUDA. docs/clusters.md says where they have been run."""

import warnings

import pytest
import torch
from device.indexing import WAYS, outcome
from helpers import RECIPE, assert_same_run, findings, linear, toy
from processes import Process, run

from trainkit.engine import checked_ranges

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_resume_and_debug_are_exact(precision):
    program = [f"precision={precision}", "deterministic=true"]
    assert toy(*program, "run_dir=straight") == 0
    assert toy(*program, "run_dir=resumed", "max_steps=7", "debug=true") == 0
    assert toy("resume=resumed", "epochs=2") == 0
    assert_same_run("straight", "resumed")


@pytest.mark.parametrize(("fault", "code"), [("nan", "non-finite-sample"), ("label", "label-out-of-range")])
def test_a_failure_is_named_and_replays_there_and_on_the_cpu(fault, code):
    assert run(RECIPE, "run_dir=run", f"data.fault={fault}").code != 0
    assert [(found["code"], found["samples"]) for found in findings("run", "error")] == [(code, [37])]
    for env in ({}, {"CUDA_VISIBLE_DEVICES": ""}):
        replayed = run("replay=run", env=env)
        assert (replayed.code, f"error[{code}]" in replayed.output) == (1, True)


def checked_kernels():
    with checked_ranges(torch.device("cuda")):
        errors = {way: outcome(way, 3, "cuda") for way in WAYS}
    return errors, torch.ones(2, device="cuda").sum().item()


def test_a_bad_index_is_caught_before_its_kernel():
    errors, afterwards = Process(checked_kernels).wait().result
    assert afterwards == 2 and all(kind in (IndexError, RuntimeError) for kind, _ in errors.values()), errors


def test_the_main_job_runs_with_deterministic_kernels():
    finished = run("recipe=shapes", "debug=true", "deterministic=true", "max_steps=100", "run_dir=run")
    assert finished.code == 0 and not findings("run", "warning"), finished.output


def test_a_step_synchronises_with_the_host_once():
    counts = []

    class Counter:
        def on_step(self, run, metrics):
            counts.append(sum("synchroniz" in str(warning.message) for warning in caught))

    trainer = linear(callbacks=[Counter()], config={"clip_norm": 0.01})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.fit()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert counts[-1] - counts[-2] == 1
