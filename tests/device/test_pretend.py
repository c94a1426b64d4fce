"""The pretend accelerator is as strict as the other tests take it to be."""

import pytest
import torch
from device.indexing import WAYS, outcome
from device.pretend import ASSERTED, state
from device.running import DEVICE, on_the_device


@on_the_device
def test_it_refuses_what_a_gpu_refuses():
    there, here = torch.ones(3, device=DEVICE), torch.ones(3)
    for mistake in (
        there.numpy,
        there.double,
        lambda: there + here,
        lambda: torch.stack([there[0], here[0]]),
        lambda: here[0].add_(there[0]),
        lambda: here[there.long()],
        lambda: there.normal_(generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    assert (there * here[0])[here.long()].tolist() == [1, 1, 1]


@on_the_device
def test_it_counts_each_wait():
    x = torch.ones(3).to(DEVICE, non_blocking=True)
    (x * 2).sum()
    assert not state.waits
    waits = [x.tolist, x.cpu, x[0].item, x.nonzero, lambda: x[x > 0], lambda: x[[0]], lambda: torch.ones(1).to(DEVICE)]
    for wait in waits:
        state.waits.clear()
        wait()
        assert state.waits


@on_the_device
def test_a_bad_index_ruins_it():
    for way in WAYS:
        for late in (False, True):
            state.asserted, state.reports_late = False, late
            assert outcome(way, 3, DEVICE) == (torch.AcceleratorError, ASSERTED), (way, outcome(way, 3, "cpu"))
            with pytest.raises(torch.AcceleratorError):
                torch.ones(1, device=DEVICE)
