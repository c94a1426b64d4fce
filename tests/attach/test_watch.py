"""`watch` in a bare loop, in Lightning and in the Transformers Trainer."""

import copy
import json
import math
import pickle
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from babysitter.programs import alarms, blobs, loader, mlp, only_alarm, only_info, same_weights, scalars
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit import SettingsError, TrainingFailure, watch


def batches(count):
    x, y = blobs()
    return enumerate(islice(cycle(zip(x.split(16), y.split(16), strict=True)), count), 1)


def usual(model, optimizer, loss, number):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def loop(body=usual, count=30, model=None, optimizer=None, watching=True, run_dir=None):
    model = model or mlp(nn.Dropout(0.1))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, run_dir) if watching else nullcontext() as watcher:
        for number, (x, y) in batches(count):
            body(model, optimizer, F.cross_entropy(model(x), y), number)
    return watcher


def rows(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def test_it_records_changes_nothing_and_leaves_nothing_behind():
    plain, losses = mlp(nn.Dropout(0.1)), []
    loop(lambda *step: (losses.append(step[2].item()), usual(*step)), model=plain, watching=False)
    generator, model = torch.get_rng_state(), mlp(nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    watcher = loop(model=model, optimizer=optimizer, run_dir="run")
    assert watcher.ok and watcher.findings == [] and "30 steps" in repr(watcher)
    assert same_weights(model, plain) and torch.equal(generator, torch.get_rng_state())
    assert [row["loss"] for row in rows("run")] == losses
    assert list(scalars(Path("run"))["grad_norm/0.weight"]) == [10, 20, 30]
    assert Path("run/report.html").exists() and Path("run/findings.jsonl").exists()
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert not any(p._backward_hooks for p in model.parameters()) and pickle.dumps((model, optimizer))


def test_it_never_writes_over_a_run_and_needs_no_folder(tmp_path):
    assert loop(count=2).ok and list(tmp_path.iterdir()) == []
    loop(count=2, run_dir="run")
    with pytest.raises(SettingsError, match="already holds a run"):
        loop(count=5, run_dir="run")
    assert len(rows("run")) == 2


def test_bad_arguments():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(SettingsError, match=r"model must be an nn\.Module, not SGD"):
        watch(optimizer, model)
    with pytest.raises(SettingsError, match="optimizer must be"):
        watch(model, torch.optim.SGD)


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda loss: loss * math.nan, "non-finite-loss"),
        (lambda loss: (loss * 0).sqrt(), "non-finite-gradient"),
    ],
)
def test_it_stops_before_a_non_finite_update(spoil, code):
    model, before = mlp(), mlp()
    loop(model=before, count=6, watching=False)
    with pytest.raises(TrainingFailure) as raised:
        loop(lambda m, o, loss, n: usual(m, o, spoil(loss) if n == 7 else loss, n), model=model, run_dir="run")
    (finding,) = raised.value.findings
    assert (finding.code, finding.step) == (code, 7) and "test_watch.py" in finding.where[-1]
    assert same_weights(model, before) and code in Path("run/report.html").read_text()


def test_a_norm_that_overflows_is_no_failure():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-31)
    assert loop(lambda m, o, loss, n: usual(m, o, loss * 1e30, n), 5, model, optimizer).ok


def scaled(scaler, spoil=1.0):
    def body(model, optimizer, loss, number):
        optimizer.zero_grad()
        scaler.scale(loss * spoil).backward()
        scaler.step(optimizer)
        scaler.update()

    return body


class Half(nn.Module):
    def forward(self, x):
        return x.half().float()


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_under_a_grad_scaler_is_no_failure(fused):
    def run(scale, count, spoil=1.0, **keywords):
        model = mlp(Half())
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        return loop(scaled(torch.amp.GradScaler("cpu", scale), spoil), count, model, optimizer, **keywords)

    assert run(2.0**30, 40, run_dir="run").findings == run(2.0**30, 3).findings == []
    logged = rows("run")
    assert 10 < len(logged) < 40 and all(row["loss"] < 2 and row["grad_norm"] < 5 for row in logged)
    assert max(scalars(Path("run"))["grad_norm/0.weight"].values()) < 5
    only_alarm(run(2.0**16, 10, math.nan), "updates-skipped")


def test_the_babysitters_alerts():
    def kill(model, optimizer, loss, number):
        usual(model, optimizer, loss, number)
        if number == 60:
            model[-3].bias.data.fill_(-50)

    assert only_alarm(loop(kill, 130), "units-died").where == ["3"]


def test_a_graph_that_grows_in_a_local_variable():
    model, running_loss = mlp(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer) as watcher:
        for number, (x, y) in batches(80):
            running_loss += (loss := F.cross_entropy(model(x), y))
            usual(model, optimizer, loss, number)
    assert only_alarm(watcher, "graph-growing").where == ["running_loss"]


def test_a_missing_zero_grad():
    watcher = loop(lambda model, optimizer, loss, number: (loss.backward(), optimizer.step()))
    finding = only_alarm(watcher, "missing-zero-grad")
    assert finding.step == 2 and "test_watch.py" in finding.where[0] and not watcher.ok


@pytest.mark.parametrize("every", [1, 4, 130])
@pytest.mark.parametrize(
    "clear",
    [
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
    ],
)
def test_accumulation_and_other_ways_to_clear(clear, every):
    def body(model, optimizer, loss, number):
        (loss / every).backward()
        if number % every == 0:
            optimizer.step()
            clear(model, optimizer)

    assert loop(body, 4 * every + 1, run_dir="run").findings == []
    assert 1.2 < rows("run")[0]["loss"] < 1.6


