import copy
import logging
import os
import pty
import random
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, assert_identical, linear, lines, weights
from processes import Process
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Babysitter, Config, DebugTrainer, SettingsError, Trainer, TrainingFailure

X = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


@pytest.mark.parametrize("weighting", ["count", "batch"])
@pytest.mark.parametrize(("accumulate", "clip_norm"), [(1, None), (4, None), (2, 0.1)])
def test_it_trains_as_a_plain_loop_does(accumulate, clip_norm, weighting):
    model = nn.Linear(4, 3)
    plain = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, plain)]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    config = {"epochs": 2, "accumulate": accumulate, "clip_norm": clip_norm, "weighting": weighting}
    trainer = linear(X, Y, model, optimizer=optimizers[0], scheduler=schedulers[0], config=config)
    trainer.fit()

    batches, losses = list(zip(X.split(4), Y.split(4), strict=True)), []
    for start in [*range(0, len(batches), accumulate)] * 2:
        optimizers[1].zero_grad()
        window = batches[start : start + accumulate]
        if weighting == "count":
            window = [map(torch.cat, zip(*window, strict=True))]
        loss = torch.stack([F.cross_entropy(plain(x), y) for x, y in window]).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or 1e9)
        optimizers[1].step()
        schedulers[1].step()
        losses.append(loss.item())

    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert trainer.history["loss"] == pytest.approx(losses, rel=1e-5)
    assert trainer.history["step"] == list(range(1, len(losses) + 1))


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class WithLoss(nn.Linear):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(super().forward(x), y)}


def test_every_kind_of_batch_and_objective_gives_the_same_run():
    def trained(make_batch, model_type=nn.Linear, **objective):
        torch.manual_seed(0)
        model, batches = model_type(4, 3), list(map(make_batch, X.split(4), Y.split(4)))
        linear(model=model, train_loader=batches, **objective).fit()
        return model.state_dict()

    reference = trained(lambda x, y: (x, y))
    for run in (
        trained(lambda x, y: {"labels": y, "pixels": x}),
        trained(Pair),
        trained(Pair, step_fn=lambda model, batch: F.cross_entropy(model(batch.x), batch.y)),
        trained(lambda x, y: {"x": x, "y": y}, WithLoss, loss_fn=None),
        trained(lambda x, y: x, step_fn=lambda model, x: {"loss": F.cross_entropy(model(x), x[:, :3].argmax(1))}),
    ):
        assert_identical(run, reference)


def test_validation_weighs_each_sample_once_and_runs_at_the_end():
    trainer = linear(X, Y, val_loader=DataLoader(TensorDataset(X, Y), 5), config={"max_steps": 8})
    trainer.fit()
    scores = trainer.model(X)
    assert [row["step"] for row in trainer.history if "val/loss" in row] == [6, 8]
    assert trainer.history[-1]["val/loss"] == pytest.approx(F.cross_entropy(scores, Y).item())
    assert trainer.history[-1]["val/accuracy"] == pytest.approx((scores.argmax(1) == Y).float().mean().item())
    assert trainer.model.training


def test_the_run_folder_has_the_users_names_and_metrics():
    def step_fn(model, batch):
        return {"loss": model(batch[0]).square().mean(), "rows": len(batch[0])}

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    linear(X, Y, model, step_fn=step_fn, config={"run_dir": "run", "log_every": 2}).fit()

    assert_identical(weights("run"), dict(model.state_dict()))
    assert [row["rows"] for row in lines("run", "metrics.jsonl")] == [4, 4, 4, 4, 4, 2]
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss")] == [
        1,
        2,
        4,
        6,
    ]


def test_the_callers_generators_and_flags_are_put_back():
    class Flags:
        def on_start(self, run):
            self.seen = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    def draws(train):
        flags = Flags()
        trainer = linear(callbacks=[flags], config={"deterministic": True})
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        if train:
            with torch.backends.cudnn.flags(benchmark=True):
                trainer.fit()
                assert torch.backends.cudnn.benchmark
            assert flags.seen == (True, False)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(train=True) == draws(train=False)
    assert not torch.are_deterministic_algorithms_enabled()


def test_with_no_seed_it_takes_and_records_torchs():
    model = nn.Linear(4, 3)
    torch.manual_seed(1234)
    optimizer = torch.optim.SGD(model.parameters())
    trainer = Trainer(model, optimizer, [(X, Y)], F.cross_entropy, config=Config(**QUIET))
    trainer.fit()
    assert "\nseed: 1234\n" in (trainer.run_dir / "config.yaml").read_text()


