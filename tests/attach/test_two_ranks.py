"""The callbacks and `watch` under DDP. They share one launch, since importing the libraries takes long."""

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from attach.test_finding_optimizers import batches, sgd
from attach.test_lightning import QUICK, Classifier, fit, rows
from attach.test_transformers import train
from babysitter.programs import alarms, mlp, same_weights
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from processes import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit import for_lightning, for_transformers, watch


class Branching(Classifier):
    """Training's first step leaves out a layer that preflight uses."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(8, 8)

    def training_step(self, batch, number):
        is_used = batch[0] is not getattr(self, "first", None)
        return super().training_step((self.rare(batch[0]) if is_used else batch[0], batch[1]), number)


class MarksFirst(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, number):
        module.first = batch[0] if number == 0 else None


def in_lightning():
    def run(*callbacks):
        strategy = DDPStrategy(find_unused_parameters=True, cluster_environment=TorchElasticEnvironment())
        fit(module := Branching(), callbacks=[*callbacks, MarksFirst()], devices=2, strategy=strategy)
        return module

    plain, module = run(), run(callback := for_lightning("run", QUICK))
    return same_weights(module, plain), alarms(callback), callback.report.stages[1].status


def in_transformers():
    plain, trainer = train(), train(callback := for_transformers(config=QUICK))
    is_same = same_weights(trainer.model, plain.model)
    return trainer.args.world_size, is_same, alarms(callback), callback.report.stages[1].status


def in_a_loop():
    def run(watches=True, rate=0.1, wraps=True, bypasses=False):
        model = mlp()
        with watch(model) if watches else torch.enable_grad() as watcher:
            wrapper, optimizer = DistributedDataParallel(model) if wraps else model, sgd(model, rate)
            for x, y in batches(25, seed=rank):
                optimizer.zero_grad()
                F.cross_entropy((model if bypasses else wrapper)(x), y).backward()
                optimizer.step()
            dist.barrier()
        return [finding.code for finding in watcher.findings] if watches else []

    rank = dist.get_rank()
    found = {
        "one rank watches": run(watches=rank == 0, rate=0.2),
        "healthy": run(),
        "another rate": run(rate=0.1 + rank / 100),
        "the wrapper is never called": run(bypasses=True),
        "separate runs": run(wraps=False),
    }
    return {name: codes for name, codes in found.items() if codes}


def on_a_rank():
    found = {"lightning": in_lightning(), "transformers": in_transformers(), "loop": in_a_loop()}
    dist.barrier()
    return found


@pytest.mark.slow
def test_the_weights_are_the_same_and_ranks_that_drift_are_noticed():
    first, second = on_ranks(2, on_a_rank)
    assert first == second
    assert first["lightning"] == (True, [], "passed") and len(rows("run")) == 20
    assert first["transformers"] == (2, True, [], "passed")
    assert first["loop"] == {"another rate": ["ranks-drifted"], "the wrapper is never called": ["ranks-drifted"]}
