"""These skip without CUDA. docs/clusters.md says where they have been run."""

import warnings

import pytest
import torch
from helpers import RECIPE, assert_same_run, findings, linear, toy
from processes import run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_resume_and_debug_are_exact(precision):
    program = [f"precision={precision}", "deterministic=true"]
    assert toy(*program, "run_dir=straight") == 0
    assert toy(*program, "run_dir=resumed", "max_steps=7", "debug=true") == 0
    assert toy("resume=resumed", "epochs=2") == 0
    assert_same_run("straight", "resumed")


@pytest.mark.parametrize(("fault", "code"), [("nan", "non-finite-sample"), ("label", "label-out-of-range")])
def test_a_failure_on_the_gpu_replays_on_the_cpu(fault, code):
    assert run(RECIPE, "run_dir=run", f"data.fault={fault}").code != 0
    assert findings("run", "error")
    replayed = run("replay=run", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (replayed.code, f"error[{code}]" in replayed.output) == (1, True)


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
