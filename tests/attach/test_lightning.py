"""`for_lightning` in the real Lightning."""

import json
import math
import pickle
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import alarms, blobs, loader, mlp, only_alarm, only_info, same_weights
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainkit import PreflightError, SettingsError, TrainingFailure, for_lightning

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
QUICK = {"checks": {"budget": 3}, "report": False}


class Classifier(lightning.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        self.net, self.seen = mlp(*middle, nn.Dropout(0.1)), []

    def training_step(self, batch, number):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        self.seen.append(number)
        return {"loss": loss}

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(8), y


def fit(module, callback=None, train=None, val=None, resume=None, **arguments):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    arguments = {"accelerator": "cpu", "max_epochs": 2, "callbacks": [callback] if callback else []} | quiet | arguments
    trainer = lightning.Trainer(**arguments)
    trainer.fit(module, loader() if train is None else train, val, ckpt_path=resume)
    return trainer


def rows(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("loading", "arguments"),
    [
        ({}, {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0}),
        ({"num_workers": 2, "persistent_workers": True}, {"precision": "bf16-mixed"}),
    ],
)
def test_the_run_is_the_same_with_it(loading, arguments):
    def run(callback, name):
        module, generator = Classifier(nn.BatchNorm1d(32)), torch.Generator().manual_seed(3)
        train = DataLoader(Noisy(*blobs()), 16, shuffle=True, generator=generator, **loading)
        logger = lightning.pytorch.loggers.CSVLogger(name)
        fit(module, callback, train, loader(*blobs(64, seed=1)), logger=logger, log_every_n_steps=1, **arguments)
        return module, Path(logger.log_dir, "metrics.csv").read_text(), torch.get_rng_state()

    plain, log, generator = run(None, "plain")
    module, own_log, own_generator = run(callback := for_lightning("run", QUICK), "watched")
    assert same_weights(module, plain) and module.seen == plain.seen
    assert own_log == log and torch.equal(generator, own_generator)
    assert alarms(callback) == [] and callback.ok and callback.report.ok
    assert {stage.name: stage.status for stage in callback.report.stages}["verify_step"] == "passed"
    assert len(rows("run")) == module.trainer.global_step and sum("val/loss" in row for row in rows("run")) == 2
    assert json.loads(Path("run/status.json").read_text())["state"] == "finished"


def test_preflight_stops_a_broken_run_and_names_the_sample():
    x, y = blobs()
    y[77] = 4
    with pytest.raises(PreflightError) as raised:
        fit(module := Classifier(), for_lightning("run", {"checks": {"budget": 5}}), loader(x, y))
    assert (raised.value.findings[0].code, raised.value.findings[0].samples) == ("label-out-of-range", [77])
    assert same_weights(module, Classifier()) and "label-out-of-range" in Path("run/report.html").read_text()


def test_a_step_that_always_fails_is_the_users_bug_only_if_lightnings_fails_too():
    with pytest.raises(PreflightError) as raised:
        fit(Classifier(nn.Linear(31, 32)), for_lightning(config=QUICK))
    assert "cannot be multiplied" in str(raised.value.__cause__)

    class Helped(Classifier):
        def training_step(self, batch, number):
            return super().training_step(batch, number + self.offset)

    class Helper(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.offset = 0

    callback = for_lightning(config=QUICK)
    fit(module := Helped(), callbacks=[callback, Helper()])
    assert "offset" in only_info(callback, "preflight-skipped").message and len(module.seen) == 40


def test_a_schedule_in_the_wrong_interval_and_strictness():
    class Module(Classifier):
        def configure_optimizers(self):
            optimizers, schedulers = super().configure_optimizers()
            return optimizers, [schedulers[0]["scheduler"]]

    with pytest.raises(PreflightError) as raised:
        fit(Module(), for_lightning(config={"checks": {"budget": 3, "strict": True}}), max_epochs=5)
    assert (
        raised.value.findings[0].code == "schedule-too-slow" and '"interval": "step"' in raised.value.findings[0].help
    )


def test_a_warm_up_that_the_module_steps_itself():
    class Module(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            self.warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
            return optimizer

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            self.warm_up.step()

    fit(plain := Module())
    fit(module := Module(), callback := for_lightning(config=QUICK))
    assert callback.findings == [] and same_weights(module, plain)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_non_finite_step_names_its_samples(workers):
    class Module(Classifier):
        def training_step(self, batch, number):
            self.seen += batch[2].tolist()
            is_bad = (self.current_epoch, number) == (1, 5)
            return F.cross_entropy(self.net(batch[0]), batch[1]) * (math.nan if is_bad else 1)

    train = DataLoader(TensorDataset(*blobs(), torch.arange(320)), 16, shuffle=True, num_workers=workers)
    with pytest.raises(TrainingFailure) as raised:
        fit(module := Module(), for_lightning(config={"debug": False}), train, accumulate_grad_batches=2)
    (finding,) = raised.value.findings
    assert (finding.code, finding.step, finding.samples) == ("non-finite-loss", 13, module.seen[-32:])
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_the_babysitter_sees_validation():
    x, y = blobs(64, seed=1)
    fit(Classifier(), callback := for_lightning(config={"debug": False}), val=loader(x, (y + 1) % 4), max_epochs=8)
    only_alarm(callback, "validation-mismatch")


def test_a_stream_is_not_read():
    class Stream(IterableDataset):
        def __init__(self):
            self.rows = zip(*blobs(), strict=True)

        def __iter__(self):
            return self.rows

    fit(plain := Classifier(), None, DataLoader(Stream(), 16), max_steps=15)
    fit(module := Classifier(), callback := for_lightning(config=QUICK), DataLoader(Stream(), 16), max_steps=15)
    assert same_weights(module, plain) and alarms(callback) == []
    assert [stage.name for stage in callback.report.stages if stage.status == "skipped"] == ["data scan"]


class Gan(lightning.LightningModule):
    def __init__(self, critic_turns=1, clears=True, cut=False):
        super().__init__()
        self.automatic_optimization, self.critic_turns, self.clears, self.cut = False, critic_turns, clears, cut
        self.critic, self.maker = mlp(), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))

    def training_step(self, batch, number):
        for_critic, for_maker = self.optimizers()
        hidden = self.maker[:2](torch.randn(len(batch[0]), 4))
        fake = self.maker[2](hidden.detach() if self.cut else hidden)
        for_critic.zero_grad()
        self.manual_backward(F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(batch[0])).mean())
        for_critic.step()
        if (number + 1) % self.critic_turns == 0:
            if self.clears:
                for_maker.zero_grad()
            self.manual_backward(F.softplus(-self.critic(fake)).mean())
            for_maker.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-3) for part in (self.critic, self.maker)]