def test_callbacks_are_called_in_order_and_can_stop_the_run():
    calls = []

    class Recorder:
        def on_start(self, run):
            calls.append("start")

        def before_update(self, run):
            calls.append(("gradient", run.step, run.model.weight.grad is not None))

        def on_step(self, run, metrics):
            calls.append(("step", metrics["step"]))
            run.stop()

        def on_validation(self, run, metrics):
            calls.append(sorted(metrics))

        def on_end(self, run):
            calls.append("end")

    linear(callbacks=[Recorder()], val_loader=[(X, Y)]).fit()
    assert calls == ["start", ("gradient", 1, True), ("step", 1), ["val/accuracy", "val/loss"], "end"]


def test_precision_belongs_to_its_trainer():
    def seen(precision):
        dtypes = set()
        trainer = linear(config={"precision": precision})
        trainer.model.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
        trainer.fit()
        return dtypes

    assert [seen(p) for p in ("bf16", "no", "fp16")] == [{torch.bfloat16}, {torch.float32}, {torch.float16}]


@pytest.mark.slow
def test_a_compiled_model_trains_under_the_users_own_names():
    compiled, eager = linear(X[:8], config={"compile": True}), linear(X[:8])
    compiled.fit()
    eager.fit()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1
    torch.testing.assert_close(weights(compiled.run_dir), weights(eager.run_dir))


def test_verbose_goes_through_logging(caplog):
    with caplog.at_level(logging.INFO):
        linear().fit()
        assert caplog.messages == []
        linear(config={"verbose": True}).fit()
    assert caplog.messages[0].startswith("step 1/6")


def train_slowly(terminal):
    import time

    class Slow:
        def on_step(self, run, metrics):
            time.sleep(0.11)

    if terminal:
        leader, follower = pty.openpty()
        os.dup2(follower, sys.stdout.fileno())
    linear(callbacks=[Slow()], config={"verbose": 1}).fit()
    return os.read(leader, 1 << 16).decode() if terminal else None


def test_a_terminal_gets_a_bar_and_a_file_plain_lines():
    shown = Process(train_slowly, True, env={"TERM": "xterm", "COLUMNS": 120}).wait().result
    assert "━" in shown and "ETA" in shown
    written = Process(train_slowly, False).wait().output
    assert "step 1/6" in written and "\x1b" not in written and "\r" not in written


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"config": {"max_step": 3}}, "did you mean max_steps"),
        ({"loss_fn": nn.CrossEntropyLoss}, r"pass CrossEntropyLoss\(\)"),
        ({"loss_fn": F.mse_loss, "step_fn": F.mse_loss}, "not both"),
        ({"train_loader": []}, "gives no batches"),
        ({"train_loader": TensorDataset(X, Y)}, "wrap the dataset in a DataLoader"),
        ({"callbacks": [type("Typo", (), {"on_stepp": None})()]}, "did you mean on_step"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, phrase):
    with pytest.raises(SettingsError, match=phrase):
        linear(**arguments).fit()


def test_an_iterator_that_cannot_start_again_is_reported():
    trainer = linear(train_loader=iter([(X, Y)] * 3), config={"epochs": 2})
    trainer.fit()
    assert ([finding.code for finding in trainer.findings], len(trainer.history)) == (["data-exhausted"], 3)


def test_a_plateau_scheduler_without_its_metric_says_so():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max")
    data = [(torch.randn(4, 4), torch.randn(4, 1))]
    parts = {"optimizer": optimizer, "scheduler": scheduler, "train_loader": data, "val_loader": data}
    with pytest.raises(TrainingFailure, match="follows val/accuracy, but validation gives val/loss"):
        linear(model=model, loss_fn=nn.MSELoss(), **parts).fit()


@pytest.mark.parametrize("sampler", [[5, 0, 5], [-1, 2], [[0, 1], [2, 3]], [torch.tensor(1), torch.tensor(4)]])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_tensor_dataset_gives_the_batches_that_its_loader_would(sampler, layout):
    dataset = TensorDataset(torch.randn(6, 3, 2, 4).to(memory_format=layout), torch.arange(6), torch.rand(6) > 0.5)
    loader, seen = DataLoader(dataset, 3, sampler=sampler), []

    def step_fn(model, batch):
        seen.append(batch)
        return model(batch[0]).mean()

    linear(train_loader=loader, step_fn=step_fn).fit()
    assert type(seen[0]) is type(next(iter(loader)))
    torch.testing.assert_close(seen, list(loader), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("kind", [Trainer, DebugTrainer])
@pytest.mark.parametrize(
    "mistake",
    [
        {"scheduler": "cosine"},
        {"scheduler": torch.optim.lr_scheduler.StepLR},
        {"callbacks": Babysitter()},
        {"loss_fn": "cross_entropy"},
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(kind, mistake):
    with pytest.raises(SettingsError, match=f"{next(iter(mistake))} must be"):
        linear(kind=kind, **mistake)
