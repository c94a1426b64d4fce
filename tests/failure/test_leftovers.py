"""Explaining a failure keeps one step's memory alive at a time. scripts/memory.py measures that on a real model."""

import gc
import queue
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import linear

from trainkit import TrainingFailure
from trainkit.failure import leftovers


class Marker:
    pass


def failing(fault, markers, alive, **config):
    """A trainer whose step fails on sample 9. Each pass's graph holds a marker, until backward or its end."""

    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            context.marker = Marker()
            markers.add(context.marker)
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            del context.marker
            return gradient

    def step(model, batch):
        alive.put(len(markers))
        scores = Marked.apply(model(batch[0])).repeat(1, 2000)
        return hooked(scores, batch[0][:, :1] > 50).mean() + F.cross_entropy(scores, batch[1])

    hooked = torch.nn.Identity()  # torch keeps a hooked module's output in a closure
    hooked.forward = lambda scores, marked: scores
    hooked.register_forward_hook(lambda module, inputs, output: fault(*inputs))

    x = torch.randn(24, 4)
    x[9, 0] = 100
    return linear(x, step_fn=step, config=config)


FAULTS = {
    "log": lambda scores, marked: (scores.abs() * (1 - 2.0 * marked)).log(),
    "sqrt": lambda scores, marked: (scores.square() * ~marked).sqrt(),  # in backward
    "gather": lambda scores, marked: scores.gather(1, marked * 10_000),
}


@pytest.mark.parametrize("operation", FAULTS)
def test_no_graph_outlives_its_pass_and_the_operations_inputs_are_still_shown(operation, monkeypatch):
    monkeypatch.setattr(leftovers, "_WORTH_FREEING", 1000)
    alive = queue.SimpleQueue()
    trainer = failing(FAULTS[operation], weakref.WeakSet(), alive)
    gc.disable()
    try:
        with pytest.raises(TrainingFailure) as caught:
            trainer.fit()
        assert trainer.replay(trainer.run_dir).reproduced
    finally:
        gc.enable()
    [finding] = caught.value.findings
    assert finding.samples == [9] and finding.evidence["operation"] == operation
    assert "float32[4, 6000] from" in finding.evidence["inputs"]
    assert {alive.get() for _ in range(alive.qsize())} == {0}


def test_a_small_steps_variables_are_left_for_a_post_mortem():
    with pytest.raises(TrainingFailure) as caught:
        failing(FAULTS["gather"], weakref.WeakSet(), queue.SimpleQueue()).fit()
    trace = caught.value.__cause__.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    assert trace.tb_frame.f_locals["marked"].any()