def test_two_optimizers_whose_backward_passes_cross():
    torch.manual_seed(0)
    maker, critic = nn.Linear(8, 8), mlp()
    for_maker, for_critic = (torch.optim.Adam(m.parameters(), lr=1e-3) for m in (maker, critic))
    with watch(critic, for_critic) as one, watch(maker, for_maker) as other:
        for number, (x, _) in batches(250):
            fake = maker(torch.randn(16, 8))
            usual(
                critic,
                for_critic,
                F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x)).mean(),
                number,
            )
            usual(maker, for_maker, F.softplus(-critic(fake)).mean(), number)
    assert alarms(one) == alarms(other) == []


@pytest.mark.parametrize("count", [5, 120])
def test_a_missing_step(count):
    watcher = loop(lambda model, optimizer, loss, number: (optimizer.zero_grad(), loss.backward()), count)
    only_alarm(watcher, "missing-step")


def test_the_step_of_another_optimizer():
    model = mlp()
    other = torch.optim.SGD(model.parameters(), lr=0.1)
    only_info(loop(lambda model, optimizer, loss, n: usual(model, other, loss, n), model=model), "other-optimizer")


@pytest.mark.parametrize(
    "body",
    [
        lambda model, optimizer, loss, number: (loss.backward(), optimizer.zero_grad(), optimizer.step()),
        lambda model, optimizer, loss, number: (optimizer.zero_grad(), optimizer.step()),
    ],
)
def test_a_step_without_gradients(body):
    only_alarm(loop(body), "step-without-gradient")


def test_a_margin_that_is_met_from_the_start_is_no_missing_gradient():
    assert not alarms(loop(lambda model, optimizer, loss, number: usual(model, optimizer, (loss - 9).relu(), number)))


def test_gradients_that_are_set_by_hand():
    def body(model, optimizer, loss, number):
        for p, grad in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True):
            p.grad = grad
        optimizer.step()

    assert loop(body, 120).findings == []


def test_eval_mode_left_on_after_validation():
    watcher = loop(lambda model, *rest: (usual(model, *rest), model.train(rest[-1] < 10)))
    finding = only_alarm(watcher, "training-in-eval-mode")
    assert finding.step == 11 and finding.where[0] == "2"


def test_eval_mode_where_it_is_meant_or_makes_no_difference():
    frozen_norm = mlp(nn.BatchNorm1d(32), nn.Dropout(0.1))
    frozen_norm[2].eval().running_mean.fill_(0.1)  # as if pretrained
    probe = nn.Sequential(mlp(nn.BatchNorm1d(32), nn.Dropout(0.1)).requires_grad_(False), nn.Linear(4, 4)).eval()
    assert all(loop(model=model).findings == [] for model in (frozen_norm, probe, mlp().eval()))


def test_closures_checkpointing_and_lazy_modules():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(8), mlp())
    optimizer, (x, y), losses = torch.optim.LBFGS([*model[1].parameters()], lr=0.1, max_iter=3), blobs(), []

    def closure():
        model.zero_grad()
        loss = F.cross_entropy(checkpoint(model[1], model[0](x), use_reentrant=True), y)
        loss.backward()
        return loss

    with watch(model, optimizer, "run") as watcher:
        losses += [optimizer.step(closure).item() for _ in range(5)]
    assert watcher.findings == [] and [row["loss"] for row in rows("run")] == losses


def test_a_bug_in_it_does_not_end_the_loop(monkeypatch):
    monkeypatch.setattr("trainkit.attach.followed.total_norm", lambda grads: 1 / 0)
    watcher = loop()
    assert watcher.ok and [finding.code for finding in watcher.findings] == ["babysitter-stood-down"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_in_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, bad_batch):
            super().__init__()
            self.net, self.bad_batch = mlp(nn.Dropout(0.1)), bad_batch
            self.adam = torch.optim.Adam(self.parameters(), lr=0.01)

        def training_step(self, batch, number):
            return F.cross_entropy(self.net(batch[0]), batch[1]) * (math.nan if number == self.bad_batch else 1)

        def validation_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return self.adam

    def fit(module, watcher):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1, **quiet
        )
        with watcher:
            trainer.fit(module, loader(), loader())

    fit(plain := Module(None), nullcontext())
    fit(module := Module(None), watcher := watch(module, run_dir="run"))
    assert watcher.findings == [] and same_weights(module, plain)
    assert len(rows("run")) == 20 and 1.2 < rows("run")[0]["loss"] < 1.6
    with pytest.raises(TrainingFailure, match="In step 4 the loss is nan"):
        fit(module := Module(6), watch(module, module.adam))
    assert all(p.isfinite().all() for p in module.parameters())


@pytest.mark.filterwarnings("ignore")
def test_in_the_transformers_trainer():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    untrained = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(64)[:, None] + torch.arange(8)) % 20]

    def fit(watching, run_dir=None, spoil=False):
        model = copy.deepcopy(untrained)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        if spoil:
            model.transformer.wpe.weight.register_hook(lambda grad: grad / 0)
        arguments = transformers.TrainingArguments(
            "out",
            max_steps=12,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        with watch(model, optimizer if spoil else None, run_dir) if watching else nullcontext() as watcher:
            trainer.train()
        return trainer, watcher

    (plain, _), (trainer, watcher) = fit(False), fit(True, "run")
    assert watcher.findings == [] and same_weights(trainer.model, plain.model)
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert [row["loss"] for row in rows("run")] == pytest.approx(theirs, abs=1e-3)
    with pytest.raises(TrainingFailure, match="non-finite-gradient"):
        fit(True, spoil=True)
