"""Graphs and memory that grow, a slow loader, and ranks that drift."""

import time
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import After, alarms, blobs, only_alarm, only_info, train
from processes import Process, on_ranks
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Babysitter


class Keeper:
    def __init__(self, kept, keep):
        self.kept, self.keep = kept, keep

    def __call__(self, model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        self.kept = self.keep(self.kept, loss)
        return loss


def appended(kept, value):
    kept.append(value)
    return kept


@pytest.mark.parametrize(
    ("kept", "keep"),
    [
        (0.0, lambda kept, loss: 0.9 * kept + 0.1 * loss),
        ([], appended),
        ([], lambda kept, loss: appended(kept, {"loss": loss, "size": 16})),
        ({}, lambda kept, loss: kept | {len(kept): loss}),
    ],
)
def test_the_holder_of_a_growing_graph_is_named(kept, keep):
    finding = only_alarm(train(100, step_fn=Keeper(kept, keep)), "graph-growing")
    assert finding.where == ["step_fn.kept"] and finding.step <= 3


def test_a_graph_that_starts_to_grow_late():
    step_fn = Keeper([], lambda kept, loss: kept)
    trainer = train(420, After(200, lambda run: setattr(step_fn, "keep", appended)), step_fn=step_fn)
    assert abs(only_alarm(trainer, "graph-growing").step - 201) <= 3


@pytest.mark.parametrize(
    ("kept", "keep"),
    [
        ([], lambda kept, loss: appended(kept, loss.detach())),
        (None, lambda kept, loss: loss),
        (deque(maxlen=500), appended),
        ([], lambda kept, loss: appended(kept[: len(kept) % 30], loss)),
    ],
)
def test_graphs_that_are_let_go(kept, keep):
    assert alarms(train(130, step_fn=Keeper(kept, keep))) == []


def hoard(most):
    keep = lambda kept, loss: appended(kept, torch.ones(1 << 20)) if len(kept) < most else kept  # noqa: E731
    return train(120, step_fn=Keeper([], keep))


def hoarding_findings(most):
    return hoard(most).findings


@pytest.mark.slow
def test_memory_that_grows_and_a_cache_that_fills():
    (finding,) = Process(hoarding_findings, 1000).wait().result
    assert (finding.code, finding.severity, finding.where) == ("memory-growing", "warning", ["step_fn.kept"])
    assert finding.step < 20
    assert Process(hoarding_findings, 40).wait().result == []


class Clock:
    """Time as the loop sees it, so that the verdict does not depend on how busy this machine is."""

    def __init__(self, monkeypatch, loading):
        self.now, self.loading = 0.0, loading
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def collate(self, samples):
        self.now += self.loading()
        return torch.utils.data.default_collate(samples)

    def train(self, computing):
        compute = After(range(100), lambda run: setattr(self, "now", self.now + computing))
        return train(60, compute, train_loader=DataLoader(TensorDataset(*blobs()), 16, collate_fn=self.collate))


def test_a_loader_that_starves_the_step(monkeypatch):
    assert "500 ms" in only_alarm(Clock(monkeypatch, lambda: 0.5).train(0.01), "loader-starves-step").message
    only_info(Clock(monkeypatch, lambda: 0.02).train(0.01), "loader-starves-step")


def test_tiny_models_slow_steps_and_hiccups_are_not_starved(monkeypatch):
    assert Clock(monkeypatch, lambda: 0.002).train(0.0001).findings == []
    assert Clock(monkeypatch, lambda: 0.5).train(2.0).findings == []
    waits = iter([0.0] * 25 + [60.0])
    assert Clock(monkeypatch, lambda: next(waits, 0.0)).train(0.01).findings == []


def three_runs():
    def nudge(run):
        run.model[2].weight.add_(0.01 * (torch.distributed.get_rank() == 2))

    leak = lambda kept, loss: appended(kept, loss) if torch.distributed.get_rank() == 1 else kept  # noqa: E731
    broken = Babysitter()
    sound = train(40, config={"run_dir": "sound"})
    drifting = train(80, After(35, nudge), step_fn=Keeper([], leak), config={"run_dir": "drifting"})
    if torch.distributed.get_rank() == 1:
        broken._measure = None
    return sound.findings, drifting.findings, train(40, watched=broken, config={"run_dir": "broken"}).findings


@pytest.mark.slow
def test_on_three_ranks():
    (sound, drifting, broken), second, third = on_ranks(3, three_runs)
    assert sound == broken == [] and second[:2] == ([], []) and third == ([], [], [])
    drift, graph = drifting
    assert (drift.code, drift.where) == ("ranks-drifted", ["2.weight"]) and "rank 2" in drift.message
    assert 25 <= drift.step <= 35
    assert graph.code == "graph-growing" and "rank 1" in graph.message
    assert [finding.code for finding in second[2]] == ["babysitter-stood-down"]
