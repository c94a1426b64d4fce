"""A user's callback can do all that the Babysitter does."""

from contextlib import contextmanager

import torch
from helpers import assert_identical, linear
from processes import on_ranks
from torch import nn


class Curious:
    def __init__(self):
        self.samples, self.reruns, self.peaks = [], [], []

    @contextmanager
    def hooked(self, layer):
        with layer.register_forward_hook(lambda module, args, output: self.peaks.append(output.max())):
            yield

    def on_step(self, run, metrics):
        own = [index for batch in run.batches for index in batch.indices]
        self.samples += sorted(index for share in run.gather(own) for index in share)
        self.reruns.append(run.rerun(self.hooked(run.model[0])))
        self.seen = run.world_size, run.resumable, run.load_seconds > 0, run.objects()["model"] is run.model


def train(*callbacks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    linear(model=model, callbacks=callbacks).fit()
    return model.state_dict()


def test_it_sees_the_batches_and_reruns_them_without_a_trace():
    curious = Curious()
    assert_identical(train(curious), train())
    assert curious.samples == list(range(24)) and curious.reruns == [True] * 6 and len(curious.peaks) == 6
    assert curious.seen == (1, True, True, True)


def curious_rank():
    train(curious := Curious())
    return curious.samples, curious.reruns, curious.seen


def test_on_two_ranks_it_gathers_and_does_not_rerun():
    assert on_ranks(2, curious_rank) == [(list(range(24)), [False] * 3, (2, True, True, True))] * 2