def test_manual_optimisation_becomes_phases():
    fit(plain := Gan())
    fit(module := Gan(), callback := for_lightning("run", QUICK))
    assert same_weights(module, plain) and alarms(callback) == [] and callback.report is not None
    assert len(rows("run")) == 40 and {"critic/loss", "maker/loss"} <= rows("run")[-1].keys()
    fit(Gan(cut=True), callback := for_lightning(config=QUICK), max_steps=2)
    assert only_alarm(callback, "graph-cut").message.startswith("Phase optimizer 1")


def test_manual_optimisation_that_cannot_be_rebuilt_is_still_watched():
    fit(Gan(critic_turns=2, clears=False), callback := for_lightning(config=QUICK))
    assert [finding.code for finding in callback.findings] == ["preflight-skipped", "missing-zero-grad"]


def test_a_resumed_run_goes_on_in_its_folder():
    class Module(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    fit(Module(), for_lightning("run", QUICK | {"debug": False})).save_checkpoint("last.ckpt")
    with pytest.raises(SettingsError, match="already holds a run"):
        fit(Module(), for_lightning("run", QUICK))
    fit(Module(), callback := for_lightning("run", QUICK), resume="last.ckpt", max_epochs=3)
    assert callback.report is None and [row["step"] for row in rows("run")] == list(range(1, 61))


def test_its_settings():
    assert pickle.loads(pickle.dumps(for_lightning("run"))).config.run_dir == "run"
    with pytest.raises(SettingsError, match="epochs is the trainer's own"):
        for_lightning(config={"epochs": 3})
    with pytest.raises(SettingsError, match=r"did you mean checks\.strict"):
        for_lightning(config={"checks": {"strikt": True}})
