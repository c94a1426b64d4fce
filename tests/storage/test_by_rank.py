"""State that differs by rank, or that takes all ranks to read."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import assert_identical, linear
from processes import on_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from trainkit import DebugTrainer, SettingsError, Trainer, TrainingFailure
from trainkit.parallel.ranks import join

pytestmark = pytest.mark.slow


def fitted(trainer):
    trainer.fit()
    return trainer


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("table", torch.ones(100_000))

    def forward(self, scores, y):
        loss = nn.functional.cross_entropy(scores, y) + (scores - self.centre).square().mean()
        self.centre = 0.5 * self.centre + 0.5 * scores.detach().mean(0)
        return loss


class Seen:
    def __init__(self):
        self.samples = []

    def on_step(self, run, metrics):
        self.samples += [index for batch in run.batches for index in batch.indices]

    def state_dict(self):
        return {"samples": self.samples, "ranks": len(join().gather(None))}

    def load_state_dict(self, saved):
        self.samples = saved["samples"]


def with_own_state(**config):
    return fitted(linear(model=network(), loss_fn=Centred(), callbacks=[Seen()], config=config))


def stopped_resumed_and_straight():
    with_own_state(max_steps=4, run_dir="run")
    runs = with_own_state(max_steps=8, resume="run"), with_own_state(max_steps=8)
    return [(run.model.state_dict(), run.callbacks[0].samples, len(run.findings)) for run in runs]


def test_each_rank_gets_its_own_state_back_and_equal_tensors_are_stored_once():
    first, second = on_ranks(2, stopped_resumed_and_straight)
    assert_identical(*first), assert_identical(*second)
    assert first[0][1] != second[0][1] and first[0][2] == 0
    assert Path("run/checkpoints/step-00000008/tensors-0.safetensors").stat().st_size < 450_000

    (note,) = with_own_state(max_steps=9, resume="run").findings
    assert note.severity == "info" and "the state of callback Seen and loss_fn differed by rank" in note.message


class OnFirstRank:
    def on_start(self, run):
        if run.is_main:
            self.best = 1

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, saved):
        vars(self).update(saved)


def with_a_callback_for_the_first_rank():
    found = fitted(linear(callbacks=[OnFirstRank()], config={"max_steps": 3, "run_dir": "run"})).findings
    resumed = fitted(linear(callbacks=[OnFirstRank()], config={"max_steps": 4, "resume": "run"}))
    return [finding.severity for finding in found], resumed.callbacks[0].best


def test_a_callback_may_have_state_on_the_first_rank_only():
    assert on_ranks(2, with_a_callback_for_the_first_rank) == [(["info"], 1), ([], 1)]


class Shared(torch.optim.SGD):
    """Each rank keeps the momentum of its share of the parameters, as Muon's reference implementation does."""

    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if number % 2 == dist.get_rank():
                state = self.state[parameter]
                state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad
                parameter.data -= 0.1 * state["momentum"]
            dist.broadcast(parameter.data, number % 2)


def optimized(kind, x=None, order=1, **config):
    join()
    parameters = list((model := network()).parameters())
    optimizer = {
        "zero": lambda: ZeroRedundancyOptimizer(parameters[::order], torch.optim.Adam, lr=0.1),
        "shared": lambda: Shared(parameters),
        "by_rank": lambda: torch.optim.Adam(parameters[:: order * (-1) ** dist.get_rank()], 0.1),
    }[kind]()
    return fitted(linear(x, model=model, optimizer=optimizer, config=config))


def with_each_optimizer():
    for kind in ("zero", "shared", "by_rank"):
        optimized(kind, max_steps=4, run_dir=kind)
        resumed, straight = optimized(kind, order=-1, max_steps=8, resume=kind), optimized(kind, max_steps=8)
        assert_identical(resumed.model.state_dict(), straight.model.state_dict())
        assert resumed.findings == []


def test_optimizers_that_differ_by_rank_resume_exactly():
    on_ranks(2, with_each_optimizer)
    for kind, stored in (("zero", False), ("shared", True), ("by_rank", False)):
        others = json.loads(Path(kind, "checkpoints/step-00000008/state.json").read_text())["by_rank"]["ranks"]
        assert ("optimizer" in others["1"]) == stored


def debugged_with_zero():
    join()
    results = []
    for kind in (DebugTrainer, Trainer):
        model = network()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        x = torch.randn(64, 4)
        batches = list(zip(x.split(8), x[:, :3].argmax(1).split(8), strict=True))
        results.append(kind(model, optimizer, batches, nn.CrossEntropyLoss(), config={"max_steps": 8, "seed": 0}))
    report = results[0].preflight()
    assert_identical(*(fitted(trainer).model.state_dict() for trainer in results))
    return {stage.name: stage.status for stage in report.stages}


def test_preflight_trains_all_of_a_model_whose_optimizer_is_sharded():
    statuses, _ = on_ranks(2, debugged_with_zero)
    assert statuses.pop("resume") == "inconclusive" and set(statuses.values()) == {"passed"}


def failing_with_zero():
    x = torch.arange(96.0).view(24, 4).sin()
    x[20] = torch.nan
    with pytest.raises(TrainingFailure) as failure:
        optimized("zero", x, run_dir="run", checkpoint={"every": 1})
    with pytest.raises(SettingsError, match="lacks the state of its sharded optimizer"):
        optimized("zero", resume="run/failures/step-3")
    return failure.value.findings[0].evidence["continue"]


def test_a_failure_is_not_resumed_with_a_share_of_the_optimizer():
    assert all("'resume': 'run'" in command for command in on_ranks(2, failing_with_zero))
